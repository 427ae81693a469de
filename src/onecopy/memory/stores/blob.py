"""Bytes that one process writes once, and every process on the machine maps.

1. Only the holder of the build lock writes. The others wait on that lock, never in a collective.
   If the builder is stopped, they build the value in another segment.
2. The slots are set last. If the builder dies or raises first, the next in line starts over.
3. A sealed body never changes. One that an earlier run left is matched to its checksum before use.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from xxhash import xxh3_128

from onecopy.attributes import is_a
from onecopy.errors import StorageError, warn
from onecopy.memory import pressure
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments import discovery
from onecopy.memory.segments.header import Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import BUILD_BYTE, Segment
from onecopy.memory.sizes import format_size

_ROOT, _CHECKSUM, _END = range(3)  # The slots. The body's end is the seal.
_SLOTS = 3
_ALIGNMENT = 64
_STEP_BYTES = 16 << 20
_LOW_64 = (1 << 64) - 1


class BlobWriter:
    """Appends to a blob's body, or to a private draft of one."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._digest = xxh3_128()
        self._granted = 0
        self.size = 0

    def append(self, data: Buffer, *, align: int = _ALIGNMENT) -> int:
        """Add a flat buffer of bytes, and return its offset in the body."""
        self._write(bytes(-self.size % align))
        offset, view = self.size, memoryview(data)  # type: ignore[arg-type]
        for start in range(0, len(view), _STEP_BYTES):
            self._write(view[start : start + _STEP_BYTES])
        return offset

    def _write(self, data: bytes | memoryview) -> None:
        segment, end = self.segment, self.size + len(data)
        max_bytes = segment.placement.max_bytes
        if max_bytes is not None and end > max_bytes:
            raise StorageError(
                f"{segment.identity.name!r} needs more than max_bytes ({format_size(max_bytes)}), and is "
                "of no use in part.",
                remedy="Raise max_bytes.",
            )
        if end > self._granted:
            if segment.in_ram:  # Caches can shrink, and this cannot.
                pressure.make_room(len(data))
            self._granted = self.size + min(segment.spare_bytes(0.1), _STEP_BYTES)
        if end > self._granted or not segment.write([data], segment.identity.body_offset + self.size):
            raise StorageError(
                f"no room for {segment.identity.name!r} after {format_size(self.size)}: the RAM or its "
                "directory is full. Free some, or set ONECOPY_DIR to a larger folder on a local disk."
            )
        self._digest.update(data)
        self.size = end


# Writes a body, and returns its root: the bytes from which a reader finds its way around.
Build = Callable[[BlobWriter], bytes]


