"""Noticing, before a cache fills, that it would hold the same data many times over.

Sizes cannot tell, since a photo's pixels are many times its file too. So a few more samples are loaded, and
compared with each other.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from onecopy.attributes import attributes, is_a
from onecopy.identity.probes import digest_of
from onecopy.memory import codec
from onecopy.memory.sizes import format_size
from onecopy.results.cached.probing import Findings, Prober
from onecopy.results.cached.summaries import is_array
from onecopy.samples import leaves_of

_LEAST_CACHE_BYTES = 1 << 20
_MANY_TIMES = 4
_SNIPPETS, _SNIPPET_VALUES = 16, 8
_MOST_PERIODS = 2


def about_repeats(prober: Prober, findings: Findings, length: int) -> str | None:
    """Say what the cache would hold and what to write instead, if that is many times its source's data."""
    nbytes = findings.sample_bytes * length
    if nbytes < _LEAST_CACHE_BYTES or length < _MANY_TIMES or len(set(findings.digests)) < 2:
        return None
    cost = f"would hold its data many times over, {format_size(nbytes)} in all"
    if _repeats_samples(prober, findings, length):
        return (
            f"{cost}, since several indices give the same sample. In place of cache(), write "
            "`read = onecopy.memoize(read)` for the function that reads a file, which holds each once."
        )
    with suppress(Exception):  # A sample that fails is reported when it is read.
        if findings.has_arrays and _overlap(prober.record(length // 2), prober.record(length // 2 + 1)):
            return (
                f"{cost}, since its samples are windows that overlap. In place of cache(), hold the whole "
                "series once and slice it in __getitem__: `self.values = onecopy.share(values)`, or "
                "`onecopy.once(np.fromfile)(path, dtype)` for a file."
            )
    return None


def _repeats_samples(prober: Prober, findings: Findings, length: int) -> bool:
    """Try the ways of `rows[index % len(rows)]` and `rows[index // times]`, at both ends."""
    periods = {_period(table) for table in attributes(prober.source).values()}
    likely = sorted(
        (each for each in periods if 0 < each <= length / _MANY_TIMES), key=lambda n: (length % n, -n)
    )
    ends = {0: findings.digests[0], length - 1: findings.digests[-1]}
    return bool(likely) and any(
        all(digest and digest == digest_of(prober.record, abs(end - step)) for end, digest in ends.items())
        for step in {*likely[:_MOST_PERIODS], _MANY_TIMES - 1} - {1}
    )


def _period(table: Any) -> int:
    """Return after how many rows a table starts again or ends, or 0 for what is no table."""
    if type(table) is list and table and type(table[0]) is str:
        with suppress(ValueError, RuntimeError):
            return table.index(table[0], 1)
    return len(table) if type(table) is list or (is_array(table) and table.ndim) else 0


def _overlap(first: object, second: object) -> bool:
    """Tell whether most of one sample's largest array lies in the other's too, at another place."""
    before, after = (
        _values(max(filter(is_array, leaves_of(each)), key=lambda array: array.nbytes))
        for each in (first, second)
    )
    if len(after) < 2 * _SNIPPET_VALUES:
        return False
    text, unshared = before.tobytes(), 0
    for start in np.linspace(0, len(after) - _SNIPPET_VALUES, _SNIPPETS, dtype=int).tolist():
        snippet = after[start : start + _SNIPPET_VALUES]
        is_padding = len(np.unique(snippet, axis=0)) <= 2
        unshared += is_padding or text.find(snippet.tobytes()) in (-1, start * after.shape[1])
        if unshared > _SNIPPETS // 3:
            return False
    return True


def _values(array: Any) -> Any:
    """Return the bytes of an array or tensor, with a row for each value."""
    data = codec.array_bytes(array) if is_a(array, np.ndarray) else codec.tensor_bytes(array)
    return data.reshape(-1, array.itemsize)
