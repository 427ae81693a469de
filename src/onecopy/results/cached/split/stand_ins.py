"""Coming between a source and its transform, without changing the user's object."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from operator import is_
from typing import Any

from torchvision.datasets.vision import StandardTransform

from onecopy.attributes import ATOMS, attributes, copy_with
from onecopy.results.cached.split.step_lists import Arguments, Step, without_idle_draws
from onecopy.samples import Source

TRANSFORM_NAMES = ("transform", "transforms")

_immortal: list[object] = []


def transforms_of(source: Source) -> dict[str, Step]:
    """Return a source's `transform` and `transforms`, where they are callable and no property picks them."""
    found = {}
    for name in TRANSFORM_NAMES:
        if name in attributes(source) or not isinstance(getattr(type(source), name, property()), property):
            value = getattr(source, name, None)
            if callable(value) and not isinstance(value, StandardTransform):
                found[name] = value
    return found


def quiet_transforms(source: Source, overrides: dict[str, Any] | None = None) -> dict[str, Step]:
    """Return stand-ins for the attributes that would draw at each call, even if none of their steps does."""
    held = (attributes(source) | (overrides or {})).items()
    return {name: quiet for name, value in held if (quiet := without_idle_draws(value)) is not value}


def replacing(source: Source, replacements: dict[str, Step]) -> dict[str, Any]:
    """Return the attributes to give a source, so that it uses other transforms wherever it holds its own."""
    old = {id(getattr(source, name)): new for name, new in replacements.items()}
    held = attributes(source)
    changes: dict[str, Any] = {
        name: old[id(held[name])] for name in TRANSFORM_NAMES if id(held.get(name)) in old
    }
    joint = held.get("transforms")  # Where torchvision's detection and segmentation datasets look.
    if isinstance(joint, StandardTransform) and id(joint.transform) in old:
        changes["transforms"] = StandardTransform(old[id(joint.transform)], joint.target_transform)
    return changes | replacements


def view_of(source: Source, overrides: dict[str, Any]) -> Source:
    """Return an object that shares a source's attributes, except for some that it reads otherwise.

    What a load assigns, such as a database that it opens, thus lands on the source, as without a cache.
    """
    if not overrides:
        return source
    kind, shared = type(source), getattr(source, "__dict__", None)
    members: dict[str, Any] = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__class__": property(lambda _: kind),
        "__del__": lambda _: None,  # The source's own would close what the two share.
    }
    members |= {name: _Override(name, value) for name, value in overrides.items()}
    subclass = type.__new__(type(kind), kind.__name__, (_Unregistered, kind), members)
    base: Any = next(each for each in (list, tuple, dict, object) if isinstance(source, each))
    view: Source = base.__new__(subclass, *[source] * (base is tuple))
    if base in (list, dict):
        base.__init__(view, source)
    for name, value in attributes(source).items():
        if type(slot := getattr(kind, name, None)) is types.MemberDescriptorType:
            slot.__set__(view, value)
    if shared is not None:
        object.__setattr__(view, "__dict__", shared)
    return view


def batch_view(source: Source, read: Callable[[int], Any]) -> Any:
    """Return a view of a source in which `self[index]` calls `read`."""

    def get(index: Any) -> Any:
        return read(int(index)) if isinstance(index, Integral) else source[index]

    return view_of(source, {"__getitem__": get})


class BatchesOfOne:
    """Reads each sample of a source by its `__getitems__`. Raises `ValueError` unless that gives one."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getitem__(self, index: int) -> Any:
        (sample,) = self._source.__getitems__([index])
        return sample


def shallow_copy(source: Source) -> Source:
    """Copy a source, so that what a load assigns, or opens into an empty dict, is not left on the user's."""
    return _copied(source, lambda item: {} if type(item) is dict and not item else item)


def copy_of(source: Source, assigned: dict[str, Any]) -> Source:
    """Return a source that holds the very objects that another does, but for some."""
    twin = _copied(source, lambda item: item)
    for name, value in assigned.items():
        twin = copy.copy(source) if twin is source else twin
        object.__setattr__(twin, name, value)
    return twin


def _copied(source: Source, convert: Callable[[Any], Any]) -> Source:
    if not attributes(source):
        return source
    twin = copy_with(source, convert)
    if hasattr(type(source), "__del__") and twin is not source:
        _immortal.append(twin)  # Its destructor would close what it shares with the original.
    return twin


