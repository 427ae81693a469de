"""The C extension, built from csrc/. Call it through the modules beside this one."""

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer

def render(
    rows: NDArray[np.void] | bytes,
    sources: tuple[Buffer, ...],
    out: NDArray[np.generic],
    channels_last: bool,
    floats: bytes | None,
    bypass_cache: bool = False,
    edits: NDArray[np.void] | bytes = b"",
    quantiles: NDArray[np.float32] | bytes = b"",
    /,
) -> list[int]:
    """Render a table without the GIL. Return the positions of the encoded rows that it could not decode."""

def repack(source: Buffer, target: Buffer, /) -> None:
    """Copy contiguous RGB pixels into Pillow's layout of 4 bytes, or back. The sizes tell which."""

def jpeg_index(file: Buffer, /) -> bytes:
    """Return the index to store before a file, or nothing unless it is a flawless JPEG of the common kind."""

def jpeg_sizes(source: Buffer, pairs: NDArray[np.int64], /) -> None:
    """Replace each (offset, length) by the (height, width) of a JPEG of the common kind, or by zeros."""

def use_portable(flag: bool, /) -> None:
    """Choose between the kernels in plain C and the best ones for this CPU."""

def match_pillow(major_version: int, /) -> None:
    """Order the two passes of a resize as that release of Pillow does, which decides the last bit."""

def instruction_set() -> str:
    """Return the name of the kernels in use: "AVX2" or "portable", which is plain C."""
