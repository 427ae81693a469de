"""The results of one function, by call.

1. A key is a digest of the call's context, its arguments, the rows of tables that those select, and the real
   paths of the files that any of them name. The files' sizes and times are the entry's stamp, so a changed
   file replaces its entry.
2. A result is stored only if the call drew nothing, changed nothing that it reads, and no link moved.
3. A miss returns what a hit will: the result, rebuilt from its stored bytes.
"""

from __future__ import annotations

import marshal
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.errors import warn
from onecopy.identity.arguments import Parameters, plain
from onecopy.identity.dependencies import UNBOUND
from onecopy.identity.draws.watching import Watched
from onecopy.identity.hashing import UnstableValueError
from onecopy.memory import codec
from onecopy.memory.segments.header import Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.results.memoized.context import Context, Look, named_by
from onecopy.results.memoized.file_stamps import (
    FileStamps,
    NamedFile,
    could_be_path,
    is_behind_link,
    working_directory,
)
from onecopy.results.memoized.stores import open_store
from onecopy.system.io_counters import bytes_moved
from onecopy.system.open_files import unshare_positions_in_worker

if TYPE_CHECKING:
    from onecopy.results.images import ResultImages

_MOST_CONTEXTS = 4096
_LOGS = xxh3_128_digest(b"logs")  # the key of the list of files that the function itself appends to
_MARSHAL_VERSION = 2  # Later ones record which equal values are one object.

Args = tuple[object, ...]
Kwargs = dict[str, object]
Files = dict[str, NamedFile]  # by absolute path


@dataclass(frozen=True)
class MemoizeOptions:
    """The checked arguments of `memoize`, and the identity that follows from them and the function."""

    identity: Identity
    placement: Placement
    images: ResultImages | None
    allow_random: bool


@dataclass
class _Miss:
    context: Context
    instance: object
    args: Args
    kwargs: Kwargs
    files: Files  # that the arguments name, as they were just before the call
    key: bytes
    stamp: int
    written_bytes: int | None  # by this thread so far; None unless this call is to show the function's logs
    is_stored: bool = False

    @property
    def arguments(self) -> Args:
        return self.args if self.instance is UNBOUND else (self.instance, *self.args)


