"""The start of every segment: what it holds and in which format. See docs/format.md."""

from __future__ import annotations

import json
import os
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from onecopy.errors import StorageError

FORMAT_VERSION = 1
HEADER_BYTES = 16384
STATE_OFFSET = 64
_DESCRIPTION_OFFSET = 256
_MAGIC = b"ONECOPY\0"
_PREFIX = struct.Struct("<8sIIQ")  # magic, format version, the description's length and checksum
_NAME_CHARACTERS = 1024
# The body starts on a boundary that every page size divides.
_BODY_ALIGNMENT = 65536


class State(IntEnum):
    """Words that the current users of a segment share. The first user of a kept file zeroes them."""

    CHECKED = 0  # what an earlier run left has been looked over
    GRANTED = 1  # the offset up to which the budget allows records
    FULL = 2  # the budget has said no
    WARNED = 3  # someone has said that the cache is full
    CURSOR = 4  # where processes that fill together take their next work


class DamagedError(StorageError):
    """A segment's header cannot be read."""


@dataclass(frozen=True)
class Identity:
    """What a segment holds."""

    kind: str  # what made it, in one word for `onecopy ls`
    name: str
    key: str  # hexadecimal digest of all that is certain about the content
    slots: int = 0
    # Digests of a few samples, None where loading one failed. They stand beside the key, so that a
    # fault on one rank does not lead it to a cache of its own.
    probes: tuple[str | None, ...] = ()
    version: str = ""  # digest of the user's `version`
    lineage: str = ""  # digest of what stays the same when only the source's files change

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name[-_NAME_CHARACTERS:])
        object.__setattr__(self, "probes", tuple(self.probes))

    @property
    def stem(self) -> str:
        return f"{self.key}-{xxh3_64_hexdigest(json.dumps(self.probes).encode())}"

    @property
    def body_offset(self) -> int:
        return -(-(HEADER_BYTES + 8 * self.slots) // _BODY_ALIGNMENT) * _BODY_ALIGNMENT

    def matches(self, other: Identity) -> bool:
        if (self.key, self.slots, len(self.probes)) != (other.key, other.slots, len(other.probes)):
            return False
        verdicts = [ours == theirs for ours, theirs in zip(self.probes, other.probes) if ours and theirs]
        return all(verdicts) if verdicts else self.probes == other.probes

    def outdates(self, other: Identity) -> bool:
        if (self.kind, self.name) != (other.kind, other.name) or self.matches(other):
            return False
        return self.version != other.version or (bool(self.lineage) and self.lineage == other.lineage)


def initialize(fd: int, identity: Identity) -> None:
    """Lay out an empty segment. The magic goes last, so that a half-made one is never taken for whole."""
    # Allocated now: touching a hole in a mapping on a full tmpfs is SIGBUS, even for a read.
    os.posix_fallocate(fd, 0, identity.body_offset)
    description = json.dumps(asdict(identity)).encode()
    os.pwrite(fd, description, _DESCRIPTION_OFFSET)
    os.pwrite(fd, _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(description), xxh3_64_intdigest(description)), 0)


def read_identity(fd: int, where: str) -> Identity:
    data = os.pread(fd, HEADER_BYTES, 0)
    if len(data) < HEADER_BYTES:
        raise DamagedError(f"{where} is cut short")
    magic, version, length, checksum = _PREFIX.unpack_from(data)
    if magic == _MAGIC and version > FORMAT_VERSION:
        raise StorageError(
            f"{where} has format version {version}, which is newer than this onecopy reads "
            f"({FORMAT_VERSION}). Upgrade onecopy, or delete the file."
        )
    description = data[_DESCRIPTION_OFFSET : _DESCRIPTION_OFFSET + length]
    if (magic, version, checksum) != (_MAGIC, FORMAT_VERSION, xxh3_64_intdigest(description)):
        raise DamagedError(f"{where} has a damaged header")
    try:
        identity = Identity(**json.loads(description))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedError(f"{where} has a damaged header") from error
    texts = identity.kind, identity.name, identity.key, identity.version, identity.lineage
    sound = {*map(type, texts)} == {str} and identity.key.isascii() and type(identity.slots) is int
    if not sound or identity.slots < 0:
        raise DamagedError(f"{where} has a damaged header")
    if os.fstat(fd).st_size < identity.body_offset:
        raise DamagedError(f"{where} is cut short")
    return identity


def reset_state(fd: int) -> None:
    os.pwrite(fd, bytes(_DESCRIPTION_OFFSET - STATE_OFFSET), STATE_OFFSET)
