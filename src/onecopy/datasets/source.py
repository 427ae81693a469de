"""The cache of one map-style dataset of the user's."""

from __future__ import annotations

from typing import Any

from torch.utils.data import Dataset

from onecopy.datasets.leaf import CachedLeaf, SampleCache, check_index
from onecopy.datasets.probing import Findings
from onecopy.datasets.splitting import Split, shallow_copy
from onecopy.errors import UnsupportedError
from onecopy.memory.libc import Buffer
from onecopy.memory.records import RecordStore
from onecopy.sharing import codec
from onecopy.sharing.keys import UnstableValueError, fingerprint, qualified_name


class SourceCache(SampleCache):
    def __init__(
        self, store: RecordStore, source: Any, split: Split | None, recipe: str, *, thread_safe: bool
    ) -> None:
        super().__init__(store)
        self.recipe = recipe  # a digest of the part of the key that is the same on any machine
        self.source = source if split is None else shallow_copy(source, split)
        self.thread_safe = thread_safe
        self._split = split

    def load(self, slot: int) -> list[Buffer]:
        sample = self.source[slot] if self._split is None else self._split.load(self.source, slot)
        return encode_sample(sample)

    def describe(self, slot: int) -> str:
        return f"sample {slot} of {self.store.segment.identity.name!r}"


class CachedSource(CachedLeaf):
    """A source's cached samples, followed by the steps that were split off its transform."""

    def __init__(self, cache: SourceCache, findings: Findings) -> None:
        self._cache = cache
        self._length = len(cache.store)
        self.split = findings.split
        self.shapes = findings.shapes

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            index = check_index(index, self._length)
        sample = codec.decode(self._cache.read(index))
        return sample if self.split is None else self.split.finish(sample)

    def _bare(self) -> CachedSource:
        twin = self._duplicate()
        twin.split = None
        return twin


def encode_sample(sample: object) -> list[Buffer]:
    try:
        return codec.encode(sample)
    except Exception as error:
        raise UnsupportedError(
            f"the sample cannot be pickled ({error}). Return arrays, tensors, images or plain values, and "
            "make the rest in transform="
        ) from error


def tables(source: Any, seen: frozenset[int] = frozenset()) -> dict[str, Any]:
    """Return a source's per-sample tables: its attributes that are as long as it is.

    A dataset that it wraps adds its own tables, and not the rest of its state.
    """
    found: dict[str, Any] = {}
    length = _length(source)
    for name, value in sorted(_attributes(source).items()):
        if id(value) in seen or value is source or isinstance(value, str | bytes | type):
            continue
        if isinstance(value, Dataset):
            found[name] = qualified_name(type(value)), _length(value), tables(value, seen | {id(source)})
        elif length is not None and _length(value) == length and not callable(value):
            found[name] = value
    if isinstance(source, list | tuple | dict) or hasattr(source, "__array__"):
        found["itself"] = source
    return found


def tables_digest(source: Any) -> str:
    digests = {}
    for name, table in tables(source).items():
        try:
            digests[name] = fingerprint(table)
        except UnstableValueError:  # Rows that hold themselves. The probes still stand for them.
            digests[name] = qualified_name(type(table))
    return fingerprint(digests)


def _attributes(source: Any) -> dict[str, Any]:
    slots = (name for kind in type(source).__mro__ for name in getattr(kind, "__slots__", ()))
    return {name: getattr(source, name, None) for name in slots} | dict(getattr(source, "__dict__", {}))


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None
