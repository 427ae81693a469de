"""Hashes of dict keys that are the same in every process, and equal wherever the keys are."""

import dataclasses
import datetime
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from xxhash import xxh3_64_intdigest

from onecopy.errors import UnsupportedError

_LOW_64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15  # Spreads neighbouring numbers over the high bits, which choose the bucket.
_KINDS = (str, bytes, Number, np.bool_, tuple, frozenset, type(None), PurePath, UUID, Enum, datetime.date)


def is_key_type(kind: type) -> bool:
    by_fields = dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__
    return by_fields or issubclass(kind, _KINDS)


def key_hash(key: Any) -> int:
    """Return 64 bits. Raises UnsupportedError for a key that is equal only to itself, or by unknown rules."""
    if isinstance(key, str):
        return xxh3_64_intdigest(key.encode("utf-8", "surrogatepass"))
    if isinstance(key, (int, Number, np.bool_)):
        # Python defines the hash of a number by its value alone, except NaN's.
        return (hash(key) if key == key else 0) * _GOLDEN & _LOW_64
    if isinstance(key, bytes):
        return xxh3_64_intdigest(key)
    if isinstance(key, tuple):
        return xxh3_64_intdigest(b"".join([key_hash(item).to_bytes(8, "little") for item in key]))
    if isinstance(key, frozenset):
        return sum(map(key_hash, key)) & _LOW_64
    if key is None or isinstance(key, PurePath | UUID):
        return key_hash(str(key))
    if isinstance(key, Enum):
        return key_hash(key.name)
    if isinstance(key, datetime.date):
        return key_hash(key.utctimetuple()[:6] if isinstance(key, datetime.datetime) else key.toordinal())
    if is_key_type(type(key)):
        return key_hash(tuple(getattr(key, field.name) for field in dataclasses.fields(key) if field.compare))
    raise UnsupportedError(
        f"a {type(key).__name__} cannot be the key of a shared dict, since another process could not find "
        "it. Use text, numbers, paths, dates, enums, frozen dataclasses or tuples of them."
    )
