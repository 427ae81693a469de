"""Hashing as formats 1 and 2 did. A key that held a fused module depended on how that had been used."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from onecopy.attributes import is_a
from onecopy.identity.hashing import former_form
from onecopy.identity.large_values import without_limits

if TYPE_CHECKING:
    from onecopy.migrations.format_2.fused import Search, Use

# Today's run may use a transform where a release's did not, or the reverse, and today's hooks do not see
# every step that a user's own module calls. So the usual images are tried too.
_USES: tuple[Use, ...] = ("none", "as today", ("pil", 3), ("pil", 1), ("tensor", 3))


class Reading:
    """One guess at that use."""

    def __init__(self, use: Use, search: Search) -> None:
        self._use, self._search, self._bypassed = use, search, set[int]()
        self.matters = False  # whether it has met a fused module

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = former_form.set(self._form_of)
        try:
            with without_limits():
                yield
        finally:
            former_form.reset(token)

    def _form_of(self, value: Any) -> object:
        home = sys.modules.get("onecopy.transforms.fused")  # It imports torch, which the program may lack.
        is_fused = home is not None and is_a(value, home.FusedTransform)
        if not (is_fused and isinstance(value, sys.modules["torch"].nn.Module)):
            return None
        from onecopy.migrations.format_2 import fused

        self.matters = True
        return fused.form_of(value, self._use, self._search, self._bypassed)


class Readings:
    """Yields the first reading, and the others if that has met a fused module."""

    def __init__(self, *searches: Search) -> None:
        """Give `searches` where a release made keys again after it had searched for generators."""
        self._all = [Reading(use, search) for search in (None, *searches) for use in _USES]

    def __iter__(self) -> Iterator[Reading]:
        first, *others = self._all
        yield first
        yield from others if first.matters else ()
