"""The table that tells `render` what to do: one row for each image that it writes.

source image --crop--> box --resize--> resized box --cut or pad--> window --flip--> --edits--> out[slot]

The way as far as the flip is the row's frame. `edits.py` lists what may follow it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BILINEAR, BICUBIC, NEAREST = 0, 1, 2  # NEAREST is torch's, for masks. Pillow's picks other pixels.
FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC}  # for images

# It matches `Row` in csrc/render.h. Zeros stand for interleaved pixels, no flip, bilinear and a black fill.
ROW = np.dtype(
    [
        ("source", np.int64),  # which of the call's buffers holds the image
        ("offset", np.int64),  # where it starts there, in bytes
        ("nbytes", np.int64),  # the length of an encoded image; 0 for pixels
        ("height", np.int64),
        ("width", np.int64),
        ("channels", np.int64),  # 0 stands for the output's
        ("stride", np.int64),  # bytes from one line of pixels to the next
        ("pixel_stride", np.int64),  # from one pixel to the next; 0 stands for the number of channels
        ("channel_stride", np.int64),  # from one channel to the next; 0 stands for 1
        ("top", np.int64),  # the box, which lies within the image; the filter reads nothing outside it
        ("left", np.int64),
        ("box_height", np.int64),
        ("box_width", np.int64),
        ("resized_height", np.int64),
        ("resized_width", np.int64),
        ("window_top", np.int64),  # in the resized box; the window may overhang
        ("window_left", np.int64),
        ("window_height", np.int64),  # 0 stands for the output's
        ("window_width", np.int64),
        ("flip_x", np.int64),  # left to right
        ("flip_y", np.int64),
        ("filter", np.int64),
        ("fill", np.int64, 3),  # the bytes where the window overhangs
        ("slot", np.int64),  # which image of the batch is written
        ("first_edit", np.int64),  # among the call's edits
        ("edit_count", np.int64),
    ]
)
FRAME = slice(9, 25)  # the numbers from "top" to "fill"


def frames_of(rows: NDArray[np.void]) -> NDArray[np.int64]:
    """Return a view of the rows' frames, each as a line of numbers."""
    return rows[..., None].view(np.int64)[..., FRAME]


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


@lru_cache(maxsize=1024)
def nearest_inputs(old: int, new: int) -> NDArray[np.intp]:
    """Return the pixels that `NEAREST` picks along one axis."""
    scale = np.float32(old) / np.float32(new)  # Doubles would round some of them the other way.
    return np.minimum((np.arange(new, dtype=np.float32) * scale).astype(np.intp), old - 1)
