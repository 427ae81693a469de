"""Noticing that code draws random numbers.

`DrawWatch` only looks, and suits every miss on any thread. `GeneratorWatch` also puts the global generators
back, which suits our own work in the user's thread.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from onecopy.identity.draws.generators import (
    Generator,
    PrivateGenerators,
    bit_generator_of,
    get_state,
    global_generators,
    set_state,
)

T = TypeVar("T")

_IDLE_THREADS_NS = 20_000  # Other threads that used less CPU time than this are taken to have slept.

# Putting a generator back undoes other threads' draws too, so their watches must learn of it.
_rewind_numbers = itertools.count(1)
_last_rewind = 0
_rewinding: set[int] = set()  # the threads that are doing so now
os.register_at_fork(after_in_child=_rewinding.clear)


class Watched(Generic[T]):
    """A call's result, and whether it may be stored."""

    __slots__ = ("drew", "repeats", "result")

    def __init__(self, result: T, *, repeats: bool, drew: str | None = None) -> None:
        self.result = result
        self.repeats = repeats  # True only if the call drew nothing
        self.drew = drew  # the generator that it used; None too where another thread may have


class DrawWatch:
    """Tells whether a call draws from the global generators, or from those that `holders` hold.

    A generator shows that it moved, not which thread moved it. So after another thread may have drawn, calls
    run under a profiler, which discounts what moves while this thread waits in a function that cannot draw.
    """

    def __init__(self, *holders: object) -> None:
        self._holders = holders
        self._private: PrivateGenerators | None = None
        self._is_contended = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._holders

    def call(self, function: Callable[..., T], /, *arguments: object, **named: object) -> Watched[T]:
        if self._private is None:
            self._private = PrivateGenerators(*self._holders)
        had_threads, others_ns = threading.active_count() > 1, _other_threads_ns()
        generators = self._generators(self._private)
        tracer = _Tracer(generators)
        is_traced = self._is_contended and had_threads and sys.getprofile() is None
        if is_traced:
            sys.setprofile(tracer.on_event)
        try:
            result = function(*arguments, **named)
        finally:
            if is_traced:
                sys.setprofile(None)
        tracer.note_moves()
        # The call may have made a generator, or replaced one, and then drawn from it.
        made = [each for key, each in self._private.current().items() if key not in generators]
        suspects = tracer.drawn + tracer.moved + made
        if not suspects:
            is_hidden = tracer.rewound and (had_threads or threading.active_count() > 1)
            self._is_contended |= is_hidden
            return Watched(result, repeats=not is_hidden)
        is_alone = threading.active_count() == 1 or _other_threads_ns() - others_ns < _IDLE_THREADS_NS
        if is_alone or tracer.drawn or made or (is_traced and not tracer.waited):
            return Watched(result, repeats=False, drew=_name(suspects[0]))
        self._is_contended = True
        return Watched(result, repeats=False)

    @staticmethod
    def _generators(private: PrivateGenerators) -> dict[int, Generator]:
        return {id(generator): generator for generator in global_generators().values()} | private.current()


class _Tracer:
    """Notes the generators that move, except during a call of a built-in function that cannot draw."""

    def __init__(self, generators: dict[int, Generator]) -> None:
        self._generators = list(generators.values())
        self._rewind = _last_rewind
        self._marks = list(map(mark, self._generators))
        self._entered: object = None
        self.drawn: list[Generator] = []  # by this thread for certain
        self.moved: list[Generator] = []
        self.waited = False  # whether another thread was seen to draw
        self.rewound = False  # whether a rewind fell where it could undo a draw of this thread

    def on_event(self, frame: FrameType, event: str, function: object) -> None:
        if event == "c_return" and function is self._entered:
            if _can_draw(function):
                self.drawn += self._moves(could_draw=True)
            elif self._moves(could_draw=False):
                self.waited = True
        elif event == "c_call":
            self.note_moves()
        self._entered = function if event == "c_call" else None

    def note_moves(self) -> None:
        self.moved += self._moves(could_draw=True)

    def _moves(self, *, could_draw: bool) -> list[Generator]:
        """Return what moved since the last look. Any rewind between the two sets of marks is noticed."""
        rewind, self._rewind = self._rewind, _last_rewind
        before, self._marks = self._marks, list(map(mark, self._generators))
        if could_draw and (_rewinding or rewind != _last_rewind):
            self.rewound = True
        if before == self._marks:
            return []
        return [each for each, then, now in zip(self._generators, before, self._marks) if then != now]


def _can_draw(function: object) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, random.Random | np.random.Generator | np.random.RandomState):
        return True
    # The built-ins that consume an iterator may call anything, with no event for it.
    return name in ("next", "sorted", "sum", "min", "max", "extend", "fromiter") or _is_random_operator(name)


@cache
def _is_random_operator(name: str) -> bool:
    torch = sys.modules.get("torch")
    operator = getattr(torch.ops.aten, name, None) if torch else None
    overloads: list[str] = getattr(operator, "overloads", list)()
    return any(torch and torch.Tag.nondeterministic_seeded in getattr(operator, o).tags for o in overloads)


def mark(generator: Generator) -> object:
    """Return what changes with every draw. An object's bytes are read 50 times sooner than its `getstate`."""
    if isinstance(generator, random.Random):
        return _own_bytes(generator), vars(generator).get("gauss_next")
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        return _own_bytes(generator), _own_bytes(bit_generator_of(generator))
    return generator.get_state().numpy().tobytes()


def _own_bytes(value: object) -> bytes:
    header = object.__basicsize__  # It holds the reference count.
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)


def _name(generator: Generator) -> str:
    names = {id(each): name for name, each in global_generators().items()}
    return names.get(id(generator), f"a generator that it holds ({type(generator).__name__})")


def _other_threads_ns() -> int:
    return time.process_time_ns() - time.thread_time_ns() if threading.active_count() > 1 else 0


class _Saved(NamedTuple):
    generator: Generator
    state: object
    mark: object


class GeneratorWatch:
    """A context that notes which global generators moved inside it, and then puts them back."""

    def __init__(self) -> None:
        self.moved: list[str] = []

    def call(self, function: Callable[[], T]) -> Watched[T]:
        with self:
            result = function()
        return Watched(result, repeats=not self.moved, drew=" and ".join(self.moved) or None)

    def __enter__(self) -> GeneratorWatch:
        self._saved = {
            name: _Saved(generator, get_state(generator), mark(generator))
            for name, generator in global_generators().items()
        }
        return self

    def __exit__(self, *_: object) -> None:
        global _last_rewind
        self.moved = self.moved_so_far()
        if not self.moved:
            return
        try:
            _rewinding.add(threading.get_ident())
            for name in self.moved:
                set_state(self._saved[name].generator, self._saved[name].state)
        finally:
            _last_rewind = next(_rewind_numbers)
            _rewinding.discard(threading.get_ident())

    def moved_so_far(self) -> list[str]:
        for name, generator in global_generators().items():
            if name not in self._saved:  # torch was imported inside the context.
                fresh = type(generator)().manual_seed(generator.initial_seed())  # type: ignore[union-attr, call-arg]
                self._saved[name] = _Saved(generator, get_state(fresh), mark(fresh))
        return [name for name, saved in self._saved.items() if mark(saved.generator) != saved.mark]
