"""Noticing a generator that the user's code makes without a seed: by itself, as `numpy.random.default_rng()`,
or inside a step that it builds for one call, as `albumentations.HorizontalFlip()(image=image)`.

It lives for that call, so only a profiler sees it take the system's entropy, or move.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from onecopy.identity.draws.generators import Generator, is_generator_type, is_users_module, names_in
from onecopy.identity.draws.watching import DrawWatch, Watched, mark

T = TypeVar("T")

_MAKERS = frozenset(
    {"default_rng", "RandomState", "Random", "SystemRandom", "SeedSequence", "secrets"}
    | {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}
)
# The libraries whose steps have generators of their own, where they keep them, and how users seed them.
_LIBRARIES = ("albumentations", "monai")
_GENERATOR_NAMES = ("py_random", "random_generator", "R")
_SEEDING_METHODS = ("set_random_seed", "set_random_state")
_SYSTEM_DRAWS = (random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__)


class ThoroughDrawWatch(DrawWatch):
    """A `DrawWatch` that sees such generators too. It makes Python code a few times slower."""

    def call(self, function: Callable[..., T], /, *arguments: object, **named: object) -> Watched[T]:
        outer, profiler = sys.getprofile(), _Profiler()
        if may_profile := outer is None or type(outer) is _Profiler:  # The user's own profiler stays.
            sys.setprofile(profiler)
        try:
            watched = super().call(function, *arguments, **named)
        finally:
            if may_profile:
                sys.setprofile(outer)
        if type(outer) is _Profiler:
            outer.found = outer.found or profiler.found
        if profiler.found and not watched.drew:
            return Watched(watched.result, repeats=False, drew=profiler.found)
        return watched


def watch_for(code: Iterable[FunctionType], *holders: object) -> DrawWatch:
    """Return the quickest watch that suits some functions."""
    may_make = any(_may_make_generators(each) for each in code if is_users_module(each.__module__))
    return (ThoroughDrawWatch if may_make else DrawWatch)(*holders)


def _may_make_generators(function: FunctionType) -> bool:
    names = names_in(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    modules = [value.__name__ for value in values if type(value) is ModuleType]
    modules += [value.__module__ for value in values if issubclass(type(value), type)]
    return not _MAKERS.isdisjoint(names) or any(map(_is_of_a_library, [*modules, *names]))


def _is_of_a_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Profiler:
    def __init__(self) -> None:
        self.found = ""
        self._is_seeded = False
        self._steps: dict[FrameType, list[tuple[Generator, object]]] = {}  # the generators of those that run

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame in self._steps:
            if any(mark(generator) != before for generator, before in self._steps.pop(frame)):
                self.found = f"the generator of a {type(frame.f_locals['self']).__name__} that it makes"
        elif event != "call":
            return
        elif frame.f_globals is vars(random):
            if _takes_entropy(frame):
                self.found = "a generator that it makes without a seed"
        elif frame.f_code.co_name == "__call__" or frame.f_code.co_name in _SEEDING_METHODS:
            self._enter_method(frame)

    def _enter_method(self, frame: FrameType) -> None:
        step = frame.f_locals.get("self")
        if not any(_is_of_a_library(base.__module__) for base in type(step).__mro__):
            return
        if frame.f_code.co_name != "__call__":
            # An unseeded `Compose` hands its steps seeds that it has drawn.
            is_outermost = frame.f_back is None or frame.f_back.f_code.co_name not in _SEEDING_METHODS
            self._is_seeded |= is_outermost and frame.f_locals.get("seed") is not None
        elif not self._is_seeded and not (type(step).__name__ == "Compose" and getattr(step, "p", 1) >= 1):
            held: list[Any] = [getattr(step, name, None) for name in _GENERATOR_NAMES]
            self._steps[frame] = [(each, mark(each)) for each in held if is_generator_type(type(each))]


def _takes_entropy(frame: FrameType) -> bool:
    """Tell whether the user's code is seeding a generator from the system, by a call of `random`'s."""
    caller = frame.f_back
    while caller is not None and caller.f_globals.get("__name__") in ("random", "secrets"):
        caller = caller.f_back
    if caller is None or not is_users_module(caller.f_globals.get("__name__")):
        return False
    if frame.f_code in _SYSTEM_DRAWS:
        # `RandomState(seed)` takes the system's entropy too, and then overwrites it.
        has_arguments, names = caller.f_code.co_code[caller.f_lasti + 1], caller.f_code.co_names
        return not has_arguments or ("RandomState" not in names and not _MAKERS.isdisjoint(names))
    return frame.f_code is random.Random.__init__.__code__ and frame.f_locals["x"] is None
