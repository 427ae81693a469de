from contextlib import suppress
from pathlib import Path

import pytest
from support.faults import LIMIT_BYTES, wait_until

from onecopy.system.cgroups import group_folders


def shared_bytes(group):
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int(counts.get("total_shmem", counts["shmem"]))


@pytest.fixture
def limited_group(name):
    """A control group with no limit of its own, inside one that has."""
    outer = next(group_folders("memory"), Path("/proc")) / name
    try:
        try:
            (outer / "job").mkdir(parents=True)
            (limit,) = [*outer.glob("memory.max"), *outer.glob("memory.limit_in_bytes")]
            limit.write_text(str(LIMIT_BYTES))
        except (OSError, ValueError):
            pytest.skip("needs the privilege to make a control group with a memory limit")
        yield outer / "job"
        wait_until(lambda: not (outer / "job" / "cgroup.procs").read_text())
        wait_until(lambda: shared_bytes(outer) < LIMIT_BYTES / 20)  # The kernel's count lags by seconds.
    finally:
        for folder in (outer / "job", outer):
            with suppress(FileNotFoundError):
                folder.rmdir()