class CallCache:
    def __init__(
        self, function: Callable[..., object], options: MemoizeOptions, job_start_ns: int | None = None
    ) -> None:
        self.function = function
        self.options = options
        self.name = options.identity.name
        self.store = open_store(options.identity, options.placement)
        self.stamps = FileStamps(options.identity, options.placement, job_start_ns)
        self.doubts = 0  # results that were not stored because another thread may have drawn meanwhile
        self._parameters = [Parameters(function, is_bound=False), Parameters(function, is_bound=True)]
        self._contexts: dict[int, Context] = {}  # by the id of the instance
        self._watchers: dict[int, object] = {}
        self._logs: set[str] = set()
        self._owner, self._has_warned = os.getpid(), False

    def call(self, instance: object, args: Args, kwargs: Kwargs) -> Any:
        context = self._contexts.get(id(instance))
        if context is None or not context.is_current(instance):
            context = self.context(instance)
        asked: Files = {}
        payload = self.store.get(*self._locate(context, instance, args, kwargs, partial(self._look, asked)))
        if payload is not None:
            try:
                return codec.decode(payload)
            except (AttributeError, ImportError):  # It is of a class that has since been moved.
                self.store.remove(self._locate(context, instance, args, kwargs, self.stamps.get)[0])
        # The function is called from here, so that a recursive one takes few frames at each level.
        miss = self._prepare(context, instance, args, kwargs, asked)
        return self._finish(miss, self._runner(context)(self.function, *miss.arguments, **kwargs))

    def fill(self, instance: object, item: object) -> tuple[bool, Any]:
        """Make the call with one argument unless it is cached. Returns whether it is now, and any result."""
        context, asked = self.context(instance), Files()
        if self.store.has(*self._locate(context, instance, (item,), {}, partial(self._look, asked))):
            return True, ...
        miss = self._prepare(context, instance, (item,), {}, asked)
        result = self._finish(miss, self._runner(context)(self.function, *miss.arguments))
        return miss.is_stored, result

    def _runner(self, context: Context) -> Callable[..., Watched[object]]:
        return _run_unwatched if self.options.allow_random else context.watch.call

    def count(self) -> int:
        return self.store.count() - self.store.has(_LOGS)

    def context(self, instance: object) -> Context:
        earlier = self._contexts.get(id(instance))
        if earlier is not None and earlier.is_current(instance):
            return earlier
        context = Context(self.function, instance, earlier)
        self._read_logs()
        context.set_files(context.look_at_files(self.stamps.get, self._logs))
        if earlier is not None and (earlier.key, earlier.stamp) == (context.key, context.stamp):
            context.has_run = earlier.has_run
        self._remember(instance, context)
        return context

    def _remember(self, instance: object, context: Context) -> None:
        number, cache = id(instance), weakref.ref(self)

        def forget(_: object = None) -> None:
            if (alive := cache()) is not None:
                alive._forget(number)

        self._contexts[number] = context
        with suppress(TypeError):  # Then another instance may get its id, and will find it outdated.
            self._watchers[number] = weakref.ref(instance, forget)
        if len(self._contexts) > _MOST_CONTEXTS:
            self._forget(next(iter(self._contexts.copy())))

    def _forget(self, number: int) -> None:
        self._contexts.pop(number, None)
        self._watchers.pop(number, None)

    def _look(self, asked: Files, path: str) -> NamedFile:
        found = self.stamps.known(path)
        if found is None:
            found = asked[path] = self.stamps.ask(path)
        return found

    def _locate(
        self, context: Context, instance: object, args: Args, kwargs: Kwargs, look: Look
    ) -> tuple[bytes, int]:
        """Return a call's key and stamp."""
        parameters = self._parameters[instance is not UNBOUND]
        values, names = parameters.values(args, kwargs)
        texts: list[str] = []
        try:
            parts = [context.key, names, *[plain(value, texts) for value in values]]
        except UnstableValueError as error:
            raise UnstableValueError(
                f"memoize cannot tell calls of {self.name} apart by its argument "
                f"{parameters.name_unstable(values, names)}: {error}.",
                remedy="Pass plain values, such as a path or seed, and make the object inside the function.",
            ) from error
        if context.rows:
            parts += context.selected_rows(values, texts)
        stamp = context.stamp
        for text in texts:
            if (
                could_be_path(text)
                and (path := text if text[0] == "/" else working_directory() + text) not in self._logs
            ):
                for _, found in named_by(text, path, look):
                    parts.append(found.place)
                    stamp = xxh3_64_intdigest(b"%d" % found.stamp, stamp)
        return xxh3_128_digest(marshal.dumps(parts, _MARSHAL_VERSION)), stamp or 1

    def _prepare(self, context: Context, instance: object, args: Args, kwargs: Kwargs, asked: Files) -> _Miss:
        """Name a call by its files as they are now, since those are what it will read."""
        unshare_positions_in_worker()
        files: Files = {}

        def look(path: str) -> NamedFile:
            files[path] = asked.get(path) or self.stamps.ask(path, self.stamps.known(path))
            return files[path]

        if not context.has_run:
            self._read_logs()
            context.set_files(context.look_at_files(self.stamps.ask, self._logs))
        key, stamp = self._locate(context, instance, args, kwargs, look)
        written = None if context.has_run else bytes_moved().written
        return _Miss(context, instance, args, kwargs, files, key, stamp, written)

    def _finish(self, miss: _Miss, watched: Watched[object]) -> Any:
        result, images = watched.result, self.options.images
        may_be_stored = self._is_repeatable(miss, watched)
        if result is None or (images is None and not may_be_stored):
            return result
        prepared = result if images is None else images.prepare(result)
        try:
            parts = codec.encode(prepared)
            stored = codec.decode(codec.join(parts))
        except Exception as error:
            self._warn(
                f"its result cannot be pickled ({error}). Return arrays, tensors, images or plain values."
            )
            return result
        if may_be_stored:
            miss.is_stored = self.store.put(miss.key, parts, miss.stamp)
        return stored

    def _is_repeatable(self, miss: _Miss, watched: Watched[object]) -> bool:
        context = miss.context
        if miss.written_bytes is not None:
            self._find_logs(miss)
        changed = context.changed_by_call(miss.instance)
        if watched.drew:
            self._warn(
                f"it draws from {watched.drew}. Memoize only the part that reads, or pass allow_random=True "
                "to freeze one draw."
            )
        elif changed:
            self._warn(f"it changes {changed}, which it also reads. Pass that as an argument instead.")
        elif context.hidden is not None:
            self._warn(
                f"it reads {context.hidden.label}, which holds a {context.hidden.hidden}, and nothing tells "
                "one of those from another. Pass a path instead, and open it inside the function."
            )
        elif not watched.repeats:
            self.doubts += 1
        else:
            return self._are_links_unchanged(miss)
        return False

    def _are_links_unchanged(self, miss: _Miss) -> bool:
        for path, found in (miss.context.files | miss.files).items():
            if is_behind_link(path, found) and self.stamps.ask(path, found).place != found.place:
                self._forget(id(miss.instance))
                return False
        return True

    def _find_logs(self, miss: _Miss) -> None:
        """Take a file that this thread has made longer for a log, which has no bearing on results."""
        context = miss.context
        context.has_run = True
        if bytes_moved().written == miss.written_bytes:
            return
        named = context.files | miss.files
        grown = {path for path, before in named.items() if _size(path) > before.size}
        # A file that a call makes of its own argument, as by a download, is its data.
        if logs := {
            path for path in grown if path in context.files or miss.files[path].stamp or len(miss.files) > 1
        }:
            self._read_logs()
            self._logs |= logs
            data = marshal.dumps(sorted(self._logs), _MARSHAL_VERSION)
            self.store.put(_LOGS, [data], xxh3_64_intdigest(data) or 1)
            context.set_files(context.look_at_files(self.stamps.get, self._logs))
            miss.key, miss.stamp = self._locate(
                context, miss.instance, miss.args, miss.kwargs, self.stamps.get
            )

    def _read_logs(self) -> None:
        if (data := self.store.get(_LOGS)) is not None:
            self._logs = self._logs.union(marshal.loads(data.tobytes()))

    def _warn(self, reason: str) -> None:
        """Workers come anew in each epoch, so they warn only if nobody on the machine has."""
        has_warned = self._has_warned or (os.getpid() != self._owner and self.store.state[State.DREW])
        self._has_warned, self.store.state[State.DREW] = True, 1
        if not has_warned:
            warn(f"a call of {self.name} is not stored, and runs again each time: {reason}")


def _run_unwatched(function: Callable[..., object], /, *args: object, **kwargs: object) -> Watched[object]:
    return Watched(function(*args, **kwargs), repeats=True)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path) if os.path.isfile(path) else 0
    except OSError:
        return 0