def with_attribute(source: Source, name: str, transform: Step | None) -> Source:
    """Return a shallow copy of a source with another `transform` or `transforms`."""
    twin: Any = copy_of(source, {})
    if twin is source:
        twin = copy.copy(source)
    setattr(twin, name, transform)
    # torchvision's constructors join the two, and its detection and segmentation datasets call only that.
    held = attributes(source)
    joint = held.get("transforms", ...)
    if name == "transform" and "target_transform" in held and isinstance(joint, StandardTransform | None):
        twin.transforms = StandardTransform(transform, held["target_transform"])
    return twin  # type: ignore[no-any-return]


class Attributes:
    """Notices that an object's attributes are assigned."""

    def __init__(self, holder: object) -> None:
        self._holder, self._held = holder, attributes(holder)

    def is_intact(self) -> bool:
        now = getattr(self._holder, "__dict__", None)
        now = now if now is not None and len(now) == len(self._held) else attributes(self._holder)
        return len(now) == len(self._held) and all(map(is_, now.values(), self._held.values()))

    def reassigned(self) -> dict[str, Any]:
        """Return what has been assigned since the last call."""
        if self.is_intact():
            return {}
        before, self._held = self._held, attributes(self._holder)
        return {name: now for name, now in self._held.items() if not _is_same(now, before.get(name, ...))}


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


class StandIn:
    """Takes a transform's place, and passes each call to `on_call`. It notes changes to its attributes."""

    __slots__ = ("_on_call", "_on_change", "_transform")

    def __init__(self, transform: Step, on_call: Callable[[Arguments], Any], on_change: Callable[[], None]):
        for name, value in zip(self.__slots__, (on_call, on_change, transform)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._transform)  # Sources ask `isinstance` to tell torchvision from Albumentations.

    def __call__(self, /, *positional: object, **named: object) -> Any:
        return self._on_call(Arguments(positional, named))

    def __bool__(self) -> bool:
        return bool(self._transform)

    def __len__(self) -> int:
        return len(self._transform)

    def __iter__(self) -> Any:
        return iter(self._transform)

    def __getitem__(self, key: object) -> Any:
        return self._transform[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._on_change()
        setattr(self._transform, name, value)


class _Unregistered:
    """Keeps a view's class out of the registries that some base classes fill with their subclasses."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Override:
    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value

    def __get__(self, view: object, kind: type | None = None) -> Any:
        return self._value

    def __set__(self, view: object, value: object) -> None:
        if value is not self._value:
            if type(self._value) is StandIn:
                self._value._on_change()
            self._value = value


class HuggingFaceRows:
    """A dataset after Hugging Face's `with_transform`, as a source that calls `self.transform` on a row."""

    def __init__(self, dataset: Any) -> None:
        options = dataset.format
        self.rows = copy.copy(dataset)
        self.rows.set_format(None, options["columns"], options["output_all_columns"])
        self.transform = OnOneRow(options["format_kwargs"]["transform"], options["columns"])

    @classmethod
    def around(cls, source: Source) -> Source:
        """Return any other source as it is."""
        with suppress(AttributeError, KeyError):
            dataset: Any = source
            is_plain = type(source).__getitem__ is sys.modules["datasets"].Dataset.__getitem__
            if is_plain and dataset.format["type"] == "custom":
                return cls(dataset)
        return source

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.rows[index])

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        return self.transform.on_batch([self.rows[index] for index in indices])


class OnOneRow:
    """Applies a function of batches, as Hugging Face's transforms are, to some columns of one row."""

    def __init__(self, function: Step, columns: list[str]) -> None:
        self.__wrapped__, self._columns = function, columns

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        batch = self.__wrapped__({name: [value] for name, value in row.items() if name in self._columns})
        others = {name: value for name, value in row.items() if name not in self._columns}
        return {name: values[0] for name, values in batch.items()} | others

    def on_batch(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        batch = self.__wrapped__({name: values for name, values in columns.items() if name in self._columns})
        batch = {**batch, **{name: values for name, values in columns.items() if name not in self._columns}}
        count = len(next(iter(batch.values())))
        return [{name: values[at] for name, values in batch.items()} for at in range(count)]
