"""Results that an earlier release kept from code which calls `fuse`, whose pixels it rounded otherwise.

They are as right as that release promised, so they count as equal to what the same code gives today.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from onecopy.identity.hashing import fingerprint
from onecopy.memory.codec import is_image
from onecopy.samples import leaves_of

TOLERANCE = 5 / 255  # of the mean difference, as a share of the values' range

has_fused = ContextVar("has_fused", default=False)  # The result of `fuse` sets it when it is called.


def calls_fuse(load: Callable[[], object]) -> bool:
    has_fused.set(False)
    with suppress(Exception):
        load()
    return has_fused.get()


def or_stored(load: Callable[[], object], stored: object) -> object:
    """Load a result, and return the stored one in its place if only fused steps' rounding may part them."""
    has_fused.set(False)
    result = load()
    ours, theirs = list(leaves_of(result)), list(leaves_of(stored))
    is_close = has_fused.get() and len(ours) == len(theirs) and all(map(_is_close, ours, theirs))
    return stored if is_close else result


def _is_close(ours: Any, theirs: Any) -> bool:
    if fingerprint(ours) == fingerprint(theirs):
        return True
    with suppress(TypeError, ValueError):
        first, second = _shades(ours), _shades(theirs)
        span = max(np.ptp(second), np.abs(second).max())
        is_alike = type(ours) is type(theirs) and first.shape == second.shape
        return bool(is_alike and np.abs(first - second).mean() <= TOLERANCE * span)
    return False


def _shades(value: Any) -> Any:
    """Raise `TypeError` for all but bytes and floats, such as a label."""
    if is_image(value) or isinstance(value, float):
        value = np.asarray(value)
    if not any(name in str(getattr(value, "dtype", "")) for name in ("uint8", "float")):
        raise TypeError
    return np.asarray(value.double() if hasattr(value, "double") else value, np.float64)
