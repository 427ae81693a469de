"""The results of one function, by call.

1. A key is a digest of the call's context, its arguments and their code, the rows of tables that those
   select, and the real paths of the files that any of them name. The files' sizes and times are the entry's
   stamp, so a changed file replaces its entry.
2. A result is stored only if the guard has no objection, the call has left nothing behind that matters, and
   all that it reads can be told apart. After a few that were not, an instance's calls are no longer watched.
3. A miss returns what a hit will: the result, rebuilt from its stored bytes.
"""

from __future__ import annotations

import marshal
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.attributes import is_a
from onecopy.errors import warn
from onecopy.identity import passes
from onecopy.identity.arguments import Parameters, plain, state_of
from onecopy.identity.checks import Checks
from onecopy.identity.dependencies import UNBOUND, Dependencies
from onecopy.identity.draws.watching import Watched
from onecopy.identity.files import (
    Look,
    NamedFile,
    could_be_path,
    exact_stamp,
    links_among,
    named_by,
    working_directory,
)
from onecopy.identity.guard import FirstWarning, moved_among
from onecopy.identity.hashing import UnstableValueError
from onecopy.memory import codec
from onecopy.memory.segments.header import MOST_DROPS, State
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.results.memoized.context import Context
from onecopy.results.memoized.editions import Editions, History
from onecopy.results.memoized.file_stamps import FileStamps
from onecopy.results.memoized.options import MemoizeOptions
from onecopy.system.io_counters import bytes_moved
from onecopy.system.open_files import unshare_positions_in_worker

_MOST_CONTEXTS, _MOST_ARGUMENT_CONTEXTS = 4096, 256
_MOST_REFUSALS = 3
_LOGS = xxh3_128_digest(b"logs")  # the key of the list of files that the function itself appends to
_MARSHAL_VERSION = 2  # Later ones record which equal values are one object.
_DROPS = int(State.DROPS)

Args = tuple[object, ...]
Kwargs = dict[str, object]
Files = dict[str, NamedFile]  # by absolute path
# A call's key and stamp, the stamp that earlier releases gave it, and the code in its arguments.
Address = tuple[bytes, int, int, dict[object, Context]]

_caches_of_job: weakref.WeakSet[CallCache] = weakref.WeakSet()


@dataclass
class _Miss:
    """A call, and what it could change as that was just before."""

    context: Context
    instance: object
    args: Args
    kwargs: Kwargs
    files: Files  # that the arguments name
    address: Address
    edition: bytes
    written_bytes: int | None  # by this thread so far; None if the call has no file that could be a log
    arguments_state: list[bytes]
    sizes: list[object]
    is_stored: bool = False


