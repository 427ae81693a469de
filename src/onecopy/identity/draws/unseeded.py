"""Noticing a generator that the user's code makes without a seed, as `numpy.random.default_rng()`.

It lives for one call, so it shows only as it takes the system's entropy. That is watched in the child process
that probes a source, where nothing has to be put back.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from onecopy.identity.definitions import is_users_module
from onecopy.identity.draws.watching import DrawWatch, Watched
from onecopy.system import forking

T = TypeVar("T")


class ProbeDrawWatch(DrawWatch):
    def call(self, function: Callable[..., T], /, *arguments: object, **named: object) -> Watched[T]:
        made = _unseeded_generators() if forking.is_child else []
        count = len(made)
        watched = super().call(function, *arguments, **named)
        if len(made) > count and not watched.drew:
            return Watched(watched.result, repeats=False, drew="a generator that it makes without a seed")
        return watched


@cache
def _unseeded_generators() -> list[None]:
    """Return a list that grows by each one."""
    made: list[None] = []

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object, **named: object) -> Any:
            if _is_users_call_without_arguments(sys._getframe(1)):
                made.append(None)
            return function(*arguments, **named)

        return call

    for holder, name in (random.Random, "__init__"), (np.random.bit_generator, "randbits"):
        if hasattr(holder, name):
            setattr(holder, name, noting(getattr(holder, name)))
    return made


def _is_users_call_without_arguments(frame: FrameType) -> bool:
    """`RandomState(seed)` takes the system's entropy too, and then overwrites it."""
    return is_users_module(frame.f_globals.get("__name__")) and not frame.f_code.co_code[frame.f_lasti + 1]
