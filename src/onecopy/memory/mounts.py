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
        found.append(Mount(root, point, fields[fields.index("-", 6) + 1], fields[-1].split(",")))
    return found


def mount_of(path: str) -> Mount:
    """Return the mount that holds `path`, which need not exist yet."""
    path = os.path.realpath(path)
    above = [mount for mount in mounts() if os.path.commonpath([mount.point, path]) == mount.point]
    # Of two mounts at one point, the later hides the earlier. A chroot may list none.
    return max(reversed(above), key=lambda mount: len(mount.point), default=Mount("/", "/", "unknown", []))
