"""Under each real launcher, two ranks and their workers hold each result once."""

import pytest
import support


@pytest.fixture
def launchers(monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "benchmarks")
    import launchers

    return launchers


@pytest.mark.parametrize(
    "launcher, workers",
    [
        ("torchrun", "spawn"),
        ("fork", "forkserver"),
        *((name, "fork") for name in ("torch.distributed.launch", "accelerate", "spawn", "lightning")),
        *((name, "fork") for name in ("fabric", "mpirun", "ray", "file-store")),
    ],
)
@pytest.mark.timeout(600)  # Ray starts eight processes that each import torch.
def test_ranks_and_workers_hold_one_copy(launcher, workers, launchers, tmp_path):
    if not launchers.is_installed(launcher):
        pytest.skip(f"needs {launcher}")
    with launchers.launched(launcher, tmp_path, samples=16, side=256, workers=workers) as ranks:
        caches = [entry for entry in launchers.caches_of(ranks) if entry.nbytes > 16 * 256 * 256 * 3]
    assert [(rank["is_right"], rank["warnings"]) for rank in ranks] == [(True, [])] * 2
    assert len(caches) == len({entry.kind for entry in caches}) == 4, caches
    assert all(entry.job and {rank["pid"] for rank in ranks} <= entry.pids for entry in caches), caches
