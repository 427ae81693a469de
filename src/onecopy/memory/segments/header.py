"""The start of every segment: what it holds and in which format. See docs/format.md."""

from __future__ import annotations

import json
import os
import struct
from dataclasses import asdict, dataclass, field
from enum import IntEnum

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from onecopy.errors import StorageError

FORMAT_VERSION = 3
HEADER_BYTES = 16384
STATE_OFFSET = 64
SLOTS_KIND = "slots"  # of a listing's slots, whose evidence is the `inode_digest` of their keyed store
STAMPS_KIND = "stamps"  # of the table in which a memoized function notes its files. It never shrinks.
_DESCRIPTION_OFFSET = 256
_MAGIC = b"ONECOPY\0"
_PREFIX = struct.Struct("<8sIIQ")  # magic, format version, the description's length and checksum
# The evidence lies outside the description, so that one small write adds it to a file.
_EVIDENCE_OFFSET, _EVIDENCE_BYTES = 48, 16
_FILES_OFFSET = 24  # and likewise the stamp of the named files
_SEATS = 1024  # bytes at the header's end: one for each rank, which it sets when it joins a job's segment
_PAYERS = 64  # words before the seats: the `group_id` of each control group that is charged for records
_PAYERS_END = (HEADER_BYTES - _SEATS - STATE_OFFSET) // 8  # counted from the first state word
_NAME_CHARACTERS, _FORM_CHARACTERS = 1024, 160
# The body starts on a boundary that every page size divides.
_BODY_ALIGNMENT = 65536


class State(IntEnum):
    """Words that the current users of a segment share. The first user of a kept file zeroes most."""

    CHECKED = 0  # what an earlier run left has been looked over
    GRANTED = 1  # the offset up to which the budget allows records
    FULL = 2  # when the budget last said no, in nanoseconds; 0 if it has room
    WARNED = 3  # someone has said that the cache is full
    CURSOR = 4  # where processes that fill together take their next work
    STORED = 5  # entries that a keyed store has had, or that one listing has added to it
    RUN = 6  # a random number that holds until a keyed store's last user leaves
    REPLACED = 7  # a compacted copy has taken this file's name
    RECHECKS = 8  # how often a listing's slots have been emptied
    TIDIED = 9  # someone has looked for the records of files that are gone
    # 10 is set by the release that writes format 2.
    UNSTORED = 11  # someone has warned of a result that is not stored
    STAMPS_CHECKED = 12  # someone has looked whether a store of images needs a migration
    DROPS = 13  # how often all records have been dropped. From `MOST_DROPS` on, nothing is stored.
    DEAD_END = 14  # the offset up to which the body holds only dropped records
    REMOVALS = 15  # how often outdated entries have left a keyed store
    HIT = 16  # someone has read a record back
    LOAD_MS = 17  # how long the slowest of the processes' first loads took, rounded up
    UNTIDY = 18  # a load has left something open, or changed
    UNCHECKED = 19  # someone has warned of a check that could not load
    PAUSED = 20  # someone has warned that a source changes too often
    GIVEN_BACK = 21  # bytes of RAM that have been given back because it ran short
    LINKS = 22  # some file of a listing is a link, or has a second name
    FALLS_BACK = 23  # someone has loaded samples as written, through a cache of their files


MOST_DROPS = 2


def is_first(state: memoryview, flag: State) -> bool:
    """Raise a flag, and tell whether nobody had. Without a lock, two processes may both be first."""
    was_raised, state[flag] = state[flag], 1
    return not was_raised


def note_payer(state: memoryview, group: int) -> None:
    """Note that a control group is charged for some records. Hold the write lock."""
    payers = _payers(state)
    if group not in payers and 0 in payers:
        state[_PAYERS_END - _PAYERS + payers.index(0)] = group


def may_be_payer(state: memoryview, group: int) -> bool:
    """Any group may be if none is noted, as by an earlier release, or if the list has run full."""
    payers = _payers(state)
    return group in payers or not payers[0] or bool(payers[-1])


def _payers(state: memoryview) -> list[int]:
    return state[_PAYERS_END - _PAYERS : _PAYERS_END].tolist()


class DamagedError(StorageError):
    """A segment's header cannot be read."""


