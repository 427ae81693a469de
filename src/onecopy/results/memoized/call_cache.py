"""The results of one function, by call.

1. A key is a digest of the call's context, its arguments and their code, the rows of tables that those
   select, and the real paths of the files that any of them name. The files' sizes and times are the entry's
   stamp, so a changed file replaces its entry.
2. A result is stored only if the guard has no objection, and all that the call reads can be told apart.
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
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.errors import warn
from onecopy.identity.arguments import Parameters, plain
from onecopy.identity.dependencies import UNBOUND, Dependencies
from onecopy.identity.draws.watching import Watched
from onecopy.identity.files import Look, NamedFile, could_be_path, links_among, named_by, working_directory
from onecopy.identity.guard import FirstWarning, moved_among
from onecopy.identity.hashing import UnstableValueError
from onecopy.memory import codec
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.results.memoized.context import Context
from onecopy.results.memoized.file_stamps import FileStamps
from onecopy.results.memoized.options import MemoizeOptions
from onecopy.system.io_counters import bytes_moved
from onecopy.system.open_files import unshare_positions_in_worker

_MOST_CONTEXTS, _MOST_ARGUMENT_CONTEXTS = 4096, 256
_LOGS = xxh3_128_digest(b"logs")  # the key of the list of files that the function itself appends to
_MARSHAL_VERSION = 2  # Later ones record which equal values are one object.

Args = tuple[object, ...]
Kwargs = dict[str, object]
Files = dict[str, NamedFile]  # by absolute path
Address = tuple[bytes, int, dict[object, Context]]  # a call's key and stamp, and the code in its arguments


@dataclass
class _Miss:
    context: Context
    instance: object
    args: Args
    kwargs: Kwargs
    files: Files  # that the arguments name, as they were just before the call
    address: Address
    written_bytes: int | None  # by this thread so far; None unless this call is to show the function's logs
    is_stored: bool = False

    @property
    def arguments(self) -> Args:
        return self.args if self.instance is UNBOUND else (self.instance, *self.args)


class CallCache:
    def __init__(
        self, function: Callable[..., object], options: MemoizeOptions, store: KeyedStore, stamps: FileStamps
    ) -> None:
        self.function = function
        self.options = options
        self.store = store
        self.stamps = stamps
        self.name = store.segment.identity.name
        self.doubts = 0  # results that were not stored because another thread may have drawn meanwhile
        self._parameters = [Parameters(function, is_bound=False), Parameters(function, is_bound=True)]
        self._contexts: dict[int, Context] = {}  # by the id of the instance
        self._argument_contexts: dict[object, Context] = {}  # by the class or function
        self._watchers: dict[int, object] = {}
        self._logs: set[str] = set()
        self._warning = FirstWarning()

    def call(self, instance: object, args: Args, kwargs: Kwargs) -> Any:
        context = self._contexts.get(id(instance))
        if context is None or not context.is_current(instance):
            context = self.context(instance)
        asked: Files = {}
        key, stamp, _ = self._find(context, instance, args, kwargs, partial(self._look, asked))
        if (payload := self.store.get(key, stamp)) is not None:
            try:
                return codec.decode(payload)
            except (AttributeError, ImportError):  # It is of a class that has since been moved.
                self.store.remove(key)
        # The function is called from here, so that a recursive one takes few frames at each level.
        miss = self._prepare(context, instance, args, kwargs, asked)
        return self._finish(miss, context.guard.run(self.function, *miss.arguments, **kwargs))

    def fill(self, instance: object, item: object) -> tuple[bool, Any]:
        """Make the call with one argument unless it is cached. Returns whether it is now, and any result."""
        context, asked = self.context(instance), Files()
        key, stamp, _ = self._find(context, instance, (item,), {}, partial(self._look, asked))
        if self.store.has(key, stamp):
            return True, ...
        miss = self._prepare(context, instance, (item,), {}, asked)
        result = self._finish(miss, context.guard.run(self.function, *miss.arguments))
        return miss.is_stored, result

    def count(self) -> int:
        return self.store.count() - self.store.has(_LOGS)

    def context(self, instance: object) -> Context:
        earlier = self._contexts.get(id(instance))
        context = self._current(self.function, instance, earlier)
        if context is not earlier:
            self._remember(instance, context)
        return context

    def _contexts_of_arguments(self, code: list[object]) -> dict[object, Context]:
        known = self._argument_contexts if len(self._argument_contexts) < _MOST_ARGUMENT_CONTEXTS else {}
        found = {each: self._current(each, UNBOUND, known.get(each)) for each in code}
        known.update(found)
        self._argument_contexts = known
        return found

    def _current(self, code: object, instance: object, earlier: Context | None) -> Context:
        if earlier is not None and earlier.is_current(instance):
            return earlier
        found = self._analyse(code, instance, earlier=earlier.still_valid(instance) if earlier else [])
        context = Context(found, instance, allow_random=self.options.allow_random)
        self._read_logs()
        context.set_files(context.look_at_files(self.stamps.get, self._logs))
        if earlier is not None and (earlier.key, earlier.stamp) == (context.key, context.stamp):
            context.has_run = earlier.has_run
        return context

    _analyse: Callable[..., Any] = Dependencies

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

    def _locate(self, context: Context, instance: object, args: Args, kwargs: Kwargs, look: Look) -> Address:
        parameters = self._parameters[instance is not UNBOUND]
        values, names = parameters.values(args, kwargs)
        texts: list[str] = []
        code: list[object] = []
        try:
            parts = [context.key, names, *[plain(value, texts, code) for value in values]]
        except UnstableValueError as error:
            raise UnstableValueError(
                f"memoize cannot tell calls of {self.name} apart by its argument "
                f"{parameters.name_unstable(values, names)}: {error}.",
                remedy="Pass plain values, such as a path or seed, and make the object inside the function.",
            ) from error
        if context.rows:
            parts += context.selected_rows(values, texts)
        stamp, contexts = context.stamp, self._contexts_of_arguments(code) if code else {}
        for other in contexts.values():
            parts.append(other.key)
            stamp = xxh3_64_intdigest(b"%d" % other.stamp, stamp)
        for text in texts:
            if (
                could_be_path(text)
                and (path := text if text[0] == "/" else working_directory() + text) not in self._logs
            ):
                for _, found in named_by(text, path, look):
                    parts.append(found.place)
                    stamp = xxh3_64_intdigest(b"%d" % found.stamp, stamp)
        return xxh3_128_digest(marshal.dumps(parts, _MARSHAL_VERSION)), stamp or 1, contexts

    def _find(self, context: Context, instance: object, args: Args, kwargs: Kwargs, look: Look) -> Address:
        """Return where to look for a result, which need not be where a new one is stored."""
        return self._locate(context, instance, args, kwargs, look)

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
        address = self._locate(context, instance, args, kwargs, look)
        written = None if context.has_run else bytes_moved().written
        return _Miss(context, instance, args, kwargs, files, address, written)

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
            key, stamp, _ = miss.address
            miss.is_stored = self.store.put(key, parts, stamp)
        return stored

    def _is_repeatable(self, miss: _Miss, watched: Watched[object]) -> bool:
        context = miss.context
        if miss.written_bytes is not None:
            self._find_logs(miss)
        changed = context.changed_by_call(miss.instance)
        context.gather()
        opaque = next((each.opaque for each in (context, *miss.address[2].values()) if each.opaque), None)
        if watched.drew:
            self._warn(
                f"it draws from {watched.drew}. Memoize only the part that reads, or pass allow_random=True to "
                "freeze one draw."
            )
        elif opaque:
            self._warn(
                f"it reads {opaque}, and nothing tells one of those from another. Pass a path instead, and "
                "open it inside the function."
            )
        elif changed:
            self._warn(f"it changes {changed}, which it also reads. Pass that as an argument instead.")
        elif not watched.repeats:
            self.doubts += not watched.failure
        elif moved := moved_among(links_among(context.files | miss.files)):
            self.stamps.ask(moved)
            self._forget(id(miss.instance))
        else:
            return True
        return False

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
            miss.address = self._locate(context, miss.instance, miss.args, miss.kwargs, self.stamps.get)

    def _read_logs(self) -> None:
        if (data := self.store.get(_LOGS)) is not None:
            self._logs = self._logs.union(marshal.loads(data.tobytes()))

    def _warn(self, reason: str) -> None:
        if self._warning.is_due(self.store.state):
            warn(f"a call of {self.name} is not stored, and runs again each time: {reason}")


def _size(path: str) -> int:
    try:
        return os.path.getsize(path) if os.path.isfile(path) else 0
    except OSError:
        return 0
