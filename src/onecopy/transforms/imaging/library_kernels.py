"""What the C extension's `render` does, by OpenCV, Pillow and torch. A resize is close to Pillow's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer, Bytes
from onecopy.transforms.imaging.deferred import cv2
from onecopy.transforms.imaging.edits import EDIT, Kind, Manner
from onecopy.transforms.imaging.floats import CHANNEL
from onecopy.transforms.imaging.patches import Patch, write_patches
from onecopy.transforms.imaging.table import BILINEAR, NEAREST, ROW, frames_of, nearest_inputs

_MAX_SIDE = 2**24


def render(
    rows: NDArray[np.void] | bytes,
    sources: tuple[Buffer, ...],
    out: NDArray[np.generic],
    channels_last: bool,
    floats: bytes | None,
    bypass_cache: bool = False,
    edits: NDArray[np.void] | bytes = b"",
    quantiles: object = None,
) -> list[int]:
    """Render the rows that hold pixels, and return the positions of the encoded ones."""
    batch = out if out.ndim == 4 else out[None]
    count, height, width, channels = batch.shape if channels_last else batch.transpose(0, 2, 3, 1).shape
    values = _value_table(out.dtype, channels, floats)
    buffers = [np.frombuffer(source, np.uint8) for source in sources]
    encoded, all_edits = [], np.frombuffer(edits, EDIT)
    for position, row in enumerate(np.frombuffer(rows, ROW).copy()):
        for name, usual in ("channels", channels), ("window_height", height), ("window_width", width):
            row[name] = row[name] or usual
        try:
            _check(row, buffers, count, len(all_edits))
            if row["nbytes"]:
                encoded.append(position)
                continue
            own = all_edits[row["first_edit"] :][: row["edit_count"]]
            pixels = _framed(_source(row, buffers[row["source"]]), frames_of(np.array(row)).tolist())
            for kind, manner, numbers in own[own["kind"] != Kind.PATCH].tolist():
                pixels = _edited(pixels, Kind(kind), Manner(manner), numbers.tolist())
            if pixels.shape != (height, width, channels):
                raise ValueError("its result has another shape than the batch's images")
        except ValueError as fault:
            raise ValueError(f"cannot render row {position}: {fault}") from None
        target = batch[row["slot"]]
        _write(pixels, values, target, channels_last)
        if values is not None:
            patches = [Patch.of_edit(each, channels) for each in own["values"][own["kind"] == Kind.PATCH]]
            write_patches(patches, target.transpose(2, 0, 1) if channels_last else target)
    return encoded


def _check(row: np.void, sources: list[Bytes], count: int, edit_count: int) -> None:
    source, offset, nbytes, height, width, channels = row.item()[:6]
    if not 0 <= source < len(sources):
        raise ValueError("its source is not among the sources")
    if not 0 <= row["slot"] < count:
        raise ValueError("its slot is outside the batch")
    if not 0 <= row["first_edit"] <= int(row["first_edit"]) + int(row["edit_count"]) <= edit_count:
        raise ValueError("its edits are not among the edits")
    _check_frame(height, width, frames_of(np.array(row)).tolist())
    spans = [(count - 1) * stride for count, stride in zip((height, width, channels), _strides(row))]
    end = offset + (nbytes or sum(spans) + 1)
    if not 0 <= offset < end <= sources[source].size or (min(spans) < 0 and not nbytes):
        raise ValueError("its image reaches outside its source")
    if nbytes and channels != 3:
        raise ValueError("an encoded image needs a batch with 3 channels")


def _check_frame(height: int, width: int, frame: Sequence[int]) -> None:
    top, left, down, across, *resized, window_top, window_left = frame[:8]
    sides = height, width, *resized, *frame[8:10]
    if min(sides) < 1 or max(*sides, abs(window_top), abs(window_left)) > _MAX_SIDE:
        raise ValueError("a size is not between 1 and 2**24, or its window is farther away than that")
    if not (0 <= top < top + down <= height and 0 <= left < left + across <= width):
        raise ValueError("its box is empty or reaches outside its image")
    if not BILINEAR <= frame[12] <= NEAREST or not all(0 <= value <= 255 for value in frame[13:]):
        raise ValueError("its filter is unknown, or its fill is not between 0 and 255")


def _strides(row: np.void) -> tuple[int, int, int]:
    return int(row["stride"]), int(row["pixel_stride"] or row["channels"]), int(row["channel_stride"]) or 1


def _source(row: np.void, buffer: Bytes) -> Bytes:
    shape = row["height"], row["width"], row["channels"]
    return np.ndarray(shape, np.uint8, buffer, row["offset"], _strides(row))


def _edited(pixels: Bytes, kind: Kind, manner: Manner, values: list[float]) -> Bytes:
    from onecopy.transforms.imaging import color, geometry  # They import torchvision.

    if kind is Kind.REFRAME:
        _check_frame(pixels.shape[0], pixels.shape[1], frame := list(map(int, values)))
        return _framed(pixels, frame)
    if kind is Kind.ERASE:
        top, left, height, width, *fill = map(int, values[: 4 + pixels.shape[2]])
        pixels = pixels.copy()
        pixels[top : top + height, left : left + width] = fill
        return pixels
    apply = color.apply if kind < Kind.WARP else geometry.apply
    return apply(kind, manner, values, np.ascontiguousarray(pixels))


def _framed(pixels: Bytes, frame: Sequence[int]) -> Bytes:
    top, left, height, width = frame[:4]
    flip_x, flip_y, filter, *fill = frame[10:]
    pixels = _resized(pixels[top : top + height, left : left + width], (frame[4], frame[5]), filter)
    pixels = _window(pixels, frame[6:10], fill)
    if flip_x or flip_y:
        axis = -1 if flip_x and flip_y else 1 if flip_x else 0
        return np.asarray(cv2.flip(pixels, axis), np.uint8).reshape(pixels.shape)
    return pixels


def _resized(box: Bytes, size: tuple[int, int], filter: int) -> Bytes:
    height, width, channels = box.shape
    if size == (height, width):
        return box
    if filter == NEAREST:
        return box[nearest_inputs(height, size[0])].take(nearest_inputs(width, size[1]), 1)
    if filter == BILINEAR and size[0] >= height and size[1] >= width:
        # Where nothing shrinks, antialiasing changes nothing.
        return np.asarray(cv2.resize(box, size[::-1]), np.uint8).reshape(*size, channels)
    # A copy of our own: torch would make one on its thread pool, and warns of read-only arrays.
    # With `[None]` for the reshape, the stride of 0 would make torch answer in planes, a slow copy from here.
    batch = torch.from_numpy(np.array(box, order="C").reshape(1, *box.shape)).permute(0, 3, 1, 2)
    mode = "bilinear" if filter == BILINEAR else "bicubic"
    resized = torch.nn.functional.interpolate(batch, size, mode=mode, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _window(pixels: Bytes, box: Sequence[int], fill: Sequence[int]) -> Bytes:
    top, left, height, width = box
    part = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    down, across, channels = part.shape
    if (down, across) == (height, width):
        return part
    window = np.empty((height, width, channels), np.uint8)
    window.reshape(height, -1)[:] = np.tile(np.array(fill[:channels], np.uint8), width)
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
