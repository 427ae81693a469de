"""Noticing that code draws random numbers, by the state of the generators that it can reach.

`DrawWatch` only looks, and suits every miss on any thread. `GeneratorWatch` also puts the global generators
back, which suits our own work in the user's thread. What neither sees is left to the checks of hits.

Both see the generators of accelerators, but never put those back. Nothing seeds them for a batch, so each
batch would get the same numbers.
"""

from __future__ import annotations

import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import numpy as np

from onecopy.attributes import is_a
from onecopy.identity.bytecode import names_in
from onecopy.identity.definitions import is_users_module
from onecopy.identity.draws.devices import device_states, moved_on_devices
from onecopy.identity.draws.generators import (
    Generator,
    PrivateGenerators,
    get_state,
    global_generators,
    is_generator_type,
    set_state,
)
from onecopy.system.patches import unhooked

T = TypeVar("T")

_IDLE_THREADS_NS = 20_000  # Other threads that used less CPU time than this are taken to have slept.
_CALLS_WATCHED_IN_FULL, _THINNING = 32, 32
# Code reaches Python's or NumPy's generator through these only by naming it, or by a step that does.
_PLAIN_PACKAGES = sys.stdlib_module_names | {"onecopy", "numpy", "PIL", "cv2", "h5py", "torch", "torchvision"}

# Putting a generator back undoes other threads' draws too, so their watches must learn of it.
_rewind_numbers = itertools.count(1)
_last_rewind = 0
_rewinding: set[int] = set()  # the threads that are doing so now
os.register_at_fork(after_in_child=_rewinding.clear)


@dataclass(slots=True)
class Watched(Generic[T]):
    """A call's result, and whether it may be stored."""

    result: T
    repeats: bool  # True only if the call drew nothing
    drew: str | None = None  # the generator that it used; None too where another thread may have
    failure: str | None = None  # of a read, which the call has hidden


class DrawWatch:
    """Tells whether a call draws from the global generators, or from those that `holders` hold.

    A generator shows that it moved, not which thread moved it. So while other threads run, a global one is
    taken to be theirs unless `may_draw`, or unless a call has been seen to draw.

    A look at Python's and NumPy's takes 65 µs. So once many calls have drawn nothing, and no code in reach
    has a way to those two, only one call in `_THINNING` looks at them.
    """

    def __init__(self, *holders: object, may_draw: bool = True) -> None:
        self._holders = holders
        self._may_draw = may_draw
        self._private: PrivateGenerators | None = None
        self._calls = 0
        self._is_thinned = False

    def call(self, function: Callable[..., T], /, *arguments: object, **named: object) -> Watched[T]:
        if self._private is None:
            self._private = PrivateGenerators(*self._holders)
        self._calls += 1
        if self._calls == _CALLS_WATCHED_IN_FULL and not self._may_draw:
            self._is_thinned = not any(map(_leads_to_slow_generators, self._private.definitions.values()))
        shared = list(global_generators().values())
        if self._is_thinned and self._calls % _THINNING:
            del shared[:2]
        rewind, others_ns, private = _last_rewind, _other_threads_ns(), self._private.current()
        had_threads = threading.active_count() > 1
        marks = [(each, mark(each)) for each in (*shared, *private.values())]
        devices = device_states()
        result = function(*arguments, **named)
        moved = [each for each, before in marks if mark(each) != before]
        on_devices = moved_on_devices(devices)
        # The call may have made a generator, or replaced one, and then drawn from it.
        made = [each for key, each in self._private.current().items() if key not in private]
        has_threads = had_threads or threading.active_count() > 1
        is_alone = not has_threads or _other_threads_ns() - others_ns < _IDLE_THREADS_NS
        if made or ((moved or on_devices) and is_alone):
            self._may_draw, self._is_thinned = True, False
            return Watched(result, repeats=False, drew=[*map(_name, made or moved), *on_devices][0])
        is_unsure = moved or on_devices or (not is_alone and (_rewinding or rewind != _last_rewind))
        is_suspect = self._may_draw or any(id(each) in private for each in moved)
        return Watched(result, repeats=not (is_unsure and is_suspect))


