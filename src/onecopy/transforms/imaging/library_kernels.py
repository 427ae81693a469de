"""What the C extension's `render` does, by OpenCV, torch and NumPy. A resize is close to Pillow's."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer, Bytes
from onecopy.transforms.imaging.deferred import cv2
from onecopy.transforms.imaging.floats import CHANNEL
from onecopy.transforms.imaging.table import BILINEAR, NEAREST, ROW, nearest_inputs

_MAX_SIDE = 2**24


def render(
    rows: NDArray[np.void] | bytes,
    sources: tuple[Buffer, ...],
    out: NDArray[np.generic],
    channels_last: bool,
    floats: bytes | None,
    bypass_cache: bool = False,
) -> list[int]:
    """Render the rows that hold pixels, and return the positions of the encoded ones."""
    batch = out if out.ndim == 4 else out[None]
    count, height, width, channels = batch.shape if channels_last else batch.transpose(0, 2, 3, 1).shape
    values = _value_table(out.dtype, channels, floats)
    buffers = [np.frombuffer(source, np.uint8) for source in sources]
    encoded = []
    for position, row in enumerate(np.frombuffer(rows, ROW)):
        if fault := _find_fault(row, buffers, count, channels):
            raise ValueError(f"cannot render row {position}: {fault}")
        if row["nbytes"]:
            encoded.append(position)
            continue
        pixels = _window(_resized_box(row, buffers[row["source"]], channels), row, height, width)
        if row["flip_x"] or row["flip_y"]:
            axis = -1 if row["flip_x"] and row["flip_y"] else 1 if row["flip_x"] else 0
            pixels = np.asarray(cv2.flip(pixels, axis), np.uint8).reshape(pixels.shape)
        _write(pixels, values, batch[row["slot"]], channels_last)
    return encoded


def _find_fault(row: np.void, sources: list[Bytes], count: int, channels: int) -> str:
    source, offset, nbytes, height, width, _, _, _, top, left, down, across, *rest = row.item()
    resized_height, resized_width, window_top, window_left, _, _, filter, _, slot = rest
    if not 0 <= source < len(sources):
        return "its source is not among the sources"
    if not 0 <= slot < count:
        return "its slot is outside the batch"
    sides = height, width, resized_height, resized_width
    if min(sides) < 1 or max(*sides, abs(window_top), abs(window_left)) > _MAX_SIDE:
        return "a size is not between 1 and 2**24, or its window is farther away than that"
    if not (0 <= top < top + down <= height and 0 <= left < left + across <= width):
        return "its box is empty or reaches outside its image"
    spans = [
        (count - 1) * stride for count, stride in zip((height, width, channels), _strides(row, channels))
    ]
    end = offset + (nbytes or sum(spans) + 1)
    if not 0 <= offset < end <= sources[source].size or (min(spans) < 0 and not nbytes):
        return "its image reaches outside its source"
    if nbytes and channels != 3:
        return "an encoded image needs a batch with 3 channels"
    if not BILINEAR <= filter <= NEAREST or not all(0 <= value <= 255 for value in row["fill"].tolist()):
        return "its filter is unknown, or its fill is not between 0 and 255"
    return ""


def _strides(row: np.void, channels: int) -> tuple[int, int, int]:
    return int(row["stride"]), int(row["pixel_stride"]) or channels, int(row["channel_stride"]) or 1


def _resized_box(row: np.void, source: Bytes, channels: int) -> Bytes:
    height, width = int(row["box_height"]), int(row["box_width"])
    strides = _strides(row, channels)
    start = row["offset"] + row["top"] * strides[0] + row["left"] * strides[1]
    box: Bytes = np.ndarray((height, width, channels), np.uint8, source, start, strides)
    size = int(row["resized_height"]), int(row["resized_width"])
    if size == (height, width):
        return box
    if row["filter"] == NEAREST:
        return box[nearest_inputs(height, size[0])].take(nearest_inputs(width, size[1]), 1)
    if row["filter"] == BILINEAR and size[0] >= height and size[1] >= width:
        # Where nothing shrinks, antialiasing changes nothing.
        return np.asarray(cv2.resize(box, size[::-1]), np.uint8).reshape(*size, channels)
    # A copy of our own: torch would make one on its thread pool, and warns of read-only arrays.
    # With `[None]` for the reshape, the stride of 0 would make torch answer in planes, a slow copy from here.
    batch = torch.from_numpy(np.array(box, order="C").reshape(1, *box.shape)).permute(0, 3, 1, 2)
    mode = "bilinear" if row["filter"] == BILINEAR else "bicubic"
    resized = torch.nn.functional.interpolate(batch, size, mode=mode, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _window(pixels: Bytes, row: np.void, height: int, width: int) -> Bytes:
    top, left = int(row["window_top"]), int(row["window_left"])
    part = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    down, across, channels = part.shape
    if (down, across) == (height, width):
        return part
    window = np.empty((height, width, channels), np.uint8)
    window.reshape(height, -1)[:] = np.tile(row["fill"][:channels].astype(np.uint8), width)
    window[max(-top, 0) :, max(-left, 0) :][:down, :across] = part
    return window


def _value_table(
    dtype: np.dtype[np.generic], channels: int, floats: bytes | None
) -> NDArray[np.generic] | None:
    """Return what each byte becomes in each channel, as (256, channels), or None if it stays a byte."""
    if dtype == np.uint8:
        return None
    if floats is None or len(floats) != channels * CHANNEL.itemsize:
        raise ValueError("a batch of floats needs a table of floats for each channel")
    values = np.frombuffer(floats, CHANNEL)["values"].T.copy()
    if dtype == np.float32:
        return values
    halves = torch.from_numpy(values).to(torch.float16 if dtype == np.float16 else torch.bfloat16)
    return halves.view(torch.int16).numpy()  # OpenCV has no bfloat16, and only moves the bits.


def _write(
    pixels: Bytes, values: NDArray[np.generic] | None, target: NDArray[np.generic], channels_last: bool
) -> None:
    if values is None and channels_last:
        np.copyto(target, pixels)
    elif values is None:
        cv2.split(pixels, list(target))
    elif channels_last:
        cv2.LUT(pixels, values[None], target.view(values.dtype))  # type: ignore[arg-type]
    else:
        for plane, column, written in zip(cv2.split(pixels), values.T, target.view(values.dtype)):
            cv2.LUT(plane, column.copy(), written)
