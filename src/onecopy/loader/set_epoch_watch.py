"""Noticing that someone has called a sampler's `set_epoch`.

A `Loader` counts epochs by itself, unless the training loop names one. The loop may name the epoch that the
sampler already has, and samplers keep theirs under any name or not at all, so nothing on the sampler shows
the call. The method of the sampler's class is therefore wrapped, once, in one that also reports it. The
sampler itself stays as it is, in its attributes, copies and pickles.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

_watches: set[weakref.ref[SetEpochWatch]] = set()


class SetEpochWatch:
    """Notes the calls of `set_epoch` on some samplers."""

    def __init__(self) -> None:
        # By the sampler's id, with the latest call last. None stands for an epoch that is no number.
        self.calls: dict[int, int | None] = {}
        self._owners: list[tuple[object, int]] = []
        _watches.add(weakref.ref(self, _watches.discard))  # A WeakSet's callback could swallow a Ctrl-C.

    def follow(self, samplers: Iterable[Any]) -> None:
        """Watch these samplers from now on. One that forwards its attributes is watched where they lie."""
        self._owners = [(getattr(each.set_epoch, "__self__", None), id(each)) for each in samplers]
        for owner, _ in self._owners:
            for kind in type(owner).__mro__:
                method = vars(kind).get("set_epoch")
                if isinstance(method, FunctionType) and not hasattr(method, "_reports_to_onecopy"):
                    kind.set_epoch = _reporting(method)  # type: ignore[attr-defined]
                if method is not None:
                    break

    def note(self, sampler_id: int, epoch: int | None) -> None:
        self.calls.pop(sampler_id, None)
        self.calls[sampler_id] = epoch


def as_epoch(value: Any) -> int | None:
    """Return a value as an epoch, if it is a whole number."""
    with suppress(TypeError):
        return int(operator.index(value))
    return None


def _reporting(set_epoch: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(set_epoch)
    def reporting(self: object, /, *arguments: object, **options: object) -> object:
        result = set_epoch(self, *arguments, **options)
        _report(self, as_epoch([*arguments, options.get("epoch", next(iter(options.values()), None))][0]))
        return result

    reporting._reports_to_onecopy = True  # type: ignore[attr-defined]
    return reporting


def _report(called: object, epoch: int | None) -> None:
    for watch in filter(None, [reference() for reference in list(_watches)]):
        for owner, sampler_id in watch._owners:
            if owner is called:
                watch.note(sampler_id, epoch)
