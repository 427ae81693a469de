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
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.errors import warn
from onecopy.identity.arguments import Parameters, plain, state_of
from onecopy.identity.checks import Checks
from onecopy.identity.dependencies import UNBOUND
from onecopy.identity.draws.watching import Watched
from onecopy.identity.file_stamps import FileStamps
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
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.results.memoized.context import Context
from onecopy.results.memoized.contexts import Contexts
from onecopy.results.memoized.logs import LOGS_KEY
from onecopy.results.memoized.options import MemoizeOptions
from onecopy.system.io_counters import bytes_moved
from onecopy.system.open_files import unshare_positions_in_worker
from onecopy.transforms.everywhere import not_fusing

_MARSHAL_VERSION = 2  # Later ones record which equal values are one object.

Args = tuple[object, ...]
Kwargs = dict[str, object]
Files = dict[str, NamedFile]  # by absolute path
# A call's key and stamp, the stamp that earlier releases gave it, and the code in its arguments.
Address = tuple[bytes, int, int, dict[object, Context]]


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
        self.contexts = Contexts(function, store, stamps, options.allow_random)
        self.doubts = 0  # results that were not stored because another thread may have drawn meanwhile
        self._checks, self._editions = checks, self.contexts.editions
        self._parameters = [Parameters(function, is_bound=False), Parameters(function, is_bound=True)]
        self._warning = FirstWarning()

    def call(self, instance: object, args: Args, kwargs: Kwargs) -> Any:
        context = self.contexts.latest.get(id(instance))
        if self._editions.has_given_up(context.history if context else None):
            return self._unstored(self.function(*_with(instance, args), **kwargs))
        started_ns = time.monotonic_ns()
        if (
            context is None
            or not context.is_current(instance)
            or (context.files and context.polled != self.stamps.poll())
        ):
            context = self.contexts.current(instance)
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
        if self._editions.has_given_up(None) or self.store.full or not context.guard.is_worth_watching():
            with not_fusing():
                return self._unstored(self.function(*_with(instance, args), **kwargs))
        return self._run(self._prepare(context, instance, args, kwargs, started_ns))

    def fill(self, instance: object, item: object) -> tuple[bool, Any]:
        """Make the call with one argument unless it is cached. Returns whether it is now, and any result."""
        started_ns, context = time.monotonic_ns(), self.contexts.current(instance)
        if self._editions.has_given_up(context.history):
            return False, ...
        key, stamp, old_stamp, _ = self._find(context, instance, (item,), {}, self.stamps.get)
        if self.store.has(key, stamp) or self._restamp(key, stamp, old_stamp):
            return True, ...
        miss = self._prepare(context, instance, (item,), {}, started_ns)
        result = self._run(miss)
        return miss.is_stored, result

    def count(self) -> int:
        return self.store.count() - self.store.has(LOGS_KEY)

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

        what, store = f"a result of {self.name}", self.store
        return self._checks.confirm(what, read, load, store.state, store.drop, store.segment.identity)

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
        if names[1:] and parameters.sees_order and self.store.segment.identity.call:  # Kept keys lack it.
            parts.append(list(kwargs))
        if context.rows:
            parts += context.selected_rows(values, texts)
        stamp, changed = context.stamp, context.changed
        contexts = self.contexts.of_arguments(code) if code else {}
        for other in contexts.values():
            parts.append(other.key)
            stamp, changed = xxh3_64_intdigest(b"%d" % other.stamp, stamp), changed + other.changed
        if texts and not context.files:  # Otherwise the call has begun with it.
            self.stamps.poll()
        logs = self.contexts.logs.paths
        for text in texts:
            if (
                could_be_path(text)
                and (path := text if text[0] == "/" else working_directory() + text) not in logs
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
            self.contexts.look_again(instance, context, self.stamps.ask)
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
            remedy = "Return arrays, tensors, images or plain values."
            self._refuse(context, f"its result cannot be pickled ({error}). {remedy}")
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
        """Take a file that this thread has made longer for a log, and name the call without it."""
        context, has_written = miss.context, bytes_moved().written != miss.written_bytes
        of_arguments, context.has_run = {} if context.has_run else miss.files, True
        if has_written and self.contexts.logs.find(context.files, of_arguments):
            before = context.files | miss.files  # Any other file counts as it was when the call began.

            def look(path: str) -> NamedFile:
                return before.get(path) or self.stamps.get(path)

            self.contexts.look_again(miss.instance, context, look)
            miss.address = self._locate(context, miss.instance, miss.args, miss.kwargs, look)
            miss.edition, context.polled = context.edition, -1

    def _refuse(self, context: Context, reason: str) -> None:
        context.history.refusals += 1
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if self._warning.is_due(self.store.state):
            warn(f"a call of {self.name} is not stored, and runs again each time: {reason}")


def _with(instance: object, args: Args) -> Args:
    return args if instance is UNBOUND else (instance, *args)
