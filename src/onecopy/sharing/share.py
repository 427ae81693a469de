"""`share`: an equivalent of a value, with its large parts in memory that the machine holds once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from onecopy.errors import UnsupportedError
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.loans import Loans
from onecopy.sharing.containers.pickled_rows import decode_row, encode_row
from onecopy.sharing.part_finder import Part, PartFinder
from onecopy.sharing.parts import PartRecord, estimate_bytes, is_settled, open_part, stored_form
from onecopy.sharing.rebinding import rebuild
from onecopy.stored_names import public

# The largest parts get a segment each, so that ranks which differ in one part still share the others.
# The rest lie together, since each segment takes descriptors.
_OWN_SEGMENTS = 7


@public
def share(obj: object) -> Any:
    """Return an equivalent of `obj` whose large lists, dicts, arrays and tensors are in shared memory.

    Processes that share equal data end with one copy, whether or not they have a common parent. A write
    to a shared value raises, or takes effect in this process. `obj` itself is left alone, so drop it to free
    its memory.

    Args:
        obj: A list, iterator, dict, array, tensor or frame, or any object that holds them, such as a dataset.

    Example:
        >>> dataset = onecopy.share(CocoDetection("images", "instances.json"))
        >>> type(dataset.coco.anns)
        <class 'onecopy.SharedDict'>
    """
    placement, finder = Placement.of(), PartFinder(obj, whole=False)
    if is_settled(obj):
        return obj
    parts = sorted(finder.parts.values(), key=lambda part: -estimate_bytes(part.value, part.kind))
    groups = [[part] for part in parts[:_OWN_SEGMENTS]] + [parts[_OWN_SEGMENTS:]]
    stored = {
        id(part.value): place
        for group in filter(None, groups)
        for part, place in zip(group, _store(group, placement))
    }
    return _Rebuilder(finder, stored).convert(finder.root)


def _store(parts: list[Part], placement: Placement) -> Iterator[tuple[Blob, PartRecord]]:
    def build(writer: BlobWriter) -> bytes:
        return encode_row([part.write(writer) for part in parts], 0)

    name = parts[0].name + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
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
    return ((blob, record) for record in decode_row(blob.root))


class _Rebuilder:
    """Copies the objects that lead to a part. Everything else is the original's own, so aliases hold."""

    def __init__(self, finder: PartFinder, stored: dict[int, tuple[Blob, PartRecord]]) -> None:
        self._parts = finder.parts
        self._holders = finder.holders()
        self._stored = stored
        self._copies: dict[int, Any] = {}
        self._opening: set[int] = set()
        self._loans = Loans()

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
        return self._copies.setdefault(node, open_part(*self._stored[node], inner, self._loans))