def may_draw(functions: Sequence[FunctionType]) -> bool:
    """Tell whether some code names a global generator, or one of torch's operators that draw from it."""
    names = (name for each in functions if "torch" in sys.modules for name in names_in(each.__code__))
    return any(map(_names_generator, functions)) or any(map(_is_random_operator, names))


def code_of(definition: Any) -> list[FunctionType]:
    """Return a function, or what a call of a class's instance may run, such as a transform's methods."""
    if type(definition) is FunctionType:
        return [definition]
    bases = definition.__mro__ if is_a(definition, type) else ()
    if not any("__call__" in vars(base) for base in bases):
        return []
    members = (member for base in bases for name, member in list(vars(base).items()) if name != "__init__")
    functions = (each.__func__ if is_a(each, (staticmethod, classmethod)) else each for each in members)
    return [unhooked(each) for each in functions if type(each) is FunctionType]


def _names_generator(function: FunctionType) -> bool:
    for name in names_in(function.__code__):
        value = function.__globals__.get(name)
        is_method = callable(value) and is_generator_type(type(getattr(value, "__self__", None)))
        if name in ("random", "numpy.random") or value is random or value is np.random or is_method:
            return True
    return False


def _leads_to_slow_generators(definition: Any) -> bool:
    home = str(definition.__name__ if is_a(definition, ModuleType) else definition.__module__)
    is_plain = home.partition(".")[0] in _PLAIN_PACKAGES or is_users_module(home)
    return not is_plain or any(map(_names_generator, code_of(definition)))


@cache
def _is_random_operator(name: str) -> bool:
    torch = sys.modules["torch"]
    operator = getattr(torch.ops.aten, name, None)
    overloads: list[str] = getattr(operator, "overloads", list)()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, o).tags for o in overloads)


def mark(generator: Generator) -> object:
    """Return a generator's state in a form that compares."""
    return None if isinstance(generator, random.SystemRandom) else _comparable(get_state(generator))


def _comparable(state: Any) -> object:
    if type(state) is dict:
        return list(map(_comparable, state.values()))
    array = state.numpy() if hasattr(state, "numpy") else state
    return array.tobytes() if hasattr(array, "tobytes") else state


def _name(generator: Generator) -> str:
    names = {id(each): name for name, each in global_generators().items()}
    return names.get(id(generator), f"a generator that it holds ({type(generator).__name__})")


def _other_threads_ns() -> int:
    return time.process_time_ns() - time.thread_time_ns()


class GeneratorWatch:
    """A context that notes which global generators moved inside it, and then puts them back."""

    def __init__(self) -> None:
        self.moved: list[str] = []

    def call(self, function: Callable[[], T]) -> Watched[T]:
        with self:
            result = function()
        return Watched(result, repeats=not self.moved, drew=" and ".join(self.moved) or None)

    def __enter__(self) -> GeneratorWatch:
        self._saved = {name: get_state(generator) for name, generator in global_generators().items()}
        self._devices = device_states()
        return self

    def __exit__(self, *_: object) -> None:
        global _last_rewind
        self.moved = self.moved_so_far()
        if not self.moved:
            return
        try:
            _rewinding.add(threading.get_ident())
            for name in self._saved.keys() & self.moved:
                set_state(global_generators()[name], self._saved[name])
        finally:
            _last_rewind = next(_rewind_numbers)
            _rewinding.discard(threading.get_ident())

    def moved_so_far(self) -> list[str]:
        generators: dict[str, Any] = global_generators()
        for name in generators.keys() - self._saved.keys():  # torch was imported inside the context.
            late = generators[name]
            self._saved[name] = get_state(type(late)().manual_seed(late.initial_seed()))
        moved = [name for name, each in generators.items() if mark(each) != _comparable(self._saved[name])]
        return moved + moved_on_devices(self._devices)
