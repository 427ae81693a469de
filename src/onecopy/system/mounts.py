"""The mounts that this process sees."""

import os
import re
from typing import NamedTuple

_NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "9p", "afs", "ceph", "lustre", "gpfs", "beegfs", "panfs"),
    *("wekafs", "glusterfs", "gfs2", "ocfs2", "orangefs", "virtiofs", "vboxsf", "fuse"),
}


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: list[str]
    number: str = ""
    parent: str = ""

    @property
    def on_network(self) -> bool:
        return self.kind.split(".")[0] in _NETWORK and self.kind != "fuse.fuse-overlayfs"

    @property
    def in_ram(self) -> bool:
        return self.kind in ("tmpfs", "ramfs")


def mounts() -> list[Mount]:
    with open("/proc/self/mountinfo", "rb") as file:
        lines = [os.fsdecode(line).rstrip("\n").split(" ") for line in file]
    found = []
    for fields in lines:
        root, point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), text) for text in fields[3:5])
        kind = fields[fields.index("-", 6) + 1]
        found.append(Mount(root, point, kind, fields[-1].split(","), *fields[:2]))
    return found


def mount_of(path: str) -> Mount:
    """Return the mount that holds `path`, which need not exist yet."""
    path = os.path.realpath(path)
    above = [mount for mount in mounts() if os.path.commonpath([mount.point, path]) == mount.point]
    # Walk down as the kernel does: the first mount on the way hides those that lay deeper before it.
    numbers = {mount.number for mount in above}
    found = Mount("/", "/", "unknown", [])  # A chroot may list none.
    ahead = [mount for mount in above if mount.parent == mount.number or mount.parent not in numbers]
    while ahead:
        found = min(reversed(ahead), key=lambda mount: len(mount.point))
        ahead = [mount for mount in above if mount.parent == found.number and mount is not found]
    return found
