"""A column of text in which neighbours share their prefix and suffix.

Each group of 64 rows has one template: the prefix, byte 0xFF, the suffix. Each row has its middle, which
takes the place of that byte. UTF-8 never holds 0xFF, even where it spells lone surrogates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from onecopy.memory.libc import Bytes
from onecopy.sharing.regions import Numbers, Region, RegionWriter

_GROUP_BITS = 6
_GROUP_ROWS = 1 << _GROUP_BITS
_LONGEST_AFFIX = 255
_GAP = b"\xff"

Offsets = NDArray[np.int64]
Pieces = tuple[int, Numbers]  # where some bytes start, and the bounds of the pieces in them


class Texts(NamedTuple):
    """Stretches of UTF-8 in one buffer, in order, perhaps with gaps between them."""

    data: Bytes
    starts: Offsets
    ends: Offsets

    @classmethod
    def of(cls, strings: Sequence[str]) -> Texts:
        whole = "".join(strings)
        pieces = strings if whole.isascii() else [text.encode("utf-8", "surrogatepass") for text in strings]
        bounds = _bounds(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        return cls(np.frombuffer(whole.encode("utf-8", "surrogatepass"), np.uint8), bounds[:-1], bounds[1:])


def write_texts(region: RegionWriter, texts: Texts) -> tuple[Pieces, Pieces]:
    data, starts, ends = texts
    firsts = np.arange(0, len(starts), _GROUP_ROWS)
    shortest = np.minimum.reduceat(ends - starts, firsts)
    prefixes = _common_lengths(data, starts, shortest, backwards=False)
    suffixes = _common_lengths(data, ends, shortest - prefixes, backwards=True)
    view = data.data
    templates = [
        b"".join((view[start : start + prefix], _GAP, view[end - suffix : end]))
        for start, end, prefix, suffix in np.c_[starts[firsts], ends[firsts], prefixes, suffixes].tolist()
    ]
    starts = starts + prefixes.repeat(_GROUP_ROWS)[: len(starts)]
    ends = ends - suffixes.repeat(_GROUP_ROWS)[: len(ends)]
    runs = np.diff(np.c_[starts, ends].reshape(-1), prepend=0)
    middles = data[: ends[-1]][np.tile([False, True], len(starts)).repeat(runs)]
    return (
        (region.append(b"".join(templates)), region.append_integers(_bounds(prefixes + suffixes + 1))),
        (region.append(middles), region.append_integers(_bounds(ends - starts))),
    )


def text_reader(
    region: Region, templates: Pieces, middles: Pieces, labels: Any = None
) -> Callable[[int], Any]:
    """Return a function from a row to its text or, to save a call, to the pair of text and `labels[row]`."""
    template_chars, groups = region.chars(templates[0]), region.numbers(templates[1])
    middle_chars, rows = region.chars(middles[0]), region.numbers(middles[1])
    group_ends, row_ends = groups[1:], rows[1:]

    def read(row: int) -> Any:
        group = row >> _GROUP_BITS
        template = template_chars[groups[group] : group_ends[group]]
        data = template.replace(_GAP, middle_chars[rows[row] : row_ends[row]])
        try:
            text = data.decode()
        except UnicodeDecodeError:  # Naming the handler for every row would slow them all.
            text = data.decode("utf-8", "surrogatepass")
        return text if labels is None else (text, labels[row])

    return read


def read_texts(region: Region, templates: Pieces, middles: Pieces, start: int, stop: int) -> list[str]:
    """Read a run of rows that starts with a group."""
    template_chars, groups = region.chars(templates[0]), region.numbers(templates[1])
    middle_chars, rows = region.chars(middles[0]), region.numbers(middles[1])
    texts = []
    for first in range(start, stop, _GROUP_ROWS):
        group = first >> _GROUP_BITS
        fill = template_chars[groups[group] : groups[group + 1]].replace
        texts += [
            fill(_GAP, middle_chars[left:right]).decode("utf-8", "surrogatepass")
            for left, right in pairwise(rows[first : first + _GROUP_ROWS + 1].tolist())
        ]
    return texts


def _common_lengths(data: Bytes, edges: Offsets, limits: Offsets, *, backwards: bool) -> Offsets:
    """Return how many bytes from an edge of its rows each group has in common, up to its limit."""
    width = min(int(limits.max()), _LONGEST_AFFIX)
    if not width:
        return limits
    margin = np.zeros(width, np.uint8)
    windows = sliding_window_view(np.concatenate((margin, data) if backwards else (data, margin)), width)
    edges = np.pad(edges, (0, -len(edges) % _GROUP_ROWS), mode="edge")
    rows = windows[edges.reshape(-1, _GROUP_ROWS).T]  # A group's rows come first, so long runs are compared.
    differs = np.bitwise_or.reduce(rows, axis=0) != np.bitwise_and.reduce(rows, axis=0)
    differs = differs[:, ::-1] if backwards else differs
    lengths: Offsets = np.minimum(np.where(differs.any(axis=1), differs.argmax(axis=1), width), limits)
    return lengths


def _bounds(lengths: Offsets) -> Offsets:
    return np.concatenate(([0], lengths.cumsum()))
