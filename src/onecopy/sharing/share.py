"""`share`: an equivalent of a value, with its large parts in memory that the machine holds once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from onecopy.errors import UnsupportedError
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter, is_shared
from onecopy.sharing.containers.buffer_pickles import place_of
from onecopy.sharing.containers.loans import Loans
from onecopy.sharing.containers.pickled_rows import decode_row, encode_row
from onecopy.sharing.containers.shared_buffers import write_buffers
from onecopy.sharing.freeing import LEAST_FREED_BYTES, trim, trim_after
from onecopy.sharing.kinds import stored_form
from onecopy.sharing.part_finder import PartFinder
from onecopy.sharing.parts import Part, PartReader, PartRecord
from onecopy.sharing.rebinding import rebuild
from onecopy.sharing.survey.private import warn_of_private
from onecopy.stored_names import public

# The largest parts get a segment each, so that ranks which differ in one part still share the others.
# The rest lie together, since each segment takes descriptors.
_OWN_SEGMENTS = 7


@public
def share(obj: object) -> Any:
    """Return an equivalent of `obj` whose large lists, dicts, arrays and tables are in shared memory.

    Processes that share equal data end with one copy, whether or not they have a common parent. A write
    to a shared value raises, or takes effect in this process. `obj` itself is left alone, so drop it to free
    its memory. A warning names any large value that stays private.

    Args:
        obj: A list, iterator, dict, array, tensor, frame, Arrow table or sparse matrix, or any object that
            holds them, such as a dataset.

    Example:
        >>> dataset = onecopy.share(CocoDetection("images", "instances.json"))
        >>> type(dataset.coco.anns)
        <class 'onecopy.SharedDict'>
    """
    placement, finder = Placement.of(), PartFinder(obj, whole=False)
    if is_shared(obj) and not finder.parts:
        return obj
    large = [part.value for part in finder.parts.values() if part.estimated_bytes() >= LEAST_FREED_BYTES]
    shared = _move(finder, placement)
    del finder  # It holds what was converted on the way, such as a frame's text.
    if large:
        trim()
        trim_after([obj, *large[:_OWN_SEGMENTS]])
    warn_of_private(shared, f"this {type(obj).__name__}")
    return shared


def _move(finder: PartFinder, placement: Placement) -> Any:
    finder.link_rows()
    parts, loans = finder.parts.values(), Loans()
    stored: dict[int, tuple[PartReader, PartRecord]] = {}
    for store, bundles in [
        (_store, [[part] for part in parts if not part.pickled]),
        (_store_buffers, _with_buffers_in_common([part for part in parts if part.pickled])),
    ]:
        for group in _groups(bundles):
            blob, records = store(group, _name_of(group), placement)
            reader = PartReader(blob, loans)
            stored |= {id(part.value): (reader, record) for part, record in zip(group, records)}
    return _Rebuilder(finder, stored).convert(finder.root)


def _with_buffers_in_common(parts: list[Part]) -> list[list[Part]]:
    """Bundle a table with its slices and columns, so that their memory is stored once."""
    bundles: list[list[Part]] = []
    numbers: dict[int, int] = {}  # by a buffer's address
    for part in parts:
        addresses = [buffer.ctypes.data for buffer in part.moved]
        number = next((numbers[address] for address in addresses if address in numbers), len(bundles))
        if number == len(bundles):
            bundles.append([])
        for other in {numbers[address] for address in addresses if address in numbers} - {number}:
            addresses += [buffer.ctypes.data for joined in bundles[other] for buffer in joined.moved]
            bundles[number], bundles[other] = bundles[number] + bundles[other], []
        bundles[number].append(part)
        numbers |= dict.fromkeys(addresses, number)
    return list(filter(None, bundles))


def _groups(bundles: list[list[Part]]) -> Iterator[list[Part]]:
    """Yield the parts for each segment."""
    bundles = sorted(bundles, key=lambda bundle: -bundle[0].estimated_bytes())
    yield from bundles[:_OWN_SEGMENTS]
    if rest := [part for bundle in bundles[_OWN_SEGMENTS:] for part in bundle]:
        yield rest


def _name_of(parts: list[Part]) -> str:
    return parts[0].name + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")


def _store_buffers(parts: list[Part], name: str, placement: Placement) -> tuple[Blob, list[PartRecord]]:
    """The pickles stay out of the blob, so ranks that hold different slices of one table share it too."""
    buffers = {place_of(buffer): buffer for part in parts for buffer in part.moved}

    def build(writer: BlobWriter) -> bytes:
        return encode_row(write_buffers(writer, buffers.values()), 0)

    blob = Blob.obtain(
        Identity("shared", name, fingerprint(["buffers", *buffers.values()])), placement, build
    )
    spans = dict(zip(buffers, decode_row(blob.root)))
    return blob, [
        (part.kind, part.pickled.text, [spans.get(place_of(each), each) for each in part.pickled.buffers])
        for part in parts
        if part.pickled
    ]


def _store(parts: list[Part], name: str, placement: Placement) -> tuple[Blob, list[PartRecord]]:
    def build(writer: BlobWriter) -> bytes:
        return encode_row([part.write(writer) for part in parts], 0)

    if all(part.kind in ("array", "tensor") for part in parts):
        # These are hashed where they lie, so that only one rank writes them.
        key = fingerprint(
            [
                (str(part.value.dtype), tuple(part.value.shape), stored_form(part.value, part.kind))
                for part in parts
            ]
        )
        blob = Blob.obtain(Identity("shared", name, key), placement, build)
    else:
        blob = Blob.of_content("shared", name, placement, build)
    return blob, decode_row(blob.root)


class _Rebuilder:
    """Copies the objects that lead to a part. Everything else is the original's own, so aliases hold."""

    def __init__(self, finder: PartFinder, stored: dict[int, tuple[PartReader, PartRecord]]) -> None:
        self._parts = finder.parts
        self._holders = finder.holders()
        self._stored = stored
        self._copies: dict[int, Any] = {}
        self._opening: set[int] = set()

    def convert(self, value: object) -> Any:
        node = id(value)
        if node not in self._holders:
            return value
        if node in self._copies:
            return self._copies[node]
        if node not in self._parts:
            return rebuild(value, self.convert, partial(self._copies.setdefault, node))
        part = self._parts[node]
        if node in self._opening:
            raise UnsupportedError(f"cannot share {part.name}: it is cyclic (it holds itself).")
        self._opening.add(node)
        inner = {position: self.convert(row) for position, row in part.inner.items()}
        reader, record = self._stored[node]
        return self._copies.setdefault(node, reader.open(record, inner))