class Blob:
    """A sealed blob. It crosses `multiprocessing` as a handle; any other pickle holds only its name."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        _, slots = segment.map_front()
        self._root, self.nbytes = slots[_ROOT], slots[_END]
        if not self.nbytes:
            raise StorageError(
                f"the shared value {segment.identity.name!r} is gone: every process that held it has ended.",
                remedy="Keep it alive in the sender until it has been received.",
            )
        # Privately, so that a stray write changes this mapping alone, and is no segfault. Any view of it
        # keeps the segment open, and so findable.
        self.data = segment.map(segment.identity.body_offset, self.nbytes, "private", owner=segment)
        self.data.flags.writeable = False
        self._address: int = self.data.ctypes.data

    @property
    def root(self) -> bytes:
        return self.data[self._root : self.nbytes - 1].tobytes()

    def offset_of(self, address: int) -> int | None:
        """Return where an address lies in `data`, if it does."""
        offset = address - self._address
        return offset if 0 <= offset < self.nbytes else None

    def __reduce__(self) -> tuple[object, ...]:
        return Blob, (self.segment,)

    @classmethod
    def obtain(cls, identity: Identity, placement: Placement, build: Build) -> Blob:
        """Return the machine's blob for `identity`. One process builds it, while the others wait."""
        return cls.in_segment(Segment.open(cls.identity(identity), placement, or_in_ram=True), build)

    @staticmethod
    def identity(identity: Identity) -> Identity:
        """Return what the segment of such a blob has."""
        return replace(identity, slots=_SLOTS)

    @staticmethod
    def exists(identity: Identity, placement: Placement) -> bool:
        segment = Segment.find(replace(identity, slots=_SLOTS), placement)
        if segment is not None:
            segment.close()
        return segment is not None

    @classmethod
    def obtain_fresh(cls, identity: Identity, placement: Placement, build: Build) -> Blob:
        """Like `obtain`, but share only a build that had not finished when this call began."""
        attempt = 0
        while True:
            key = xxh3_128(f"{identity.key} {attempt}".encode()).hexdigest()
            segment = Segment.open(replace(identity, key=key, slots=_SLOTS), placement, or_in_ram=True)
            if not segment.map_front()[1][_END]:
                return cls.in_segment(segment, build)
            segment.close()
            attempt += 1

    @classmethod
    def of_content(cls, kind: str, name: str, placement: Placement, build: Build) -> Blob:
        """Build a private draft, then return the machine's one blob with those bytes."""
        identity = Identity("draft", name, os.urandom(16).hex(), _SLOTS)
        if placement.directory is None:  # Nobody else has this key, so a search of /proc would be wasted.
            segment = Segment(discovery.create(identity), replace(placement, keep=False))
        else:
            segment = Segment.open(identity, replace(placement, keep=False), or_in_ram=True)
        draft = cls.in_segment(segment, build)
        with closing(draft.segment):
            return draft.publish(kind, name, placement)

    def publish(self, kind: str, name: str, placement: Placement) -> Blob:
        """Return the machine's one blob with the same bytes, whatever this one's key."""
        private = self.segment.identity.kind == "draft"

        def copy(writer: BlobWriter) -> bytes:
            root = self.root
            for chunk in _chunks(self.segment, self._root):
                offset = writer.append(chunk, align=1)
                if private:  # So that the draft and its copy together never take twice the room.
                    self.segment.punch(self.segment.identity.body_offset + offset, len(chunk))
            return root

        key = _digest_of(self.segment, self.nbytes).hexdigest()
        return Blob.obtain(Identity(kind, name, key), placement, copy)

    @classmethod
    def in_segment(cls, segment: Segment, build: Build) -> Blob:
        """Take over a segment, and build its blob unless another process has."""
        slots, locked = None, False
        try:
            state, slots = segment.map_front()
            if not (slots[_END] and state[State.CHECKED]):
                with closing(segment.lock(BUILD_BYTE)) as lock:
                    locked = lock.acquire()
                    whole = slots[_END] and (state[State.CHECKED] or _is_whole(segment, slots))
                    if locked and not whole:
                        if slots[_END]:
                            warn(f"the kept value {segment.identity.name!r} is damaged, so it is built anew.")
                            slots[_END] = 0
                        _build(segment, slots, build)
                    elif not whole:
                        segment.close()
                        return cls._obtain_stand_in(segment.identity, segment.placement, build)
                    state[State.CHECKED] = 1
            return cls(segment)
        except BaseException:
            if locked and slots is not None and not slots[_END]:
                segment.discard()
            segment.close()
            raise

    @classmethod
    def _obtain_stand_in(cls, identity: Identity, placement: Placement, build: Build) -> Blob:
        """Return another blob for the same value, on which all who found its builder stopped agree."""
        stand_in = replace(identity, probes=(*identity.probes, "stand-in"))
        return cls.obtain(stand_in, replace(placement, keep=False), build)


class Shared:
    """The base of every shared container. Each holds its memory as `_blob`."""

    __slots__ = ()

    def _can_change_(self) -> bool:
        """Tell whether it has rows, such as dicts, that this process could edit in private."""
        return False


def is_shared(value: object) -> bool:
    """Tell whether a value is a list, dict, array, tensor or frame that lies in onecopy's shared memory."""
    # NumPy and pandas make instances of our classes over memory of their own, and those have no blob.
    return is_a(value, Shared) and isinstance(getattr(value, "_blob", None), Blob)


def _build(segment: Segment, slots: memoryview, build: Build) -> None:
    os.ftruncate(segment.fd, segment.identity.body_offset)
    writer = BlobWriter(segment)
    try:
        root = writer.append(build(writer) + b"\0")  # So that even an empty blob has an end.
    except BaseException:
        os.ftruncate(segment.fd, segment.identity.body_offset)
        raise
    slots[_ROOT], slots[_CHECKSUM] = root, (writer._digest.intdigest() ^ root) & _LOW_64
    slots[_END] = writer.size


def _is_whole(segment: Segment, slots: memoryview) -> bool:
    if segment.size() != segment.identity.body_offset + slots[_END]:
        return False
    return (_digest_of(segment, slots[_END]).intdigest() ^ slots[_ROOT]) & _LOW_64 == slots[_CHECKSUM]


def _digest_of(segment: Segment, length: int) -> xxh3_128:
    digest = xxh3_128()
    for chunk in _chunks(segment, length):
        digest.update(chunk)  # type: ignore[arg-type]
    return digest


def _chunks(segment: Segment, length: int) -> Iterator[Bytes]:
    """Read the start of a body through one buffer, which each chunk overwrites."""
    buffer = np.empty(min(length, _STEP_BYTES), np.uint8)
    for start in range(0, length, _STEP_BYTES):
        chunk = buffer[: length - start]
        os.preadv(segment.fd, [chunk], segment.identity.body_offset + start)  # type: ignore[list-item]
        yield chunk
