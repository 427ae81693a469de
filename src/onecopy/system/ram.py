"""The machine's RAM, without memory that only looks like it."""

from pathlib import Path

import psutil

from onecopy.system.cgroups import MemoryLimit

_NODES = Path("/sys/devices/system/node")
_RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def machine_ram(nodes: Path = _NODES) -> MemoryLimit:
    """Return the total and the available RAM, less that of NUMA nodes without CPUs.

    The kernel counts a GH200's GPU memory as such a node. A cache that spilled there would take it from
    the model.
    """
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for node in nodes.glob("node[0-9]*"):
        try:
            if (node / "cpulist").read_text().strip():
                continue
            lines = [line.split() for line in (node / "meminfo").read_text().splitlines()]
        except OSError:
            continue
        # Such as "Node 1 MemTotal: 97517568 kB".
        sizes = {words[2].rstrip(":"): int(words[3]) * 1024 for words in lines if len(words) == 5}
        total -= sizes.get("MemTotal", 0)
        available -= sum(sizes.get(name, 0) for name in _RECLAIMABLE)
    return MemoryLimit(total, max(available, 0))
