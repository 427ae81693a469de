"""A column of text in which neighbours share their prefix and suffix.

Each group of 64 rows has one template: the prefix, byte 0xFF, the suffix. Each row has its middle, which
takes the place of that byte. UTF-8 never holds 0xFF, even where it spells lone surrogates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import Bytes
from onecopy.sharing.containers.regions import Numbers, Region, RegionWriter

_GROUP_BITS = 6
_GROUP_ROWS = 1 << _GROUP_BITS
_STEP_ROWS = 8192  # Larger scratch arrays would be fresh memory each time, whose page faults cost most.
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
    steps = [_compress(texts, first) for first in range(0, len(texts.starts), _STEP_ROWS)]
    templates, template_lengths, middles, middle_lengths = map(np.concatenate, zip(*steps))
    return (
        (region.append(templates), region.append_integers(_bounds(template_lengths))),
        (region.append(middles), region.append_integers(_bounds(middle_lengths))),
    )


def _compress(texts: Texts, first: int) -> tuple[Bytes, Offsets, Bytes, Offsets]:
    """Return the templates and the middles of one step's rows, each with their lengths."""
    starts, ends = texts.starts[first : first + _STEP_ROWS], texts.ends[first : first + _STEP_ROWS]
    data, starts, ends = texts.data[starts[0] : ends[-1]], starts - starts[0], ends - starts[0]
    firsts = np.arange(0, len(starts), _GROUP_ROWS)
    shortest = np.minimum.reduceat(ends - starts, firsts)
    prefixes = _common_lengths(data, starts, shortest, backwards=False)
    suffixes = _common_lengths(data, ends, shortest - prefixes, backwards=True)
    templates = _templates(data, starts[firsts], prefixes, ends[firsts], suffixes)
    starts = starts + prefixes.repeat(_GROUP_ROWS)[: len(starts)]
    ends = ends - suffixes.repeat(_GROUP_ROWS)[: len(ends)]
    runs = np.diff(np.c_[starts, ends].reshape(-1), prepend=0)
    middles = data[: ends[-1]][np.tile([False, True], len(starts)).repeat(runs)]
    return templates, prefixes + suffixes + 1, middles, ends - starts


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
    padded = np.concatenate((margin, data) if backwards else (data, margin))
    # One item for each place in the data, since NumPy gathers whole items far faster than rows of bytes.
    windows = np.ndarray(len(data) + 1, f"V{width}", padded, strides=(1,))
    # The groups lie side by side, so that each step of the reduction is over a long run.
    places = edges.take(np.arange(_GROUP_ROWS)[:, None] + np.arange(0, len(edges), _GROUP_ROWS), mode="clip")
    rows = windows[places.reshape(-1)].view(np.uint8).reshape(_GROUP_ROWS, -1)
    differs = (np.bitwise_or.reduce(rows) != np.bitwise_and.reduce(rows)).reshape(-1, width)
    differs = differs[:, ::-1] if backwards else differs
    lengths: Offsets = np.minimum(np.where(differs.any(axis=1), differs.argmax(axis=1), width), limits)
    return lengths


def _templates(data: Bytes, starts: Offsets, prefixes: Offsets, ends: Offsets, suffixes: Offsets) -> Bytes:
    lengths = np.c_[prefixes, suffixes].reshape(-1)
    bounds = _bounds(lengths)
    shifts = np.c_[starts, ends - suffixes].reshape(-1) - bounds[:-1]
    return np.insert(data[np.arange(bounds[-1]) + shifts.repeat(lengths)], bounds[1::2], ord(_GAP))


def _bounds(lengths: Offsets) -> Offsets:
    return np.concatenate(([0], lengths.cumsum()))
