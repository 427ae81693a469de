"""Crop, resize, pad, flip and normalise images straight into a batch, by the rows of a table."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer, Bytes
from onecopy.transforms.imaging import extension, library_kernels
from onecopy.transforms.imaging.decode import DecodeError, Jpeg, decode_with_library
from onecopy.transforms.imaging.floats import Floats
from onecopy.transforms.imaging.table import BILINEAR, ROW

_LARGE_BATCH_BYTES = 4 << 20
_pack_row = struct.Struct(f"{ROW.itemsize // 8}q").pack


def render(
    rows: NDArray[np.void],
    sources: Sequence[Buffer],
    out: NDArray[np.generic],
    *,
    channels_last: bool = False,
    floats: Floats | None = None,
) -> dict[int, DecodeError]:
    """Write one image of `out` for each row. The C extension does it in one call, without the GIL.

    Args:
        rows: A table with the dtype `ROW`.
        sources: The buffers that the rows point into. Pixels there have as many channels as `out`.
        out: A contiguous batch of uint8, float32, float16, or uint16 that stands for bfloat16.
        channels_last: Whether `out` is (N, H, W, C), not (N, C, H, W). C is 1 or 3.
        floats: What the bytes become, unless `out` holds bytes.

    Returns:
        The error of each encoded image that could not be decoded, by its position in `rows`.

    Raises:
        ValueError: A row reaches outside its source, its image or the batch.
    """
    if rows.dtype != ROW:
        raise ValueError(f"rows must have the dtype ROW, not {rows.dtype}")
    failures = {}
    for position in _run(np.ascontiguousarray(rows), tuple(sources), out, channels_last, floats):
        try:
            _decode_and_run(rows[position : position + 1], sources, out, channels_last, floats)
        except DecodeError as error:
            failures[position] = error
    return failures


def render_image(
    image: Bytes | Jpeg,
    out: NDArray[np.generic],
    box: tuple[int, int, int, int],
    size: tuple[int, int],
    *,
    window: tuple[int, int] = (0, 0),
    flip_x: bool = False,
    flip_y: bool = False,
    filter: int = BILINEAR,
    fill: Sequence[int] = (0, 0, 0),
    channels_last: bool = False,
    floats: Floats | None = None,
) -> None:
    """Do what `render` does for one row, given as arguments. `out` has no batch dimension.

    `image` is (H, W, C), `box` is (top, left, height, width), `size` is the (height, width) that the box is
    resized to, and `window` is the (top, left) of `out` in that.
    """
    height, width, channels = image.shape
    if channels != out.shape[2 if channels_last else 0]:
        raise ValueError(f"an image of shape {image.shape} has other channels than out, of shape {out.shape}")
    strides: tuple[int, ...]
    if isinstance(image, Jpeg):
        source, nbytes, strides = image.data, len(image.data), (0, 0, 0)
    else:
        if image.dtype != np.uint8:
            raise ValueError(f"an image must hold uint8, not {image.dtype}")
        source = image if extension.kernels and min(image.strides) > 0 else np.ascontiguousarray(image)
        nbytes, strides = 0, source.strides
    red, green, blue = fill if len(fill) == 3 else (fill[0],) * 3
    row = _pack_row(
        0, 0, nbytes, height, width, *strides, *box, *size, *window, bool(flip_x), bool(flip_y), filter,
        red, green, blue, 0,
    )  # fmt: skip
    if _run(row, (source,), out, channels_last, floats):
        _decode_and_run(np.frombuffer(row, ROW), (source,), out, channels_last, floats)


def copied(pixels: Bytes, *, flip_x: bool = False) -> Bytes:
    """Return a contiguous copy. From planes or mirrored rows, NumPy would make it one byte at a time."""
    size, out = (pixels.shape[0], pixels.shape[1]), np.empty(pixels.shape, np.uint8)
    render_image(pixels, out, (0, 0, *size), size, flip_x=flip_x, channels_last=True)
    return out


def _run(
    rows: NDArray[np.void] | bytes,
    sources: tuple[Buffer, ...],
    out: NDArray[np.generic],
    channels_last: bool,
    floats: Floats | None,
) -> list[int]:
    """Return the positions of the encoded rows that are left for a library to decode."""
    kernels = extension.kernels or library_kernels
    # So large a batch leaves the CPU's cache before it is read, and would push out all else on its way.
    is_large = (out.base if type(out.base) is np.ndarray else out).nbytes >= _LARGE_BATCH_BYTES
    table = floats.table if floats else None
    undecoded: list[int] = kernels.render(rows, sources, out, channels_last, table, is_large)
    return undecoded


def _decode_and_run(
    rows: NDArray[np.void],
    sources: Sequence[Buffer],
    out: NDArray[np.generic],
    channels_last: bool,
    floats: Floats | None,
) -> None:
    """Render a table of one row, whose image is progressive, flawed, or no JPEG at all."""
    rows = rows.copy()
    row = rows[0]
    pixels = decode_with_library(
        np.frombuffer(sources[row["source"]], np.uint8, row["nbytes"], row["offset"])
    )
    height, width, _ = pixels.shape
    if (height, width) != (row["height"], row["width"]):
        raise DecodeError(f"the image has {height}x{width} pixels, not {row['height']}x{row['width']}")
    row["source"] = row["offset"] = row["nbytes"] = 0
    row["stride"], row["pixel_stride"], row["channel_stride"] = 3 * width, 3, 1
    _run(rows, (pixels,), out, channels_last, floats)
