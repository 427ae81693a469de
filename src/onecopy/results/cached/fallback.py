"""Caching the files of a source whose samples cannot be stored. It runs as written, with its readers served.

1. Files lie in the machine's `FileCache` of the cache's name, which lasts while any process holds it. So a
   parent opens it before its workers start. If nothing told it to, it does so for the next pass.
2. A sample has a mark if its latest load left all its files cached. Marks serve `stats` and `warm`, and
   spare a sample that cannot be stored another try. No sample's value depends on one.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import StorageError
from onecopy.identity import passes
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import probe_indices
from onecopy.memory.libc import Buffer
from onecopy.memory.segments.header import MOST_DROPS, SLOTS_KIND, Identity, State, inode_digest
from onecopy.memory.segments.placement import Placement
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.records import RecordStore
from onecopy.readers import libraries
from onecopy.readers.file_cache import FileCache
from onecopy.readers.reading import Reading
from onecopy.results.cached.calls import SourceOptions
from onecopy.results.cached.inputs import SourceInputs
from onecopy.results.cached.split.stand_ins import shallow_copy
from onecopy.samples import Source
from onecopy.system.open_files import unshare_positions_in_worker
from onecopy.system.patches import is_storing
from onecopy.tally import Tally

T = TypeVar("T")

# One handle serves all the sources of a call, which may be thousands.
_file_caches: weakref.WeakValueDictionary[tuple[str, Placement], FileCache] = weakref.WeakValueDictionary()


class Fallback:
    """One source's use of a cache of files."""

    def __init__(self, files: FileCache, marks: RecordStore, given_back: int) -> None:
        """Use `open`."""
        self.files, self.marks, self._given_back = files, marks, given_back
        self._reading = Reading(files, len(marks))
        self._has_hooked, self._pass = False, passes.turn

    @classmethod
    def open(cls, name: str, placement: Placement, key: object, length: int) -> Fallback:
        """`key` tells this source from the others that read the same files."""
        if (files := _file_caches.get((name, placement))) is None:
            files = _file_caches[name, placement] = FileCache(name, placement)
        inode, given_back = inode_digest(files.store.segment.inode()), files.store.state[State.GIVEN_BACK]
        identity = Identity(SLOTS_KIND, name, fingerprint([key, length, given_back]), length, evidence=inode)
        return cls(files, RecordStore.open(identity, Placement(directory=placement.directory)), given_back)

    def __reduce__(self) -> tuple[object, ...]:
        return Fallback, (self.files, self.marks, self._given_back)

    def __deepcopy__(self, memo: dict[int, object]) -> Fallback:
        return self

    def hook_readers(self) -> None:
        """They stay hooked for as long as this exists."""
        if not self._has_hooked:
            libraries.PATCHES.hold()
            self._has_hooked, weakref.finalize(self, libraries.PATCHES.release).atexit = True, False

    def is_current(self, length: int) -> bool:
        """Tell whether the marks still hold. Nothing says whose files were given back."""
        return (len(self.marks), self._given_back) == (length, self.files.store.state[State.GIVEN_BACK])

    def mark(self, slot: int) -> None:
        if not self.marks.has(slot):
            self.marks.put(slot, [])

    @contextmanager
    def serving(self, slots: Sequence[int]) -> Iterator[None]:
        """Serve the readers for a load of some samples, and note the outcome in their marks."""
        if is_storing.get():  # The source lies within another, whose sample holds these files' data.
            yield
            return
        self.hook_readers()
        reading, slots = self._reading, [slot for slot in slots if slot < len(self.marks)]
        reading.is_first_epoch = not (slots and self.marks.has(slots[0]))
        if self._pass is not passes.turn:
            self._pass = passes.turn
            reading.begin_pass()
        cached, unstored = _reads(reading)
        try:
            with reading.serving(max(1, len(slots))):
                yield
        except Exception:
            if len(slots) == 1:
                self.marks.mark_failed(slots[0], discard=True)
            raise
        now = _reads(reading)
        for slot in slots:
            if now[0] > cached and now[1] == unstored:
                self.mark(slot)
            else:
                self.marks.remove(slot)


@dataclass
class Local:
    """What each process has of its own."""

    pid: int
    lock: threading.RLock
    replaced: set[str] | None = None  # the source's transforms that the views put back
    views: tuple[Any, Any] = (None, None)
    batching: Any = None


