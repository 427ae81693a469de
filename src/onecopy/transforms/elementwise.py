"""Arithmetic that takes plain numbers or NumPy arrays of them.

Crops, resizes, pads and flips are written once with these. Given numbers they decide on one sample, and
given arrays on a whole batch. NumPy's own functions would cost a microsecond each on plain numbers.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

Numbers: TypeAlias = Any  # one int, float or bool, or an array with one for each sample


def where(condition: Numbers, if_true: Numbers, if_false: Numbers) -> Numbers:
    if type(condition) is ndarray:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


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
