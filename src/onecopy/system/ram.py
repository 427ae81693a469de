"""The machine's RAM, without memory that only looks like it or that this process may not use."""

import re
from functools import cache
from pathlib import Path

from onecopy.system.cgroups import MemoryLimit
from onecopy.system.urgent_calls import read_text

_NODES, _PROCESS = Path("/sys/devices/system/node"), Path("/proc/self")
_RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
_SIZE = re.compile(r"(\S+): +(\d+) kB")


def machine_ram(nodes: Path = _NODES, process: Path = _PROCESS) -> MemoryLimit:
    """Return the total and the available RAM of the NUMA nodes that count."""
    machine = _sizes("/proc/meminfo")
    total, available = machine["MemTotal"], machine.get("MemAvailable") or _reclaimable(machine)
    for number in _other_nodes(nodes, process):
        sizes = _sizes(f"{nodes}/node{number}/meminfo")
        total -= sizes.get("MemTotal", 0)
        available -= _reclaimable(sizes)
    return MemoryLimit(total, max(available, 0))


def _other_nodes(nodes: Path, process: Path) -> set[int]:
    """Return those that a cpuset or `numactl --membind` rules out, and those without CPUs.

    The kernel counts a GH200's GPU memory as a node without CPUs. A cache that spilled there would take it
    from the model.
    """
    with_memory, with_cpus = _nodes_with(nodes, "memory"), _nodes_with(nodes, "cpu")
    if len(with_memory) < 2:
        return set()
    allowed = with_memory
    for limit in (
        re.search(r"^Mems_allowed_list:\s*(\S+)", read_text(process / "status"), re.MULTILINE),
        # The first mapping is the program's, and so shows the policy of the process.
        re.match(r"\S+ bind[^\s:]*:(\S+)", read_text(process / "numa_maps", whole=False)),
    ):
        allowed = (limit and allowed & _numbers(limit[1])) or allowed
    return with_memory - (allowed & with_cpus or allowed)


@cache
def _nodes_with(nodes: Path, what: str) -> set[int]:
    return _numbers(read_text(nodes / f"has_{what}"))


def _numbers(text: str) -> set[int]:
    """Parse a list such as "0-3,8"."""
    spans = [part.split("-") for part in text.split(",") if part]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def _sizes(path: str) -> dict[str, int]:
    return {name: int(kilobytes) * 1024 for name, kilobytes in _SIZE.findall(read_text(path))}


def _reclaimable(sizes: dict[str, int]) -> int:
    return sum(sizes.get(name, 0) for name in _RECLAIMABLE)
