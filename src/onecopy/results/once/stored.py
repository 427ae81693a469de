"""A result of `once` in one blob: its parts, then a pickle of all that holds them.

The pickle refers to a part by number and record. It refers by number to a lambda or local class that came
with the call, for which each reader puts in its own.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

from onecopy.errors import StorageError, UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter, is_shared
from onecopy.sharing.kinds import LARGE_ITEMS, kind_of
from onecopy.sharing.part_finder import PartFinder, held_by
from onecopy.sharing.parts import Part, PartReader, PartRecord

CHANGES_ARGUMENTS = b"!"  # It stands before the pickle, or in its place. No pickle starts so.
NEEDS_ALL_RANKS = b"&"  # So does this.


def local_definitions(values: Sequence[Any]) -> list[Any]:
    """List the functions and classes in some values that a pickle cannot name, in a repeatable order."""
    found: dict[int, Any] = {}
    seen: dict[int, Any] = {}
    pending = list(values)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        definition = value if isinstance(value, type | types.FunctionType) else type(value)
        if "<" in definition.__qualname__:
            found[id(definition)] = definition
        if type(value) not in (list, dict) or len(value) < LARGE_ITEMS:
            pending += [item for _, item in held_by(value)]
    return list(found.values())


def write_result(writer: BlobWriter, result: object, name: str, definitions: list[Any]) -> bytes:
    text, finder = io.BytesIO(), PartFinder(result, whole=True)
    finder.link_rows()
    pickler = _Pickler(text, writer, finder, definitions)
    try:
        pickler.dump(finder.root)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        if pickler.is_writing:  # Our own refusal of a row, or an error of the user's generator.
            raise
        cause = "it is cyclic, or nested too deeply" if isinstance(error, RecursionError) else error
        raise UnsupportedError(
            f"the result of {name} cannot be passed to other processes: {cause}.",
            remedy="Leave open files, locks and lambdas out of it, and add them afterwards.",
        ) from error
    return text.getvalue()


def changes_arguments(blob: Blob) -> bool:
    return blob.root.removeprefix(NEEDS_ALL_RANKS).startswith(CHANGES_ARGUMENTS)


def needs_all_ranks(blob: Blob) -> bool:
    return blob.root.startswith(NEEDS_ALL_RANKS)


def read_result(blob: Blob, definitions: list[Any]) -> Any:
    try:
        return _Unpickler(blob, definitions).load()
    except (ImportError, AttributeError) as error:
        name = blob.segment.identity.name
        raise StorageError(
            f"the stored result of {name} cannot be rebuilt here: {error}.",
            remedy=f"If its classes have changed, pass a new version= to once, or run `onecopy rm {name}`.",
        ) from error


class _Pickler(pickle.Pickler):
    def __init__(
        self, text: io.BytesIO, writer: BlobWriter, finder: PartFinder, definitions: list[Any]
    ) -> None:
        super().__init__(text, protocol=5)
        self.is_writing = False
        self._writer = writer
        self._parts = finder.parts
        self._definitions = {id(definition): (number,) for number, definition in enumerate(definitions)}
        self._records: dict[int, tuple[int, PartRecord]] = {}

    def persistent_id(self, value: object) -> object:
        # Objects that the finder does not enter, such as our datasets, hand over their shared values here.
        if id(value) not in self._parts and is_shared(value) and (kind := kind_of(value)):
            self._parts[id(value)] = Part(value, kind, type(value).__name__)
        if (part := self._parts.get(id(value))) is None:
            return self._definitions.get(id(value))
        if id(value) not in self._records:
            self.is_writing = True
            self._records[id(value)] = len(self._records), part.write(self._writer)
            self.is_writing = False
        # A new dict each time, so that a part that holds itself ends in an error.
        return *self._records[id(value)], dict(part.inner)


class _Unpickler(pickle.Unpickler):
    def __init__(self, blob: Blob, definitions: list[Any]) -> None:
        super().__init__(io.BytesIO(blob.root.lstrip(CHANGES_ARGUMENTS + NEEDS_ALL_RANKS)))
        self._reader = PartReader(blob)
        self._definitions = definitions
        self._opened: dict[int, Any] = {}

    def persistent_load(self, reference: Any) -> Any:
        number, *part = reference
        if not part:
            return self._definitions[number]
        if number not in self._opened:
            self._opened[number] = self._reader.open(*part)
        return self._opened[number]
