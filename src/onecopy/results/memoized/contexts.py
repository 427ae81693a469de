"""One function's context for each instance, renewed at a call and when a pass begins."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onecopy.attributes import is_a
from onecopy.identity import passes
from onecopy.identity.dependencies import UNBOUND, Dependencies
from onecopy.identity.file_stamps import FileStamps
from onecopy.identity.files import Look
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.results.memoized.context import Context
from onecopy.results.memoized.editions import Editions, History
from onecopy.results.memoized.logs import Logs
from onecopy.system.processes import is_worker

_MOST_CONTEXTS, _MOST_ARGUMENT_CONTEXTS = 4096, 256

_of_job: weakref.WeakSet[Contexts] = weakref.WeakSet()


class Contexts:
    _analyse: Callable[..., Any] = Dependencies

    def __init__(self, function: object, store: KeyedStore, stamps: FileStamps, allow_random: bool) -> None:
        self._function, self._stamps, self._allow_random = function, stamps, allow_random
        self.editions, self.logs = Editions(store, stamps.table), Logs(store)
        self.instance: object = UNBOUND  # that the function came bound to
        self.owner: type | None = None  # the class in which it is a method
        self.latest: dict[int, Context] = {}  # by the id of the instance
        self._watchers: dict[int, weakref.ref[object]] = {}
        self._of_arguments: dict[object, Context] = {}  # by the class or function
        if self.editions.are_followed:
            _of_job.add(self)

    def current(self, instance: object) -> Context:
        earlier = self.latest.get(id(instance))
        edition = earlier.edition if earlier else b""
        context = self._renewed(self._function, instance, earlier)
        if context is not earlier:
            self._remember(instance, context)
        self._follow(instance, context, edition)
        return context

    def of_arguments(self, code: list[object]) -> dict[object, Context]:
        known = self._of_arguments if len(self._of_arguments) < _MOST_ARGUMENT_CONTEXTS else {}
        found = {each: self._renewed(each, UNBOUND, known.get(each)) for each in code}
        known.update(found)
        self._of_arguments = known
        return found

    def look_again(self, instance: object, context: Context, look: Look) -> None:
        edition = context.edition
        context.look_at_files(look, self.logs.read())
        self._follow(instance, context, edition)

    def refresh(self, datasets: list[object]) -> None:
        """Notice changes as a pass begins, since this process may make no call itself."""
        instances = [watcher() for watcher in self._watchers.copy().values()]
        instances += [each for each in datasets if is_a(each, self.owner)] if self.owner else [self.instance]
        for instance in instances:
            earlier = self.latest.get(id(instance))
            if instance is not None and not self.editions.has_given_up(earlier.history if earlier else None):
                with suppress(Exception):  # A call will meet the error itself.
                    self.current(instance)

    def _renewed(self, code: object, instance: object, earlier: Context | None) -> Context:
        polled, context = self._stamps.poll(), earlier
        if context is None or not context.is_current(instance):
            found = self._analyse(code, instance, earlier=earlier.still_valid(instance) if earlier else [])
            history = earlier.history if earlier else History()
            context = Context(found, instance, history, allow_random=self._allow_random)
        if context.polled != polled:
            context.look_at_files(self._stamps.get, self.logs.read())
            context.polled = polled
        if earlier is not None and earlier.edition == context.edition:
            context.has_run = earlier.has_run
        return context

    def _follow(self, instance: object, context: Context, earlier: bytes) -> None:
        # An instance that cannot be watched may be a new one, with the id of another.
        is_same = instance is self.instance or id(instance) in self._watchers
        if earlier and earlier != context.edition and is_same and self.editions.are_followed:
            is_used = any(other.edition == earlier for other in self.latest.copy().values())
            self.editions.move(context.history, None if is_used else earlier, context.edition)

    def _remember(self, instance: object, context: Context) -> None:
        number, contexts = id(instance), weakref.ref(self)

        def forget(_: object = None) -> None:
            if (alive := contexts()) is not None:
                alive._forget(number)

        self.latest[number] = context
        with suppress(TypeError):  # Then another instance may get its id, and will find it outdated.
            self._watchers[number] = weakref.ref(instance, forget)
        if len(self.latest) > _MOST_CONTEXTS:
            self._forget(next(iter(self.latest.copy())))

    def _forget(self, number: int) -> None:
        self.latest.pop(number, None)
        self._watchers.pop(number, None)


def _begin_pass(datasets: list[object]) -> None:
    for contexts in () if is_worker() else list(_of_job):
        contexts.refresh(datasets)


passes.listeners.append(_begin_pass)
