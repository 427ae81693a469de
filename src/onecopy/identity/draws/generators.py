"""Finding and seeding the random generators that objects hold, as Albumentations' and MONAI's steps do."""

from __future__ import annotations

import gc
import pickle
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from xxhash import xxh64_intdigest

from onecopy.attributes import ATOMS, instance_dict, package_of
from onecopy.identity.bytecode import names_in
from onecopy.identity.definitions import is_torch_dataset, is_users_module
from onecopy.identity.hashing import values_read
from onecopy.system.patches import unhooked

if TYPE_CHECKING:
    import torch

Generator: TypeAlias = "random.Random | np.random.Generator | np.random.RandomState | torch.Generator"

_MOST_MEMBERS = 256  # A longer container holds data or datasets, not steps.
# After so many objects, the search stays near datasets and steps, and enters only short containers.
_MOST_OBJECTS, _NEAR, _FEW_MEMBERS = 10_000, 2, 32
_OPAQUE_PACKAGES = frozenset({"logging", "threading", "multiprocessing", "concurrent", "pandas", "_pytest"})
_CONTAINERS: tuple[type, ...] = (list, tuple, dict, set, frozenset, deque)
_LEAVES = (types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType, np.ndarray)
_spare = threading.local()  # Making a `RandomState` costs many times as much as seeding one.


def global_generators() -> dict[str, Generator]:
    """Return the generators behind `random`, `numpy.random` and, once it is imported, torch."""
    found = {"Python's random": random.seed.__self__, "numpy.random": np.random.rand.__self__}  # type: ignore[attr-defined]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch's generator"] = generator
    return found


def _is_generator_type(kind: type) -> bool:
    if issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
        return True
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Generator)


is_generator_type: Callable[[type], bool] = cache(_is_generator_type)


class PrivateGenerators:
    """The generators within some objects: in attributes, classes, closures and globals that their code names.

    Finding them takes up to milliseconds, so do it once in each process. It does not pickle.
    """

    def __init__(self, *holders: object) -> None:
        shared = set(map(id, global_generators().values()))
        self._found: list[Generator] = []
        # A step that is seeded anew replaces its generator, so these are read again at each use.
        self._attributes = {id(holder): _attributes(holder) for holder in holders}
        self.owners: list[object] = []  # what refers to each generator that was found
        self.definitions: dict[int, object] = {}  # the modules, functions and classes that were met
        for holder, value in _reachable(holders):
            is_definition = issubclass(type(value), types.ModuleType | types.FunctionType | type)
            definition = value if is_definition else type(value)
            self.definitions[id(definition)] = definition
            if is_generator_type(type(value)) and id(value) not in shared:
                self._found.append(value)  # type: ignore[arg-type]
                self._attributes[id(holder)] = _attributes(holder)
                self.owners.append(holder)
        self._streams: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def current(self) -> dict[int, Generator]:
        """Return the generators by their `id`, with those that were assigned since they were found."""
        found = {id(generator): generator for generator in self._found}
        for attributes in self._attributes.values():
            for value in tuple(attributes.values()):
                if is_generator_type(type(value)):
                    found[id(value)] = value  # type: ignore[assignment]
        return found

    def seed(self, seed: int) -> None:
        """Give each generator, in place, a stream of its own that follows from `seed`.

        Generators that were in step stay so: people seed two alike to move an image and its mask.
        """
        generators = self._seedable()
        if generators.keys() != self._streams.keys():
            states: dict[bytes, int] = {}
            self._streams = {
                key: states.setdefault(_comparable_state(generator), len(states))
                for key, generator in generators.items()
            }
        for key, generator in generators.items():
            _seed(generator, xxh64_intdigest(b"%d %d" % (seed, self._streams[key])) >> 1)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the generators back afterwards, so that the user's own sequence goes on."""
        states = [(generator, get_state(generator)) for generator in self._seedable().values()]
        try:
            yield
        finally:
            for generator, state in states:
                set_state(generator, state)

    def _seedable(self) -> dict[int, Generator]:
        return {
            key: each for key, each in self.current().items() if not isinstance(each, random.SystemRandom)
        }