class CallCache:
    def __init__(
        self,
        function: Callable[..., object],
        options: MemoizeOptions,
        store: KeyedStore,
        stamps: FileStamps,
        checks: Checks,
    ) -> None:
        self.function = function
        self.options = options
        self.store = store
        self.stamps = stamps
        self.name = store.segment.identity.name
        self.instance: object = UNBOUND  # that the function came bound to
        self.owner: type | None = None  # the class in which it is a method
        self.doubts = 0  # results that were not stored because another thread may have drawn meanwhile
        self._checks, self._editions = checks, Editions(store, stamps.table)
        self._parameters = [Parameters(function, is_bound=False), Parameters(function, is_bound=True)]
        self._contexts: dict[int, Context] = {}  # by the id of the instance
        self._argument_contexts: dict[object, Context] = {}  # by the class or function
        self._watchers: dict[int, weakref.ref[object]] = {}
        self._logs: set[str] = set()
        self._warning = FirstWarning()
        if self._editions.are_followed:
            _caches_of_job.add(self)

    def call(self, instance: object, args: Args, kwargs: Kwargs) -> Any:
        context = self._contexts.get(id(instance))
        if self._has_given_up(context):
            return self._unstored(self.function(*_with(instance, args), **kwargs))
        started_ns = time.monotonic_ns()
        if (
            context is None
            or not context.is_current(instance)
            or (context.files and context.polled != self.stamps.poll())
        ):
            context = self.context(instance)
        key, stamp, old_stamp, _ = self._find(context, instance, args, kwargs, self.stamps.get)
        payload = self.store.get(key, stamp)
        if payload is None and self._restamp(key, stamp, old_stamp):
            payload = self.store.get(key, stamp)
        if payload is not None:
            try:
                result = codec.decode(payload)
            except (AttributeError, ImportError):  # It is of a class that has since been moved.
                self.store.remove(key)
            else:
                if context.hit_edition != context.edition:
                    context.hit_edition = context.edition
                    self._editions.mark(context.edition, b"hit")
                if not self._checks.is_due(None) or self._confirm(context, instance, args, kwargs, key):
                    return result
        if self._has_given_up(context) or not context.guard.is_worth_watching():
            return self._unstored(self.function(*_with(instance, args), **kwargs))
        return self._run(self._prepare(context, instance, args, kwargs, started_ns))

    def fill(self, instance: object, item: object) -> tuple[bool, Any]:
        """Make the call with one argument unless it is cached. Returns whether it is now, and any result."""
        if self._has_given_up(self._contexts.get(id(instance))):
            return False, ...
        started_ns, context = time.monotonic_ns(), self.context(instance)
        key, stamp, old_stamp, _ = self._find(context, instance, (item,), {}, self.stamps.get)
        if self.store.has(key, stamp) or self._restamp(key, stamp, old_stamp):
            return True, ...
        miss = self._prepare(context, instance, (item,), {}, started_ns)
        result = self._run(miss)
        return miss.is_stored, result

    def count(self) -> int:
        return self.store.count() - self.store.has(_LOGS)

    def context(self, instance: object) -> Context:
        earlier = self._contexts.get(id(instance))
        edition = earlier.edition if earlier else None
        context = self._current(self.function, instance, earlier)
        if context is not earlier:
            self._remember(instance, context)
        self._follow(instance, context, edition)
        return context

    def refresh(self, datasets: list[object]) -> None:
        """Notice changes as a pass begins, since this process may make no call itself."""
        instances = {number: watcher() for number, watcher in self._watchers.copy().items()}
        if self.owner is None:
            instances[id(self.instance)] = self.instance
        else:
            instances |= {id(each): each for each in datasets if is_a(each, self.owner)}
        for number, instance in instances.items():
            if instance is not None and not self._has_given_up(self._contexts.get(number)):
                with suppress(Exception):  # A call will meet the error itself.
                    self.context(instance)

    def _has_given_up(self, context: Context | None) -> bool:
        return self.store.state[_DROPS] >= MOST_DROPS or (
            context is not None and context.history.refusals >= _MOST_REFUSALS
        )

    def _restamp(self, key: bytes, stamp: int, old_stamp: int) -> bool:
        return self.store.segment.is_file and self.store.restamp(key, old_stamp, stamp)

    def _confirm(self, context: Context, instance: object, args: Args, kwargs: Kwargs, key: bytes) -> bool:
        def read() -> object:
            if (payload := self.store.get(key)) is None:
                raise LookupError
            return codec.decode(payload)

        def load() -> object:
            unshare_positions_in_worker()
            result = context.guard.check(self.function, *_with(instance, args), **kwargs)
            context.changed_by_call(instance)  # A handle that it has opened is no new setting.
            context.gather()
            return codec.as_stored(self._resized(result))

        return self._checks.confirm(f"a result of {self.name}", read, load, self.store.state, self.store.drop)

    def _follow(self, instance: object, context: Context, earlier: bytes | None) -> None:
        # An instance that cannot be watched may be a new one, with the id of another.
        is_same = instance is self.instance or id(instance) in self._watchers
        if earlier and earlier != context.edition and is_same and self._editions.are_followed:
            is_used = any(other.edition == earlier for other in self._contexts.copy().values())
            self._editions.move(context.history, None if is_used else earlier, context.edition)

    def _contexts_of_arguments(self, code: list[object]) -> dict[object, Context]:
        known = self._argument_contexts if len(self._argument_contexts) < _MOST_ARGUMENT_CONTEXTS else {}
        found = {each: self._current(each, UNBOUND, known.get(each)) for each in code}
        known.update(found)
        self._argument_contexts = known
        return found

    def _current(self, code: object, instance: object, earlier: Context | None) -> Context:
        polled, context = self.stamps.poll(), earlier
        if context is None or not context.is_current(instance):
            found = self._analyse(code, instance, earlier=earlier.still_valid(instance) if earlier else [])
            history = earlier.history if earlier else History()
            context = Context(found, instance, history, allow_random=self.options.allow_random)
        if context.polled != polled:
            self._look_at_files(context, self.stamps.get)
            context.polled = polled
        if earlier is not None and earlier.edition == context.edition:
            context.has_run = earlier.has_run
        return context

    def _look_at_files(self, context: Context, look: Look) -> None:
        self._read_logs()
        context.set_files(context.look_at_files(look, self._logs))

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

    def _locate(self, context: Context, instance: object, args: Args, kwargs: Kwargs, look: Look) -> Address:
        parameters = self._parameters[instance is not UNBOUND]
        values, names = parameters.values(args, kwargs)
        texts: list[str] = []
        code: list[object] = []
        try:
            parts: list[object] = [context.key, names]
            for value in values:
                parts.append(plain(value, texts, code))
        except UnstableValueError as error:
            raise UnstableValueError(
                f"memoize cannot tell calls of {self.name} apart by its argument "
                f"{parameters.name_unstable(values, names)}: {error}.",
                remedy="Pass plain values, such as a path or seed, and make the object inside the function.",
            ) from error
        if context.rows:
            parts += context.selected_rows(values, texts)
        stamp, changed = context.stamp, context.changed
        contexts = self._contexts_of_arguments(code) if code else {}
        for other in contexts.values():
            parts.append(other.key)
            stamp, changed = xxh3_64_intdigest(b"%d" % other.stamp, stamp), changed + other.changed
        if texts and not context.files:  # Otherwise the call has begun with it.
            self.stamps.poll()
        for text in texts:
            if (
                could_be_path(text)
                and (path := text if text[0] == "/" else working_directory() + text) not in self._logs
            ):
                for _, found in named_by(text, path, look):
                    parts.append(found.place)
                    stamp, changed = xxh3_64_intdigest(b"%d" % found.stamp, stamp), changed + found.changed
        key, stamp = xxh3_128_digest(marshal.dumps(parts, _MARSHAL_VERSION)), stamp or 1
        return key, exact_stamp(stamp, changed), stamp, contexts

    _find = _locate  # where to look for a result, which need not be where a new one is stored

    def _prepare(
        self, context: Context, instance: object, args: Args, kwargs: Kwargs, started_ns: int
    ) -> _Miss:
        """Name a call by its files as they are now, since those are what it will read."""
        unshare_positions_in_worker()
        files: Files = {}

        def look(path: str) -> NamedFile:
            files[path] = self.stamps.fresh(path, started_ns)
            return files[path]

        if not context.has_run:
            edition = context.edition
            self._look_at_files(context, self.stamps.ask)
            self._follow(instance, context, edition)
        address = self._locate(context, instance, args, kwargs, look)
        written = bytes_moved().written if context.changed or not context.has_run else None
        before = written, state_of((*args, *kwargs.values())), context.effects.sizes(instance)
        return _Miss(context, instance, args, kwargs, files, address, context.edition, *before)

    def _run(self, miss: _Miss) -> Any:
        context = miss.context
        with self._checks.loading(self.store.state):
            watched = context.guard.run(self.function, *_with(miss.instance, miss.args), **miss.kwargs)
        result = watched.result
        if not self._is_repeatable(miss, watched) or result is None:
            return self._unstored(result)
        resized = self._resized(result)
        try:
            parts = codec.encode(resized)
            stored = codec.decode(codec.join(parts))
        except Exception as error:
            reason = (
                f"its result cannot be pickled ({error}). Return arrays, tensors, images or plain values."
            )
            self._refuse(context, reason)
            return result
        if context.stored_edition != miss.edition:
            context.stored_edition = miss.edition
            self._editions.mark(miss.edition, b"stored")
        key, stamp, _, _ = miss.address
        miss.is_stored = self.store.put(key, parts, stamp, miss.edition)
        return stored

    def _resized(self, result: object) -> object:
        return (
            result if self.options.images is None or result is None else self.options.images.prepare(result)
        )

    def _unstored(self, result: object) -> Any:
        return result if self.options.images is None else codec.as_stored(self._resized(result))

    def _is_repeatable(self, miss: _Miss, watched: Watched[object]) -> bool:
        context = miss.context
        if miss.written_bytes is not None and (not context.has_run or self.stamps.poll() != context.polled):
            self._find_logs(miss)
        changed = context.changed_by_call(miss.instance) or context.effects.after_call(
            miss.instance, miss.sizes
        )
        context.gather()
        opaque = next((each.opaque for each in (context, *miss.address[3].values()) if each.opaque), None)
        if watched.drew:
            self._warn(
                f"it draws from {watched.drew}. Memoize only the part that reads, or pass allow_random=True "
                "to freeze one draw."
            )
        if opaque:
            self._refuse(
                context,
                f"it reads {opaque}, and nothing tells one of those from another. Pass a path instead, and "
                "open it inside the function.",
            )
        elif changed or miss.arguments_state != state_of((*miss.args, *miss.kwargs.values())):
            self._refuse(
                context,
                f"it changes {changed or 'its arguments'}, which a hit would not do. Memoize only the part "
                "that reads.",
            )
        elif watched.failure:
            self._warn(f"it went on after a read had failed ({watched.failure}).")
        elif not watched.repeats:
            self.doubts += not watched.drew
        elif moved := moved_among(links_among(context.files | miss.files)):
            self.stamps.ask(moved)
            context.polled = -1
        else:
            return True
        return False

    def _find_logs(self, miss: _Miss) -> None:
        """Take a file that this thread has made longer for a log, which has no bearing on results."""
        context = miss.context
        named = context.files if context.has_run else context.files | miss.files
        context.has_run = True
        if bytes_moved().written == miss.written_bytes:
            return
        grown = {path for path, before in named.items() if _size(path) > before.size}
        # A file that a call makes of its own argument, as by a download, is its data.
        if logs := {
            path for path in grown if path in context.files or miss.files[path].stamp or len(miss.files) > 1
        }:
            self._read_logs()
            self._logs |= logs
            data = marshal.dumps(sorted(self._logs), _MARSHAL_VERSION)
            self.store.put(_LOGS, [data], xxh3_64_intdigest(data) or 1)
            context.set_files({path: file for path, file in context.files.items() if path not in logs})
            miss.address = self._locate(context, miss.instance, miss.args, miss.kwargs, self.stamps.get)
            self._follow(miss.instance, context, miss.edition)
            miss.edition = context.edition

    def _read_logs(self) -> None:
        if (data := self.store.get(_LOGS)) is not None:
            self._logs = self._logs.union(marshal.loads(data.tobytes()))

    def _refuse(self, context: Context, reason: str) -> None:
        context.history.refusals += 1
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if self._warning.is_due(self.store.state):
            warn(f"a call of {self.name} is not stored, and runs again each time: {reason}")


def _with(instance: object, args: Args) -> Args:
    return args if instance is UNBOUND else (instance, *args)


def _begin_pass(datasets: list[object]) -> None:
    for cache in () if passes.is_worker() else list(_caches_of_job):
        cache.refresh(datasets)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path) if os.path.isfile(path) else 0
    except OSError:
        return 0


passes.listeners.append(_begin_pass)
