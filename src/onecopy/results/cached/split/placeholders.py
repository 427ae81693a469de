"""What a source gets in place of its transform's result, so that a miss shows where that result goes.

A placeholder may be passed around and put in tuples, lists and dicts. Any other use ends the load.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from onecopy.results.cached.split.step_lists import Arguments
from onecopy.samples import SCALARS, Path, items_of, leaves_of
from onecopy.system.torch_internals import tensor_without_data


class CannotSplit(BaseException):
    """Says what `__getitem__` did. It is no `Exception`, so that it passes the source's own handlers."""


@dataclass
class Leaf:
    """One part of the result. A source may ask for its class, if all probes agree on that."""

    kind: type | None = None


Outline = Leaf | tuple[Any, ...] | list[Any] | dict[Any, Any]  # Containers hold outlines.


def outline_of(result: object, *, is_top: bool = True) -> Outline:
    """Describe a result. A list inside it stays one leaf, since such lists, as of boxes, vary in length."""
    if type(result) is dict:
        return {key: outline_of(item, is_top=False) for key, item in result.items()}
    if type(result) is tuple or (is_top and type(result) is list):
        return type(result)(outline_of(item, is_top=False) for item in result)
    return Leaf(type(result))


def common_outline(first: Any, second: Any) -> Outline:
    """Return what holds for two results."""
    if type(first) is type(second) is Leaf:
        return first if first.kind is second.kind else Leaf()
    if type(first) is type(second) is dict and list(first) == list(second):
        return {key: common_outline(item, second[key]) for key, item in first.items()}
    if type(first) is type(second) is not dict and len(first) == len(second):
        return type(first)(map(common_outline, first, second))  # type: ignore[no-any-return]
    return Leaf()


def signature_of(arguments: Arguments) -> tuple[object, ...]:
    """Return what decides the outline of a call's result: its keywords, and the keys of its dicts."""
    keys = (tuple(value) if type(value) is dict else None for value in arguments.positional)
    return tuple(arguments.named), *keys


def usual_outline(arguments: Arguments) -> Outline:
    """Return the outline to assume where no probe made such a call: one result for each argument."""
    if len(arguments.positional) > 1:
        return tuple(Leaf() for _ in arguments.positional)
    return Leaf() if arguments.positional else {name: Leaf() for name in arguments.named}


class PlaceholderResult:
    """A result made of placeholders, in real containers."""

    def __init__(self, outline: Outline) -> None:
        self.misuse: str | None = None
        self._nodes: dict[int, tuple[Any, Path, list[tuple[Any, Any]]]] = {}
        self.value = self._build(outline, ())

    def find_in(self, sample: object, path: Path = ()) -> Iterator[tuple[Path, Path]]:
        """Yield the largest unchanged parts of the result, as their paths in the sample and in it."""
        if self._is_unchanged(sample):
            yield path, self._nodes[id(sample)][1]
        else:
            for key, item in items_of(sample) or ():
                if type(item) not in SCALARS:
                    yield from self.find_in(item, (*path, key))

    def keys_at(self, path: Path) -> list[Any]:
        """Return the keys that one of its containers was made with."""
        return next([key for key, _ in items] for _, at, items in self._nodes.values() if at == path)

    def refuse(self, use: str) -> NoReturn:
        self.misuse = self.misuse or f"works on the transform's result ({use})"
        raise CannotSplit(self.misuse)

    def _build(self, outline: Any, path: Path) -> Any:
        node: Any
        if type(outline) is Leaf:
            is_tensor = outline.kind is not None and issubclass(outline.kind, torch.Tensor)
            node = (_TensorPlaceholder if is_tensor else _Placeholder)(self, outline)
        elif type(outline) is dict:
            node = {key: self._build(item, (*path, key)) for key, item in outline.items()}
        else:
            node = type(outline)(self._build(item, (*path, key)) for key, item in enumerate(outline))
        if type(node) is not tuple or len(node):  # All empty tuples are one object.
            self._nodes[id(node)] = node, path, list(items_of(node) or ())
        return node

    def _is_unchanged(self, value: object) -> bool:
        if id(value) not in self._nodes:
            return False
        before, now = self._nodes[id(value)][2], list(items_of(value) or ())
        return len(before) == len(now) and all(
            key == old_key and item is old and (id(item) not in self._nodes or self._is_unchanged(item))
            for (key, item), (old_key, old) in zip(now, before)
        )


class _Opaque:
    """Refuses the special methods, which Python looks up on the class and not through `__getattr__`."""

    __slots__ = ()
    _result: PlaceholderResult

    def _refuse(self, *_: object) -> Any:
        self._result.refuse("it looks inside")

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __setitem__ = __setattr__ = _refuse
    __eq__ = __ne__ = __hash__ = __repr__ = __format__ = _refuse


class _Placeholder(_Opaque):
    __slots__ = ("_leaf", "_result")

    def __init__(self, result: PlaceholderResult, leaf: Leaf) -> None:
        object.__setattr__(self, "_result", result)
        object.__setattr__(self, "_leaf", leaf)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._leaf.kind or self._result.refuse("it asks for the type")  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        self._result.refuse("it converts it" if name.startswith("_") else f"it uses .{name}")

    def __reduce_ex__(self, protocol: object) -> Any:
        self._result.refuse("it copies it, or puts it in another object than a tuple, list or dict")


class _TensorPlaceholder(_Opaque, torch.Tensor):  # type: ignore[misc]
    """Torch's C code takes whatever passes `isinstance` for a real tensor, so this has to be one."""

    def __new__(cls, result: PlaceholderResult, leaf: Leaf) -> _TensorPlaceholder:
        # No code asks for this dtype, so no conversion can hand back the placeholder itself.
        tensor = tensor_without_data(cls, torch.complex128)
        object.__setattr__(tensor, "_placeholder", _Placeholder(result, leaf))
        return tensor

    def __init__(self, result: PlaceholderResult, leaf: Leaf) -> None:
        pass

    def __getattribute__(self, name: str) -> Any:
        if name in ("__torch_function__", "__torch_dispatch__"):
            return getattr(_TensorPlaceholder, name)
        return getattr(object.__getattribute__(self, "_placeholder"), name)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: object = (), kwargs: object = None
    ) -> NoReturn:
        used = next(leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is cls)
        result: PlaceholderResult = used._result
        result.refuse("it computes with it")

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
