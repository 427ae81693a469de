"""`memoize` across workers, ranks and runs."""

import json
import shutil
from pathlib import Path

import pytest
from support import run
from support.readers import Decorated, Reader
from torch.utils.data import DataLoader

import onecopy


@pytest.mark.parametrize(
    ("method", "kind"), [("fork", Reader), ("fork", Decorated), ("spawn", Decorated), ("forkserver", Reader)]
)
def test_a_second_epoch_touches_no_file_and_draws_anew(method, kind, tmp_path):
    dataset = kind(tmp_path).create()
    if kind is Reader:
        dataset.load = onecopy.memoize(dataset.load)
    loader = DataLoader(dataset, 12, num_workers=1, multiprocessing_context=method)
    (first,) = loader
    for path in dataset.paths:
        Path(path).unlink()
    (second,) = loader
    assert first.long()[:, 0].tolist() == second.long()[:, 0].tolist() == list(range(12))
    assert not first.equal(second) and set(dataset.reads().values()) == {1}


def test_unrelated_ranks_hold_one_copy(tmp_path):
    reader = Reader(tmp_path).create()
    (tmp_path / "rank.py").write_text(
        "import sys, onecopy, torch.distributed as dist\n"
        "from support.readers import Reader\n"
        "dist.init_process_group('gloo')\n"
        "reader = Reader(sys.argv[1]); reader.rank = dist.get_rank()\n"
        "load = onecopy.memoize(reader.load, version=sys.argv[1])\n"  # Other tests use `Reader.load` too.
        "dist.barrier()\n"
        "for turn in (reader.rank, 1 - reader.rank):\n"
        "    assert [load(path)[0] for path in reader.paths[turn::2]] == list(range(turn, 12, 2))\n"
        "    dist.barrier()\n"
        "assert onecopy.stats(load).cached == 12\n"
        "dist.destroy_process_group()\n"
    )
    run(tmp_path / "rank.py", tmp_path, ranks=2)
    assert list(reader.reads().values()) == [1] * 12


def test_a_kept_cache_serves_later_runs_and_follows_files_and_code(tmp_path):
    reader, kept = Reader(tmp_path, 3).create(), tmp_path / "kept"

    def job(expression):
        program = f"""if True:
            import sys, onecopy
            @onecopy.memoize(keep=True, directory={str(kept)!r})
            def load(path):
                print("read", end=" ")
                return {expression}
            print(sum(map(load, sys.argv[1:])), "torch" in sys.modules)
        """
        return run("-c", program, *reader.paths).split()

    plain = "int(open(path).read())"
    assert [job(plain), job(plain)] == [["read"] * 3 + ["3", "False"], ["3", "False"]]
    Path(reader.paths[0]).write_text("10")
    assert job(plain) == ["read", "13", "False"]
    assert job(f"2 * {plain}") == ["read"] * 3 + ["26", "False"]
    assert len(list(kept.glob("*/*"))) == 1
    listing = json.loads(run("-m", "onecopy", "ls", "--json", "--directory", kept))
    assert "__main__.load" in json.dumps(listing)
    shutil.rmtree(kept)
