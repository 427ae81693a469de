"""The checked arguments of `memoize`, and the identity of the store that follows from them."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from onecopy.errors import UnsupportedError
from onecopy.identity.definitions import innermost
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.system.patches import unhooked

if TYPE_CHECKING:
    from onecopy.datasets.images.image_store import Size
    from onecopy.results.images import ResultImages

_LAZY_KINDS = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


@dataclass(frozen=True)
class MemoizeOptions:
    version: str  # a digest
    placement: Placement
    images: ResultImages | None
    allow_random: bool

    @classmethod
    def of(
        cls,
        version: str,
        size: Size | None,
        store: str | None,
        allow_random: bool,
        interpolation: str = "bilinear",
        **placement: Any,
    ) -> MemoizeOptions:
        images = None
        if size is not None or store is not None or interpolation != "bilinear":
            from onecopy.results.images import ResultImages  # It imports torch.

            images = ResultImages.of(size, store, interpolation=interpolation)
        return cls(version, Placement.of(**placement), images, bool(allow_random))

    def arguments(self) -> dict[str, Any]:
        """Return what `of` takes, in built-in types."""
        images = self.images.arguments() if self.images else {"size": None, "store": None}
        return {
            "version": self.version,
            "allow_random": self.allow_random,
            **images,
            **asdict(self.placement),
        }

    def identity(self, function: object, analyse: Callable[[Any], Any] = Dependencies) -> Identity:
        function = unhooked(function)
        definition, images = _definition_of(function), self.images
        name = qualified_name(definition).removeprefix(".")
        # A bound method, partial or closure gets a store of its own for what it holds and reads.
        is_plain = isinstance(function, types.FunctionType) and set(function.__code__.co_freevars) <= {
            "__class__"
        }
        held = [] if is_plain else [value.digest for value in analyse(function).values if value.digest]
        lineage = fingerprint([name, images and images.key, self.allow_random, held])
        key = fingerprint(["memoize", lineage, self.version, getattr(definition, "__code__", None)])
        form = "results of calls" if images is None else f"results with {images.image_store.describe()}"
        # Lambdas share a name, so a kept cache of one must not pass for an earlier state of another's.
        return Identity(
            "memoize", name, key, 0, (), self.version, key if "<lambda>" in name else lineage, form=form
        )


def _definition_of(function: object) -> object:
    """Return the function or class inside any decorators, if it can be memoized."""
    if not callable(function):
        raise UnsupportedError(
            f"memoize takes a function, not a {type(function).__name__}.",
            remedy="Pass the function that reads, and options by keyword. For a dataset, use cache().",
        )
    function = innermost(function)
    if any(is_kind(each) for is_kind in _LAZY_KINDS for each in (function, type(function).__call__)):
        raise UnsupportedError(
            f"{qualified_name(function)} is a generator or coroutine function, so nothing can be stored.",
            remedy="Memoize a plain function that returns the values, as in a list.",
        )
    return function if hasattr(function, "__qualname__") else type(function)
