"""Reading records in place, with no lock, while any process may drop them."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Dropped(Exception):
    """Records were dropped while some work viewed them, so it may have read zeros and must be done again."""


class _Store(Protocol):
    @property
    def dead_end(self) -> int: ...
    def unmap(self) -> None: ...


class Views:
    """The stores that one piece of work has viewed."""

    def __init__(self) -> None:
        self._dead_ends: dict[_Store, int] = {}

    def add(self, store: _Store) -> None:
        if store not in self._dead_ends:
            self._dead_ends.setdefault(store, store.dead_end)

    @property
    def are_whole(self) -> bool:
        """Whether none has dropped a record since its first view."""
        return all(store.dead_end == end for store, end in self._dead_ends.copy().items())

    def unmap(self) -> None:
        """Have the stores' mappings, and so their page tables, end with their last view."""
        for store in self._dead_ends:
            store.unmap()

    def check(self) -> None:
        if not self.are_whole:
            raise Dropped from None

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Return a call's result or raise its error, or raise `Dropped` if those do not count."""
        self.check()  # Touching a hole would take a page of RAM again.
        try:
            result = work(*arguments)
        except Exception:
            self.check()
            raise
        self.check()
        return result
