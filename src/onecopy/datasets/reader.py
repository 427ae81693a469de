"""The steps of reading one sample, which `Loader` replaces with quicker ones."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onecopy.datasets.sample_cache import SampleCache


class Reader:
    """Reads as written. A dataset's `_read_through` does all its work with these calls.

    `Loader`'s readers give an image that is still the stored bytes, and a label that is yet to be
    transformed. So what these calls return may be put in tuples, lists and dicts, or passed to another of
    them, but never looked into or given to the user's code.
    """

    def read(self, dataset: Any, index: int) -> Any:
        """Return a sample of a dataset that the caller wraps."""
        return dataset[index]

    def load(self, cache: SampleCache, slot: int) -> Any:
        """Return what a cache holds for a slot, from a hit or a miss."""
        return cache.decode(slot, cache.read(slot))

    def transform(self, transform: Callable[..., Any], /, *arguments: object, **named: object) -> Any:
        """Apply a transform, which `Loader` may fuse."""
        return transform(*arguments, **named)

    def relabel(self, transform: Callable[[Any], Any], label: object) -> Any:
        """Apply a `target_transform` to the last element of a sample."""
        return transform(label)

    def call(self, name: str, function: Callable[..., Any], /, *arguments: object) -> Any:
        """Run any other code of the user's. `name` is the argument that gave it, such as "loader="."""
        return function(*arguments)


AS_WRITTEN = Reader()
# What `dataset[index]` reads through. `Loader` sets one that fuses, for our datasets inside the user's own.
current_reader = ContextVar("current_reader", default=AS_WRITTEN)
