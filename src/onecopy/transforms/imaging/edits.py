"""What the kernel does to an image between its first crop and its batch, while it is in the CPU's cache."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

EXTENDING_MODES = ("edge", "reflect", "symmetric")
NO_EDIT = -1  # in place of a `Kind`, for an image that is left as it is


class Kind(IntEnum):
    """It matches `EditKind` in csrc/edit.h. The comments name each kind's values."""

    BRIGHTNESS = 0  # factor
    CONTRAST = 1  # factor
    SATURATION = 2  # factor
    HUE = 3  # turn, from -0.5 to 0.5
    GRAY = 4  # channels of the result, 1 or 3
    PERMUTE = 5  # for each channel, the one that it is taken from
    POSTERIZE = 6  # bits
    SOLARIZE = 7  # threshold
    LIGHTEN_SHADOWS = 8  # what is added to the levels below 128, as by timm's `SolarizeAdd`
    INVERT = 9
    AUTOCONTRAST = 10
    EQUALIZE = 11
    SHARPNESS = 12  # factor
    BLUR = 13  # width, height and sigma of torchvision's Gaussian kernel
    BOX_BLUR = 14  # radius of Pillow's `GaussianBlur`
    # filter, 3 bytes of fill, the 6 numbers that take a point of the result to its source, and whether a fill
    # was given: torchvision fades the edge of a tensor into a fill of 0 otherwise than into one of None
    WARP = 15
    PERSPECTIVE = 16  # the same with 8 numbers
    REFRAME = 17  # a further crop, resize, pad and flip: the fields `FRAME` of a row
    EXTEND = 18  # one of `EXTENDING_MODES` by its place, and the lines added left, above, right and below
    ERASE = 19  # top, left, height, width, and a byte for each channel
    PATCH = 20  # top, left, height, width, 3 colours, 3 spreads and a seed, as in `Patch`. These come last.


class Manner(IntEnum):
    """Whose arithmetic an edit repeats: Pillow's, or that of torchvision's v1 or v2 on a tensor of bytes."""

    PILLOW = 0
    V1 = 1
    V2 = 2


EDIT = np.dtype([("kind", np.int32), ("manner", np.int32), ("values", np.float64, 16)])
NO_EDITS = np.zeros(0, EDIT)


class Edit(NamedTuple):
    """For a batch, the kind and each value may be an array with an entry for each image that it is for."""

    kind: Any
    manner: Manner
    values: Sequence[Any]
    among: NDArray[np.intp] | None = None  # which images of a batch those are, if not all


def list_edits(edits: Sequence[Edit], rows: NDArray[np.void]) -> NDArray[np.void]:
    """Return a batch's edits image by image, and note in its rows where they lie."""
    if not edits:
        return NO_EDITS
    everyone = np.arange(len(rows))
    owners = np.concatenate([everyone if edit.among is None else edit.among for edit in edits])
    table, end = np.zeros(len(owners), EDIT), 0
    kinds, manners, columns = table["kind"], table["manner"], list(table["values"].T)
    for kind, manner, values, among in edits:
        part = slice(end, end := end + len(everyone if among is None else among))
        kinds[part], manners[part] = kind, manner
        for column, value in zip(columns, values):
            column[part] = value
    kept = np.flatnonzero(kinds != NO_EDIT)
    owners = owners[kept]
    rows["edit_count"] = counts = np.bincount(owners, minlength=len(rows))
    rows["first_edit"] = counts.cumsum() - counts
    return table.take(kept[owners.argsort(kind="stable")])
