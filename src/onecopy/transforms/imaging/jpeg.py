"""JPEGs as they are stored: the unchanged file, behind an index that lets a crop skip the other blocks.

csrc/jpeg_header.h gives the layout. A payload without an index is the bare file, of any format.
"""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer, Bytes
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.deferred import simplejpeg

_INDEX_MAGIC = b"\0onecopy"
_INDEX_HEADER = struct.Struct("<8sI")  # the magic, and the offset of the file
_START_OF_JPEG = b"\xff\xd8\xff"


def indexed(data: Buffer) -> list[Buffer]:
    """Return the parts of a file's payload. Only a flawless JPEG of the common kind gets an index."""
    index = extension.kernels.jpeg_index(data) if extension.kernels else b""
    return [index, data] if index else [data]


def file_of(payload: Bytes) -> Bytes:
    """Return a view of the file in a payload."""
    if len(payload) < _INDEX_HEADER.size:
        return payload
    magic, offset = _INDEX_HEADER.unpack_from(payload.data)
    return payload[offset:] if magic == _INDEX_MAGIC else payload


def size_of(payload: Bytes) -> tuple[int, int]:
    """Return the height and width of a gray or YCbCr JPEG, and zeros for anything else."""
    if extension.kernels:
        pair = np.array([0, len(payload)], np.int64)
        extension.kernels.jpeg_sizes(payload, pair)
        height, width = pair.tolist()
        if height:
            return height, width
    file = file_of(payload)
    if file[:3].tobytes() != _START_OF_JPEG:
        return 0, 0
    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(file)
    except (ValueError, KeyError):
        return 0, 0
    return (height, width) if colors in ("YCbCr", "Gray") else (0, 0)


def sizes(buffer: Bytes, offsets: NDArray[np.int64], nbytes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return `size_of` each payload in a buffer, as (n, 2). A length below 1 stands for no payload."""
    found = np.zeros((len(offsets), 2), np.int64)
    present = nbytes > 0
    if extension.kernels:
        found[:, 0], found[:, 1] = offsets * present, nbytes * present
        extension.kernels.jpeg_sizes(buffer, found)
    for position in np.flatnonzero(present & (found[:, 0] == 0)):
        found[position] = size_of(buffer[offsets[position] : offsets[position] + nbytes[position]])
    return found
