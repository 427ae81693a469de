"""Holding a cache for as long as the job runs, though only a loader's workers use it.

A cache lasts while some process has it open, and workers end after each pass. So what a worker holds, its
parent must hold too, even a parent that has never imported onecopy. The request rides on the worker's next
message, such as a batch: unpickling that makes the parent open the same cache, while the worker still has it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from onecopy.identity.job import serves_parent
from onecopy.system.patches import Function, Patches
from onecopy.system.processes import is_worker

T = TypeVar("T")

_PATCHES = Patches()


class _Request(NamedTuple):
    place: Hashable
    opener: Callable[..., object]
    arguments: tuple[object, ...]


_held: dict[Hashable, tuple[_Request, Any]] = {}  # by place
_for_parent: list[_Request] = []
_sent: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # how many of those each queue has carried


def hold(place: Hashable, opener: Callable[..., T], *arguments: object) -> T:
    """Return `opener(*arguments)`, and keep it until another call takes its place. All must pickle."""
    request = _Request(place, opener, arguments)
    earlier, value = _held.get(place, (None, None))
    if request != earlier or value is None:
        _held[place] = request, (value := opener(*arguments))
        if serves_parent():
            _for_parent.append(request)
            _hook_queues()
    return value


class _WithRequests:
    """Arrives as the message alone."""

    def __init__(self, message: object, requests: list[_Request]) -> None:
        self._arguments = message, requests

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, self._arguments


def _arrive(message: object, requests: list[_Request]) -> object:
    for place, opener, arguments in requests:
        with suppress(Exception):  # The batch matters more. The next workers will fill the cache again.
            hold(place, opener, *arguments)
    return message


def _carrying(original: Function) -> Function:
    def send(queue: object, *args: object, **kwargs: object) -> Any:
        # A message with more to it, such as a descriptor, may have to be short.
        if len(args) == 1 and not kwargs and is_worker():
            sent = _sent.get(queue, 0)
            if requests := _for_parent[sent:]:
                _sent[queue], args = sent + len(requests), (_WithRequests(args[0], requests),)
        return original(queue, *args, **kwargs)

    return send


def _hook(kind: str, method: str, module: object) -> None:
    _PATCHES.hook(getattr(module, kind), method, _carrying)


@cache
def _hook_queues() -> None:
    _PATCHES.hold()


def _after_fork() -> None:
    _for_parent.clear()
    _sent.clear()


# How the workers of `DataLoader`, and those of `Loader`, answer.
_PATCHES.on_import("multiprocessing.queues")(partial(_hook, "Queue", "put"))
_PATCHES.on_import("onecopy.workers.channel")(partial(_hook, "Channel", "send"))
os.register_at_fork(after_in_child=_after_fork)
