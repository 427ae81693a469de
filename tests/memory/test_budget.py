"""Control groups, mounts, and the budget that follows from them."""

import os
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.faults import forked, mount, private_tmpfs, unshare

from onecopy.memory import budget
from onecopy.system import cgroups
from onecopy.system.mounts import mount_of

GB = 10**9


def v1(limit, used, above=2**63 - 4096):
    stat = f"active_file 1\ninactive_file 1\nhierarchical_memory_limit {min(limit, above)}\n"
    stat += f"total_shmem {GB}\ntotal_active_file 300\ntotal_inactive_file 200\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v2(limit, used, high="max"):
    stat = f"file {GB + 500}\nshmem {GB}\nactive_file 300\ninactive_file 200\n"
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n" if isinstance(value, int) else value)
    return folder


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        (v1(4 * GB, 3 * GB), 4 * GB),
        (v1(2**63 - 4096, 3 * GB, above=5 * GB), 5 * GB),
        (v1(2**63 - 4096, 3 * GB), None),
        (v2(4 * GB, 3 * GB), 4 * GB),
        (v2(9 * GB, 3 * GB, high=4 * GB), 4 * GB),
        (v2("max", 3 * GB), None),
        ({}, None),
    ],
)
def test_file_cache_counts_as_free_and_shared_memory_does_not(tmp_path, files, limit):
    expected = limit and (limit, limit - 3 * GB + 250)
    assert cgroups.read_memory_limit(write(tmp_path, files)) == expected


@pytest.mark.parametrize(("file_mb", "free_mb"), [(0, 0), (32, 16), (128, 64), (3000, 2936)])
def test_the_last_of_the_file_cache_is_not_free(tmp_path, file_mb, free_mb):
    files = v2(4 * GB, 4 * GB) | {"memory.stat": f"active_file 0\ninactive_file {file_mb << 20}\n"}
    assert cgroups.read_memory_limit(write(tmp_path, files)).free_bytes == free_mb << 20


def with_proc(membership, mountinfo, function):
    """Call a function where /proc holds the files of another machine."""
    meminfo = Path("/proc/meminfo").read_text()
    private_tmpfs("/proc", "1m")
    write(Path("/proc"), {"meminfo": meminfo})
    write(Path("/proc/self"), {"cgroup": membership, "mountinfo": mountinfo})
    return function()


@pytest.mark.parametrize(
    ("files", "membership", "root", "kind"),
    [
        (v1, "5:cpu:/\n4:memory:/pod/job/step\n0::/\n", "/", "cgroup cgroup rw,memory"),
        (v1, "4:hugetlb,memory:/docker/id/pod/job/step\n", "/docker/id", "cgroup cgroup rw,hugetlb,memory"),
        (v2, "0::/pod/job/step\n", "/", "cgroup2 cgroup2 rw"),
    ],
)
def test_the_tightest_ancestor_sets_the_budget(tmp_path, files, membership, root, kind):
    point = tmp_path / "control groups"
    write(point / "pod", files(GB // 5, GB // 10))
    write(point / "pod/job/step", files(GB // 6, 0))
    write(point / "pod/other", files(1, 1))
    escaped = str(point).replace(" ", r"\040")
    mountinfo = f"40 36 0:36 {root} {escaped} rw shared:9 - {kind}\n"
    spare = forked(with_proc, membership, mountinfo, budget.spare_ram_bytes)
    assert spare == GB // 10 + 250 - budget.reserve_bytes(GB // 5)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [({"cpu.max": "150000 100000"}, 1.5), ({"cpu.max": "max 100000"}, None)],
)
def test_a_cpu_quota_on_an_ancestor_counts(tmp_path, files, cpus):
    write(tmp_path / "pod", files)
    mountinfo = f"40 36 0:36 / {tmp_path} rw - cgroup2 cgroup2 rw\n"
    assert forked(with_proc, "0::/pod/job\n", mountinfo, cgroups.cpu_quota) == cpus


@given(st.integers(10**6, 10**14))
def test_the_reserve_is_between_a_tenth_and_a_quarter(limit):
    assert limit // 10 <= budget.reserve_bytes(limit) <= limit // 4


def test_the_budget_is_below_the_free_ram_and_the_free_disk():
    assert budget.spare_ram_bytes() < psutil.virtual_memory().available
    with tempfile.TemporaryFile() as file:
        spare = budget.spare_bytes(file.fileno(), in_ram=False, reserve_share=1.0)
    assert spare < psutil.disk_usage(tempfile.gettempdir()).free


def kinds_under_a_later_mount(outer):
    unshare("mount")
    os.mkdir(inner := outer / "inner")
    mount("tmpfs", inner)
    before = mount_of(str(inner / "not yet")).kind
    mount("ramfs", outer)
    return before, mount_of(str(inner / "not yet")).kind


def test_a_mount_hides_those_below_it(tmp_path):
    assert forked(kinds_under_a_later_mount, tmp_path) == ("tmpfs", "ramfs")


def test_inodes_that_the_kernel_can_drop_count_as_free(tmp_path):
    files = v2(4 * GB, 3 * GB)
    files["memory.stat"] += f"slab_reclaimable {GB}\nslab_unreclaimable 77\n"
    assert cgroups.read_memory_limit(write(tmp_path, files)).free_bytes == 2 * GB + 500 - (64 << 20)


def reserve_and_release():
    private_tmpfs("/dev/shm", "1m")  # Other jobs' reservations would count too.
    with budget.InFlight(8 << 20) as first, budget.InFlight(1 << 60) as second:
        assert first.nbytes == 8 << 20 and second.nbytes <= psutil.virtual_memory().total // 8
        assert abs(forked(budget.reserved_bytes) - first.nbytes - second.nbytes) < 4096
    return budget.reserved_bytes()


def test_other_processes_count_what_is_in_flight_until_it_is_released():
    assert forked(reserve_and_release) == 0
