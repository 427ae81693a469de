"""A sample as bytes: raw arrays, tensors and images first, then a pickle of what holds them.

    8 bytes: where the pickle starts | padding | raw data, each on a 32-byte boundary | pickle

The pickle calls `_array`, `_tensor`, `_image` and `_frames` by name, so their names and arguments are part of
the stored format. Torch and Pillow are imported only to rebuild a tensor or an image.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import UnsupportedError
from onecopy.memory.libc import Buffer, Bytes
from onecopy.stored_names import pickled_by_stored_name
from onecopy.system.patches import storing

if TYPE_CHECKING:
    import torch
    from PIL import Image

_ALIGNMENT = 32
CHUNK_BYTES = 1 << 20
_START = struct.Struct("<Q24x")
_FIRST_OFFSET = _START.size
# Pickled out of band, so that it stands for whatever buffer the reader supplies: the whole payload.
_PAYLOAD = pickle.PickleBuffer(bytearray())
_NUMPY_DTYPES = {
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}


@dataclass(slots=True)
class Pixels:
    """An RGB or gray PIL image, left as the (height, width, channels) bytes that it is stored as."""

    array: Bytes
    info: dict[Any, Any]


def encode(sample: object) -> list[Buffer]:
    """Return flat buffers which, joined, are the payload. They may be views of the sample."""
    text = io.BytesIO()
    pickler = _Pickler(text)
    pickler.dump(sample)
    return [_START.pack(pickler.offset), *pickler.parts, text.getvalue()]


def encode_sample(sample: object) -> list[Buffer]:
    try:
        return encode(sample)
    except Exception as error:
        raise UnsupportedError(
            f"the sample cannot be pickled ({error}).",
            remedy="Return arrays, tensors, images or plain values, and make the rest in transform=.",
        ) from error


def as_stored(sample: object) -> Any:
    """Return what a hit would give."""
    return decode(join(encode_sample(sample)))


def join(parts: list[Buffer]) -> Bytes:
    """Return a payload of the caller's own."""
    return np.frombuffer(bytearray().join(parts), np.uint8)  # type: ignore[arg-type]


def decode(payload: Bytes) -> Any:
    """Rebuild a sample. Its arrays and tensors are views of `payload`, which must be writable."""
    (start,) = _START.unpack_from(payload)  # type: ignore[arg-type]
    return pickle.loads(payload[start:], buffers=repeat(payload))  # type: ignore[arg-type]


def decode_to_pixels(payload: Bytes) -> Any:
    """Like `decode`, but a leading RGB or gray image comes as `Pixels`, which copies nothing."""
    return decode(payload.view(_PixelPayload))


def is_lazy(array: Bytes) -> bool:
    """Tell whether an array that is being unpickled comes through `decode_to_pixels`."""
    return type(array.base) is _PixelPayload