class SourceAsWritten(SampleCache):
    """The half of a source's cache that serves whatever it cannot store."""

    cause: str | None = None  # why it stores nothing, unless checks have shown that
    calls_readers: bool | None = None  # whether the probes did, if that was looked into
    fallback: Fallback | None = None

    def __init__(self, store: RecordStore, options: SourceOptions, inputs: SourceInputs) -> None:
        super().__init__(store)
        self.options = options
        self.inputs = inputs
        self.thread_safe = options.thread_safe
        self._local: Local | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_local": None}

    @property
    def source(self) -> Source:
        return self.inputs.source

    @property
    def is_spent(self) -> bool:
        """Whether it stores nothing any more."""
        return self.store.state[State.DROPS] >= MOST_DROPS

    @property
    def file_cache(self) -> FileCache | None:
        return self.fallback.files if self.fallback and self._falls_back() else None

    def fall_back(self) -> Fallback | None:
        """Open the cache of files, and tell the parent of this process to hold it too."""
        self.store.state[State.FALLS_BACK] = 1
        return self.open_fallback()

    def open_fallback(self) -> Fallback | None:
        if self.fallback is None or not self.fallback.is_current(len(self.store)):
            key = self.store.segment.identity.key, self.inputs.evidence.digest
            try:
                self.fallback = Fallback.open(self.name, self.options.placement, key, len(self.store))
            except (StorageError, OSError) as error:
                self.fallback = None
                Tally().problem(f"the files of {self.name!r} are not cached: {error}")
        return self.fallback

    def join_fallback(self) -> None:
        """Hold the cache of files if any process needs it, so that it outlasts their workers."""
        if self._falls_back() and (fallback := self.open_fallback()):
            fallback.hook_readers()
            libraries.prepare()

    def _falls_back(self) -> bool:
        return self.is_spent or bool(self.store.state[State.FALLS_BACK])

    def counted(self) -> SampleCache:
        """Return what `warm` fills and `stats` counts."""
        self.join_fallback()
        return FileFill(self, self.fallback) if self.is_spent and self.fallback else self

    def describe(self, slot: int) -> str:
        return f"sample {slot} of {self.name!r}"

    def remark(self) -> str:
        """Say why samples are loaded as written, if any are, and what is cached of them."""
        self.join_fallback()
        if self.is_spent:
            why = f"It runs as written, since {self.cause or 'hits have twice differed from fresh loads'}."
        elif self._falls_back():
            why = "A sample that cannot be stored, or whose index is no integer, is loaded as written."
        else:
            return ""
        if self.file_cache is None:
            return why
        if self.is_spent and self.calls_readers is False:
            return f"{why} No file is cached either, since it calls no reader that onecopy knows."
        held = f"{self.file_cache.store.count():,} files, {format_size(self.file_cache.store.nbytes)}"
        return f"{why} What known readers read for it is cached instead: so far {held}."

    def as_written(self, slot: int) -> Any:
        with self.lock():
            return self.attempt(slot, self._served, [slot], self.source.__getitem__, slot)

    def by_other_index(self, index: Any) -> Any:
        """Read by an index that is no integer, such as a region. Any error is the source's own."""
        with self.lock():
            return self._served([], self.source.__getitem__, index)

    def _served(self, slots: Sequence[int], load: Callable[..., T], *arguments: object) -> T:
        fallback = self.fallback if self.file_cache else self.fall_back()
        with fallback.serving(slots) if fallback else nullcontext():
            return load(*arguments)

    def lock(self) -> AbstractContextManager[object]:
        local = self._own_state()
        return nullcontext() if self.thread_safe else local.lock

    def _own_state(self) -> Local:
        local = self._local
        if local is None or local.pid != os.getpid():
            unshare_positions_in_worker()
            local = self._local = Local(os.getpid(), threading.RLock())
        return local


class FileFill(SampleCache):
    """A source that runs as written, as `warm` and `stats` see it. Its records are the marks."""

    holds_samples = False

    def __init__(self, cache: SourceAsWritten, fallback: Fallback) -> None:
        super().__init__(fallback.marks)
        self._cache, self._fallback = cache, fallback
        self.thread_safe = cache.thread_safe

    @property
    def file_cache(self) -> FileCache:
        return self._fallback.files

    @property
    def full(self) -> bool:
        return self._cache.calls_readers is False or self.file_cache.full

    def describe(self, slot: int) -> str:
        return self._cache.describe(slot)

    def put_fetched(self, slot: int, fetched: None) -> list[Buffer]:
        return []

    def _from_storage(self, slot: int) -> None:
        with self._cache.lock(), ExitStack() as stack, self._fallback.serving([slot]):
            if not self.thread_safe:  # Otherwise another thread's draws would be undone too.
                stack.enter_context(self._generators.restored())
            self._cache.source[slot]

    @cached_property
    def _generators(self) -> PrivateGenerators:
        return PrivateGenerators(self._cache.source)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_generators"}


def calls_readers(source: Source) -> bool | None:
    """Tell whether a source's probes call a known reader. None means that none of them loads."""
    source, answer = shallow_copy(source), None
    with ExitStack() as stack, GeneratorWatch(), PrivateGenerators(source).restored():
        reading = Reading(stack.enter_context(closing(FileCache(os.urandom(16).hex(), Placement.of()))))
        libraries.PATCHES.hold()
        stack.callback(libraries.PATCHES.release)
        for index in probe_indices(len(source)):
            with suppress(Exception), reading.serving():
                source[index]
                answer = False
            if any(_reads(reading)):
                return True
    return answer


def _reads(reading: Reading) -> tuple[int, int]:
    """Count the reads that have left their file cached, and those that have not."""
    cached = unstored = 0
    for (kind, _), count in list(reading.tally.counts.items()):
        cached += count * (kind in ("hit", "stored"))
        unstored += count * (kind == "unstored")
    return cached, unstored
