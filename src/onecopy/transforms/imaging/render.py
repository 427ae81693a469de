"""Crop, resize, pad, flip, edit and normalise images straight into a batch, by the rows of a table."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer, Bytes
from onecopy.transforms.imaging import extension, library_kernels
from onecopy.transforms.imaging.decode import DecodeError, Jpeg, decode_with_library
from onecopy.transforms.imaging.edits import EDIT, NO_EDITS, Edit
from onecopy.transforms.imaging.floats import Floats
from onecopy.transforms.imaging.patches import normal_quantiles
from onecopy.transforms.imaging.table import BILINEAR, ROW

_LARGE_BATCH_BYTES = 4 << 20
_pack_row = struct.Struct(f"{ROW.itemsize // 8}q").pack
_EDIT_PACKERS = [  # by the number of values
    struct.Struct(f"2i{count}d{EDIT.itemsize - 8 - 8 * count}x").pack for count in range(EDIT.itemsize // 8)
]


def render(
    rows: NDArray[np.void],
    sources: Sequence[Buffer],
    out: NDArray[np.generic],
    *,
    channels_last: bool = False,
    floats: Floats | None = None,
    edits: NDArray[np.void] = NO_EDITS,
    has_patches: bool = True,
) -> dict[int, DecodeError]:
    """Write one image of `out` for each row. The C extension does it in one call, without the GIL.

    Args:
        rows: A table with the dtype `ROW`.
        sources: The buffers that the rows point into.
        out: A contiguous batch of uint8, float32, float16, or uint16 that stands for bfloat16.
        channels_last: Whether `out` is (N, H, W, C), not (N, C, H, W). C is 1 or 3.
        floats: What the bytes become, unless `out` holds bytes.
        edits: A table with the dtype `EDIT`, which the rows point into.
        has_patches: False promises that no edit is a patch, whose noise takes a process 30 ms to set up.

    Returns:
        The error of each encoded image that could not be decoded, by its position in `rows`.

    Raises:
        ValueError: A row reaches outside its source, its image or the batch, or has an edit out of range.
    """
    if rows.dtype != ROW or edits.dtype != EDIT:
        raise ValueError(f"rows and edits must have the dtypes ROW and EDIT, not {rows.dtype}, {edits.dtype}")
    quantiles = normal_quantiles() if has_patches and len(edits) else b""
    options = channels_last, floats and floats.table, _is_large(out), edits, quantiles
    failures = {}
    for position in _run(np.ascontiguousarray(rows), tuple(sources), out, options):
        try:
            _decode_and_run(rows[position : position + 1], sources, out, options)
        except DecodeError as error:
            failures[position] = error
    return failures


def render_frame(
    image: Bytes | Jpeg,
    out: NDArray[np.generic],
    frame: Sequence[int],
    edits: Sequence[Edit] = (),
    channels_last: bool = False,
    floats: Floats | None = None,
) -> None:
    """Do what `render` does for one image, which is (H, W, C). `out` has no batch dimension."""
    strides: tuple[int, ...]
    if isinstance(image, Jpeg):
        source, nbytes, strides = image.data, len(image.data), (0, 0, 0)
    else:
        if image.dtype != np.uint8:
            raise ValueError(f"an image must hold uint8, not {image.dtype}")
        source = image if extension.kernels and min(image.strides) > 0 else np.ascontiguousarray(image)
        nbytes, strides = 0, source.strides
    row = _pack_row(0, 0, nbytes, *image.shape, *strides, *frame, 0, 0, len(edits))
    packed = b"".join(
        [_EDIT_PACKERS[len(values)](kind, manner, *values) for kind, manner, values, _ in edits]
    )
    options = channels_last, floats and floats.table, _is_large(out), packed
    if _run(row, (source,), out, options):
        _decode_and_run(np.frombuffer(row, ROW), (source,), out, options)


def edited(
    pixels: Bytes, edits: Sequence[Any] = (), shape: tuple[int, ...] | None = None, *, flip_x: bool = False
) -> Bytes:
    """Return a contiguous copy after some edits, each a kind, a manner and values, which may change `shape`.

    From planes or mirrored rows, NumPy would copy one byte at a time.
    """
    size, out = pixels.shape[:2], np.empty(shape or pixels.shape, np.uint8)
    frame = (0, 0, *size, *size, 0, 0, *size, flip_x, 0, BILINEAR, 0, 0, 0)
    render_frame(pixels, out, frame, [Edit(*edit) for edit in edits], channels_last=True)
    return out


def _is_large(out: NDArray[np.generic]) -> bool:
    """So large a batch leaves the CPU's cache before it is read, and would push out all else on its way."""
    return bool((out.base if type(out.base) is np.ndarray else out).nbytes >= _LARGE_BATCH_BYTES)


def _run(
    rows: NDArray[np.void] | bytes, sources: tuple[Buffer, ...], out: NDArray[Any], options: tuple[Any, ...]
) -> list[int]:
    """Return the positions of the encoded rows that are left for a library to decode."""
    undecoded: list[int] = (extension.kernels or library_kernels).render(rows, sources, out, *options)
    return undecoded


def _decode_and_run(
    rows: NDArray[np.void], sources: Sequence[Buffer], out: NDArray[Any], options: tuple[Any, ...]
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
    _run(rows, (pixels,), out, options)