def is_plain_tensor(value: object) -> bool:
    """Tell whether a value is a CPU tensor that its elements, class and attributes describe in full."""
    module = sys.modules.get("torch")
    if module is None or not isinstance(value, module.Tensor):
        return False
    kind: Any = type(value)
    return bool(
        kind.__reduce_ex__ is module.Tensor.__reduce_ex__
        and kind.__torch_dispatch__ is module.Tensor.__torch_dispatch__
        and value.layout == module.strided
        and value.device.type == "cpu"
        and not (value.is_quantized or value.is_nested)
    )


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def array_bytes(array: NDArray[Any]) -> Bytes:
    """Return an array's own elements in C order, as flat bytes."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)


def array_chunks(array: NDArray[Any]) -> Iterator[Bytes]:
    """Yield `array_bytes` in pieces, so that a strided array is never copied whole."""
    return map(array_bytes, _pieces(np.asarray(array), array.itemsize))


def tensor_chunks(tensor: torch.Tensor) -> Iterator[Bytes]:
    """Yield `tensor_bytes` in pieces, from any device."""
    plain = tensor.detach().as_subclass(sys.modules["torch"].Tensor)
    return (tensor_bytes(piece.cpu()) for piece in _pieces(plain, plain.element_size()))


def _pieces(values: Any, itemsize: int) -> Iterator[Any]:
    """Cut an array or tensor into views that follow each other in C order."""
    nbytes = itemsize * math.prod(values.shape)
    if nbytes <= CHUNK_BYTES or not values.ndim:
        yield values
    elif step := CHUNK_BYTES * len(values) // nbytes:
        yield from (values[start : start + step] for start in range(0, len(values), step))
    else:
        for row in range(len(values)):
            yield from _pieces(values[row, ...], itemsize)


def tensor_bytes(tensor: torch.Tensor) -> Bytes:
    import torch

    flat = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().contiguous()
    # A dimension of size 1 may have any stride, which a view as bytes refuses.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


class _PixelPayload(np.ndarray[Any, np.dtype[np.uint8]]):
    pass


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5, buffer_callback=lambda buffer: buffer is not _PAYLOAD)
        self.parts: list[Buffer] = []
        self.offset = _FIRST_OFFSET

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            plain = value.dtype.kind in "biufc" and value.dtype.metadata is None
            dtype = value.dtype.str if plain else value.dtype
            return _array, (_PAYLOAD, self._place(array_bytes(value)), dtype, value.shape)
        if is_plain_tensor(value):
            dtype = str(value.dtype).removeprefix("torch.")
            arguments = (_PAYLOAD, self._place(tensor_bytes(value)), dtype, tuple(value.shape))
            if type(value) is not sys.modules["torch"].Tensor or value.requires_grad or vars(value):
                return _tensor, (*arguments, (type(value), value.requires_grad, vars(value)))
            return _tensor, arguments
        if is_image(value):
            if (file := _file_of_frames(value)) is not None:
                return _frames, (np.frombuffer(file, np.uint8), value.tell())
            data = value.tobytes()
            palette = value.palette and (value.getpalette(value.palette.mode), value.palette.mode)
            return _image, (_PAYLOAD, self._place(data), value.mode, value.size, palette, value.info)
        return NotImplemented

    def _place(self, data: Buffer) -> int:
        offset, padding = self.offset, -len(data) % _ALIGNMENT
        self.parts += [data, bytes(padding)]
        self.offset += len(data) + padding
        return offset


def _file_of_frames(image: Any) -> bytes | None:
    """Return the file behind an image with several frames, unless it is closed or the image is edited."""
    with suppress(AttributeError, OSError, ValueError):
        if image.format and image.is_animated:
            if stream := image.fp or getattr(image, "_fp", None):  # Pillow keeps it there between frames.
                position = stream.tell()
                stream.seek(0)
                file: bytes = stream.read()
                stream.seek(position)
            else:
                file = Path(image.filename).read_bytes()
            if image.tile or _frames(file, image.tell()).tobytes() == image.tobytes():
                return file
    return None


@pickled_by_stored_name
def _frames(file: Buffer, frame: int) -> Image.Image:
    from PIL import Image

    with storing():  # These bytes are cached already.
        image = Image.open(io.BytesIO(file))  # type: ignore[arg-type]
    image.seek(frame)
    return image


@pickled_by_stored_name
def _array(payload: Bytes, offset: int, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, payload, offset)


@pickled_by_stored_name
def _tensor(
    payload: Bytes,
    offset: int,
    dtype: str,
    shape: tuple[int, ...],
    extras: tuple[type[torch.Tensor], bool, dict[str, Any]] | None = None,
) -> torch.Tensor:
    import torch

    if dtype in _NUMPY_DTYPES:
        tensor = torch.from_numpy(np.ndarray(shape, dtype, payload, offset))
    elif 0 in shape:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    else:
        kind = getattr(torch, dtype)
        tensor = torch.from_numpy(np.ndarray(shape, f"i{kind.itemsize}", payload, offset)).view(kind)
    if extras is not None:
        subclass, requires_grad, attributes = extras
        tensor = tensor.as_subclass(subclass)
        tensor.requires_grad = requires_grad
        vars(tensor).update(attributes)
    return tensor


@pickled_by_stored_name
def _image(
    payload: Bytes,
    offset: int,
    mode: str,
    size: tuple[int, int],
    palette: tuple[list[int], str] | None,
    info: dict[Any, Any],
) -> Image.Image | Pixels:
    if type(payload) is _PixelPayload and offset == _FIRST_OFFSET and mode in ("RGB", "L"):
        return Pixels(np.ndarray((size[1], size[0], len(mode)), np.uint8, payload, offset), info)
    from PIL import Image

    image = Image.frombytes(mode, size, payload[offset:].data)
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image