@dataclass(frozen=True)
class Identity:
    """What a segment holds."""

    kind: str  # what made it, in one word for `onecopy ls`
    name: str
    key: str  # hexadecimal digest of all that is certain about the content
    slots: int = 0
    # Digests of a few samples, None where loading one failed. They are compared apart from the key, so
    # that one failed read cannot make a second cache.
    probes: tuple[str | None, ...] = ()
    version: str = ""  # digest of the user's `version`
    lineage: str = ""  # digest of what a later state of the same source has too
    # 32 hexadecimal digits: a digest of the code and the settings behind the content. Like the probes, it
    # tells apart segments of one key.
    evidence: str = ""
    form: str = ""  # how samples are stored, for `onecopy ls`; never compared
    keyed: bool = False  # whether the slots hold a keyed store's index
    note: str = ""  # what its maker leaves for later users; never compared
    files: int = 0  # a digest of the sizes and times of the files that the settings name. 0 matches any.
    call: str = ""  # the call in one job that the segment belongs to; empty if it belongs to the machine
    job: str = ""  # names that job for people; never compared
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name[-_NAME_CHARACTERS:])
        object.__setattr__(self, "form", self.form[:_FORM_CHARACTERS])
        object.__setattr__(self, "probes", tuple(self.probes))

    @property
    def stem(self) -> str:
        """The name of a new segment. No other format has it, so other releases do not wait for it."""
        optional = filter(None, [self.files, self.call])
        rest = json.dumps([self.probes, self.evidence, FORMAT_VERSION, *optional])
        return f"{self.key}-{xxh3_64_hexdigest(rest.encode())}"

    @property
    def body_offset(self) -> int:
        return -(-(HEADER_BYTES + 8 * self.slots) // _BODY_ALIGNMENT) * _BODY_ALIGNMENT

    @property
    def lacks_some_probes(self) -> bool:
        """Whether it may match a segment of another stem, because some of its probes have failed."""
        return not all(self.probes) and any(self.probes)

    def matches(self, other: Identity) -> bool:
        if _certain_facts(self) != _certain_facts(other):
            return False
        if self.files and other.files and self.files != other.files:
            return False
        verdicts = [ours == theirs for ours, theirs in zip(self.probes, other.probes) if ours and theirs]
        return all(verdicts) if verdicts else self.probes == other.probes

    def outdates(self, other: Identity) -> bool:
        """Tell whether this is a later state of the other's source, so that the other need not be kept."""
        if (self.kind, self.name) != (other.kind, other.name) or self.matches(other):
            return False
        return self.version != other.version or (bool(self.lineage) and self.lineage == other.lineage)


def _certain_facts(of: Identity) -> tuple[object, ...]:
    return of.key, of.evidence, of.call, of.slots, of.keyed, len(of.probes)


def inode_digest(inode: tuple[int, int]) -> str:
    return f"{inode[0] + 1:016x}{inode[1]:016x}"


def initialize(fd: int, identity: Identity) -> None:
    """Lay out an empty segment. The magic goes last, so that a half-made one is never taken for whole."""
    # Allocated now: touching a hole in a mapping on a full tmpfs is SIGBUS, even for a read.
    os.posix_fallocate(fd, 0, HEADER_BYTES + 8 * identity.slots)
    if os.fstat(fd).st_size < identity.body_offset:
        os.ftruncate(fd, identity.body_offset)
    fields = asdict(identity)
    write_evidence(fd, fields.pop("evidence"))
    write_files(fd, fields.pop("files"))
    version = fields.pop("format_version")
    if not identity.call:
        del fields["call"], fields["job"]
    description = json.dumps(fields).encode()
    os.pwrite(fd, description, _DESCRIPTION_OFFSET)
    os.pwrite(fd, _PREFIX.pack(_MAGIC, version, len(description), xxh3_64_intdigest(description)), 0)


def retire(fd: int, size: int) -> None:
    """Mark all records as dropped, for who still views one, and the segment as one that nobody may open."""
    os.pwrite(fd, size.to_bytes(8, "little"), STATE_OFFSET + 8 * State.DEAD_END)
    os.pwrite(fd, bytes(len(_MAGIC)), 0)


def write_evidence(fd: int, evidence: str) -> None:
    os.pwrite(fd, int(evidence or "0", 16).to_bytes(_EVIDENCE_BYTES, "big"), _EVIDENCE_OFFSET)


def write_files(fd: int, files: int) -> None:
    os.pwrite(fd, files.to_bytes(8, "little"), _FILES_OFFSET)


def take_seat(fd: int, rank: int) -> bool:
    """Note that a rank has joined, and tell whether none with that number had. Hold the write lock."""
    offset = HEADER_BYTES - _SEATS + rank % _SEATS
    return os.pread(fd, 1, offset) == b"\0" and os.pwrite(fd, b"\1", offset) == 1


def read_identity(fd: int, where: str) -> Identity:
    data = os.pread(fd, HEADER_BYTES, 0)
    if len(data) < HEADER_BYTES:
        raise DamagedError(f"{where} is cut short")
    magic, version, length, checksum = _PREFIX.unpack_from(data)
    if magic == _MAGIC and version > FORMAT_VERSION:
        raise StorageError(
            f"{where} has format version {version}, which is newer than this onecopy reads "
            f"({FORMAT_VERSION}).",
            remedy="Upgrade onecopy, or delete the file.",
        )
    description = data[_DESCRIPTION_OFFSET : _DESCRIPTION_OFFSET + length]
    if version < 1 or (magic, checksum) != (_MAGIC, xxh3_64_intdigest(description)):
        raise DamagedError(f"{where} has a damaged header")
    evidence = data[_EVIDENCE_OFFSET : _EVIDENCE_OFFSET + _EVIDENCE_BYTES]
    try:
        fields = json.loads(description)
        identity = Identity(
            **fields,
            evidence=evidence.hex() if any(evidence) else "",
            files=int.from_bytes(data[_FILES_OFFSET : _FILES_OFFSET + 8], "little"),
            format_version=version,
        )
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedError(f"{where} has a damaged header") from error
    texts = identity.kind, identity.name, identity.key, identity.version, identity.lineage, identity.form
    sound = {*map(type, [*texts, identity.call, identity.job])} == {str} and type(identity.slots) is int
    if not sound or not identity.key.isascii() or identity.slots < 0:
        raise DamagedError(f"{where} has a damaged header")
    if os.fstat(fd).st_size < identity.body_offset:
        raise DamagedError(f"{where} is cut short")
    return identity


def read_state(fd: int) -> memoryview:
    """Return a copy of the state words."""
    return memoryview(os.pread(fd, _DESCRIPTION_OFFSET - STATE_OFFSET, STATE_OFFSET)).cast("Q")


def reset_state(fd: int) -> None:
    """Zero the state words, but for the one that describes the body."""
    old, new = read_state(fd), memoryview(bytearray(_DESCRIPTION_OFFSET - STATE_OFFSET)).cast("Q")
    if (end := old[State.DEAD_END]) in range(0, os.fstat(fd).st_size + 64, 64):  # Or checksums must decide.
        new[State.DEAD_END] = end
    os.pwrite(fd, new, STATE_OFFSET)
