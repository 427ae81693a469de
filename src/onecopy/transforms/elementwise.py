"""Arithmetic that takes plain numbers or NumPy arrays of them.

Steps are written once with these. Given numbers they decide on one sample, and
given arrays on a whole batch. NumPy's own functions would cost a microsecond each on plain numbers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

Numbers: TypeAlias = Any  # one int, float or bool, or an array with one for each sample


def where(condition: Numbers, if_true: Numbers, if_false: Numbers) -> Numbers:
    if type(condition) is ndarray:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def pick(options: Sequence[Numbers], index: Numbers) -> Numbers:
    if type(index) is not ndarray:
        return options[index]
    return np.choose(index, options) if ndarray in map(type, options) else np.array(options)[index]


def among(value: Numbers, places: Any) -> Numbers:
    """Return the numbers of some samples of a batch."""
    return value[places] if type(value) is ndarray else value


def as_one(value: Numbers) -> Numbers:
    """Return a plain number in place of an array that repeats it."""
    return value.item(0) if type(value) is ndarray and (value == value[0]).all() else value


def at_least(value: Numbers, low: float) -> Numbers:
    return np.maximum(value, low) if type(value) is ndarray else max(value, low)


def at_most(value: Numbers, high: float) -> Numbers:
    return np.minimum(value, high) if type(value) is ndarray else min(value, high)


def math_for(value: Numbers) -> Any:
    """Return the module whose `exp`, `log`, `sqrt`, `cos` and the like take it."""
    return np if type(value) is ndarray else math


def each(function: Callable[[float], float], value: Numbers) -> Numbers:
    """Call a function of `math` on each number, where it matters that NumPy's may differ in the last bit."""
    return np.array(list(map(function, value.tolist()))) if type(value) is ndarray else function(value)


def anywhere(condition: Numbers) -> bool:
    return bool(condition.any() if type(condition) is ndarray else condition)


def everywhere(condition: Numbers) -> bool:
    return bool(condition.all() if type(condition) is ndarray else condition)


def positive_part(value: Numbers) -> Numbers:
    return value * (value > 0)


def rounded(value: Numbers) -> Numbers:
    """Round to the nearest integer, and a tie to the even one."""
    return np.rint(value).astype(np.int64) if type(value) is ndarray else round(value)


def truncated(value: Numbers) -> Numbers:
    return value.astype(np.int64) if type(value) is ndarray else int(value)