def get_state(generator: Generator) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_state(generator: Generator, state: object) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)  # type: ignore[arg-type]
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state  # type: ignore[assignment]
    else:
        generator.set_state(state)  # type: ignore[arg-type]


def _comparable_state(generator: Generator) -> bytes:
    state = get_state(generator)
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(seed)
    elif isinstance(bits := bit_generator_of(generator), np.random.MT19937):
        # Its own `seed` would erase the note of how the user had seeded it.
        twister = _spare.twister = getattr(_spare, "twister", None) or np.random.RandomState()
        twister.seed([seed >> 32, seed & 0xFFFFFFFF])
        generator.set_state(twister.get_state(legacy=False))
    else:
        generator.set_state(np.random.RandomState(type(bits)(seed)).get_state(legacy=False))


def bit_generator_of(generator: np.random.Generator | np.random.RandomState) -> np.random.BitGenerator:
    return generator._bit_generator  # type: ignore[union-attr]  # RandomState has no public name for it.


def _attributes(holder: object) -> dict[str, object]:
    if type(holder) is dict:
        return holder if len(holder) <= _MOST_MEMBERS else {}
    return own if type(own := instance_dict(holder)) is dict else {}


def _reachable(roots: Iterable[object]) -> Iterator[tuple[object, object]]:
    """Yield objects with what refers to them, nearest first."""
    queue: deque[tuple[object, object, int]] = deque((None, root, 0) for root in roots)
    seen: dict[int, object] = {}
    while queue:
        holder, value, distance = queue.popleft()
        value = unhooked(value)
        if callable(value) or is_generator_type(type(value)) or is_torch_dataset(type(value)):
            distance = 0
        if id(value) not in seen and (distance <= _NEAR or len(seen) < _MOST_OBJECTS):
            seen[id(value)] = value
            yield holder, value
            members = _referents(value, _MOST_MEMBERS if len(queue) < _MOST_OBJECTS else _FEW_MEMBERS)
            queue.extend((value, held, distance + 1) for held in members if type(held) not in ATOMS)


def _referents(value: object, most_members: int) -> Iterable[object]:
    kind = type(value)
    if kind is types.BuiltinFunctionType:  # such as `generator.random`
        return [value.__self__]  # type: ignore[attr-defined]
    if issubclass(kind, _LEAVES) or is_generator_type(kind) or package_of(kind) in _OPAQUE_PACKAGES:
        return ()
    if issubclass(kind, type):
        return _class_referents(value)  # type: ignore[arg-type]
    if kind is types.FunctionType:
        return _function_referents(value)  # type: ignore[arg-type]
    for container in _CONTAINERS:
        if issubclass(kind, container) and container.__len__(value) > most_members:  # type: ignore[attr-defined]
            items: Iterable[object] = dict.values(value) if container is dict else container.__iter__(value)  # type: ignore[arg-type, attr-defined]
            if not is_torch_dataset(type(next(iter(items)))):
                return _attributes(value).values()
    if kind.__name__ == "cython_function_or_method":
        return ()
    if kind in _CONTAINERS:  # These are most of what a search meets, and have no attributes.
        return gc.get_referents(value)
    # Python may keep attributes in the object or in a dict beside it. They are equally near either way.
    own = instance_dict(value)
    near = dict.values(own) if dict.__len__(own) <= most_members else [own]
    return [*near, *(each for each in gc.get_referents(value) if each is not own)]


def _class_referents(kind: type) -> Iterator[object]:
    for base in kind.__mro__:
        is_users = is_users_module(base.__module__)
        for name, value in list(vars(base).items()):
            if is_generator_type(type(value)) or (is_users and name not in ("__init__", "__annotations__")):
                yield value


def _function_referents(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    if is_users_module(function.__module__):
        names = names_in(function.__code__)
        for value in values_read(function).values():
            yield value
            if isinstance(value, types.ModuleType) and is_users_module(value.__name__):  # as in `utils.rng`
                yield from (vars(value)[name] for name in names if name in vars(value))
