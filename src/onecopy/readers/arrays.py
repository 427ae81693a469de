"""The readers of arrays, sound and volumes.

Each function here gets the library's own, and then its arguments. It returns `NotImplemented`, or raises,
for a call that is the library's to answer.
"""

from __future__ import annotations

import gzip
import io
import math
import os
import sys
import zipfile
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from onecopy.readers.file_cache import MAX_FILE_BYTES
from onecopy.readers.reading import Reading
from onecopy.readers.results import Call, serve
from onecopy.readers.stored_file import find_file, map_stored, store_file
from onecopy.system.patches import Function

# These hold a header or data alone, and ITK reads the rest from a file beside them.
_HALVES = (".mhd", ".nhdr", ".hdr", ".hdr.gz", ".img", ".img.gz", ".par", ".rec", ".spr")
# OpenCV reads these from bytes just as from a path, if they are whole.
_ENDINGS = {b"\xff\xd8": b"\xff\xd9", b"\x89P": b"IEND\xaeB`\x82"}


def _library(name: str) -> bytes:
    return f"{name} {sys.modules[name].__version__}".encode()


def imread(reading: Reading, read: Function, filename: object, flags: int = 1, **more: object) -> Any:
    if more or not isinstance(filename, str | os.PathLike) or not isinstance(flags, int):
        return NotImplemented
    if (entry := reading.files.of_paths(_library("cv2"), [filename])) is None:
        return NotImplemented

    def decode(file: BinaryIO) -> Any:
        data = file.read()
        if data[:2] in _ENDINGS and data.endswith(_ENDINGS[data[:2]]):
            pixels = sys.modules["cv2"].imdecode(np.frombuffer(data, np.uint8), flags)
            return load() if pixels is None else pixels
        return load()

    load = partial(read, filename, flags)
    is_common = os.fspath(filename).lower().endswith((".jpg", ".jpeg", ".png"))
    return _serve_image(reading, Call("cv2.imread", entry, flags, load, decode if is_common else None))


def imdecode(reading: Reading, decode: Function, buf: object, flags: int) -> Any:
    if not isinstance(buf, np.ndarray) or buf.dtype != np.uint8 or not isinstance(flags, int):
        return NotImplemented
    is_line = buf.flags.c_contiguous and buf.ndim in (1, 2) and buf.size in buf.shape
    if not is_line or (entry := reading.of_bytes(_library("cv2"), buf.reshape(-1))) is None:
        return NotImplemented
    return _serve_image(reading, Call("cv2.imdecode", entry, flags, partial(decode, buf, flags)))


def decode_image(reading: Reading, decode: Function, *args: Any, **options: Any) -> Any:
    """Also serves `read_image`, whose first argument has another name."""
    torch, library = sys.modules["torch"], _library("torchvision")
    source, *rest = args or [options.pop("input" if "input" in options else "path")]

    def from_bytes(file: BinaryIO) -> Any:
        data = torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)
        return sys.modules["torchvision.io.image"].decode_image(data, *rest, **options)

    if is_path := not isinstance(source, torch.Tensor):
        entry = reading.files.of_paths(library, [str(source)])
    elif source.dtype == torch.uint8 and source.ndim == 1 and source.is_contiguous():
        entry = reading.of_bytes(library, source.numpy())
    else:
        entry = None
    if entry is None or torch.jit.is_tracing():
        return NotImplemented
    name, load = f"torchvision.io.{decode.__name__}", partial(decode, source, *rest, **options)
    return _serve_image(reading, Call(name, entry, (rest, options), load, from_bytes if is_path else None))


def _serve_image(reading: Reading, call: Call) -> Any:
    image = serve(reading, call)
    reading.count_original("decoded", call.reader, math.prod(sorted(getattr(image, "shape", ()))[-2:]))
    return image


def load_numpy(
    reading: Reading, load: Function, file: object, mmap_mode: object = None, *args: object, **options: object
) -> Any:
    """A mapped array is left alone, since the kernel holds that once already."""
    if mmap_mode is not None or (entry := reading.files.of_paths(_library("numpy"), [file])) is None:
        return NotImplemented
    if reading.is_being_written(entry):
        for form in entry, entry.as_file:
            reading.files.discard(form)
        return NotImplemented

    def from_source(source: object) -> Any:
        return load(source, None, *args, **options)

    from_path = partial(from_source, file)
    call = Call("np.load", entry, (args, options), from_path, from_source, file, _unpacked_zip, may_map=True)
    # Python objects come from a pickle, which runs the user's code.
    return serve(
        reading, call, is_whole=lambda array: type(array) is np.ndarray and not array.dtype.hasobject
    )


def _unpacked_zip(path: str) -> BinaryIO:
    """Open an `.npz` as if it had been saved without compression, and any other file as it is."""
    if path.endswith(".npz"):
        with suppress(Exception), zipfile.ZipFile(path) as packed:  # A damaged member may never be read.
            members = packed.infolist()
            if sum(member.file_size for member in members) <= MAX_FILE_BYTES // 2:
                with zipfile.ZipFile(unpacked := io.BytesIO(), "w") as out:
                    for member in members:
                        out.writestr(zipfile.ZipInfo(member.filename), packed.read(member))
                unpacked.seek(0)
                return unpacked
    return open(path, "rb")


def read_sound(reading: Reading, read: Function, file: Any, *args: Any, **options: Any) -> Any:
    """A part of a file is decoded from its stored bytes, since the next part will be another."""
    soundfile = sys.modules["soundfile"]
    options = dict(zip(("frames", "start", "stop", "dtype", "always_2d"), args), **options)
    library = _library("soundfile") + soundfile.__libsndfile_version__.encode()
    if len(args) > 5 or options.get("out") is not None:
        return NotImplemented
    is_whole = (options.get("frames", -1), options.get("start", 0), options.get("stop")) == (-1, 0, None)
    load = partial(read, file, **options)
    if type(file) is io.BytesIO:
        is_served = is_whole and not file.tell()
        if (entry := reading.of_bytes(library, file.getvalue()) if is_served else None) is None:
            return NotImplemented
        return serve(reading, Call("soundfile.read", entry, options, load))
    if (entry := reading.files.of_paths(library, [file])) is None:
        return NotImplemented
    call = Call("soundfile.read", entry, options, load, partial(read, **options), os.fspath(file))
    return serve(reading, call, is_whole=lambda _: is_whole)


def read_itk(reading: Reading, read: Function, fileName: Any, *args: object, **options: object) -> Any:
    paths = list(fileName) if type(fileName) in (list, tuple) else [fileName]
    entry = reading.files.of_paths(_library("SimpleITK"), paths)
    if entry is None or any(path.lower().endswith(_HALVES) for path, _ in entry.files):
        return NotImplemented
    arguments = type(fileName) in (list, tuple), args, options
    load = partial(read, fileName, *args, **options)
    return serve(reading, Call("SimpleITK.ReadImage", entry, arguments, load))


def choose_opener(reading: Reading, choose: Function, owner: object, fileish: Any) -> Any:
    """nibabel opens each file through here. Its images and their proxies then read the unpacked bytes."""
    real, names = choose(owner, fileish)
    unpack: Any = gzip.open if real is type(owner).gz_def[0] else real  # type: ignore[attr-defined]

    def opener(path: Any, *args: object, **options: object) -> Any:
        entry = reading.files.of_paths(b"nibabel", [path])
        if entry is None or (args[0] if args else options.get("mode")) != "rb":
            return real(path, *args, **options)
        opener, outcome = partial(unpack, mode="rb"), "hit"
        if (file := find_file(reading, entry, path, opener)) is None:
            try:
                is_stored = reading.admits(entry) and store_file(reading, entry, opener)
            except Exception:  # A cut file may still have a header.
                is_stored = False
            file, outcome = find_file(reading, entry, path, opener), "stored" if is_stored else "unstored"
        reading.count(outcome, "nibabel.load")
        return file or real(path, *args, **options)

    return opener, names


def map_volume(
    reading: Reading,
    read: Function,
    shape: tuple[int, ...],
    in_dtype: Any,
    infile: object,
    offset: int = 0,
    order: Any = "F",
    mmap: object = True,
) -> Any:
    """nibabel maps a plain file for copy on write, and this does so with one that `choose_opener` gave."""
    if mmap == "r+" or not shape or (data := map_stored(getattr(infile, "fobj", infile))) is None:
        return NotImplemented
    return np.ndarray(shape, in_dtype, data, offset, order=order)


def slice_volume(
    reading: Reading,
    read: Function,
    fileobj: object,
    sliceobj: Any,
    shape: tuple[int, ...],
    dtype: Any,
    offset: int = 0,
    order: Any = "C",
    *args: object,
    **options: object,
) -> Any:
    """nibabel would read each of a patch's thousands of rows by itself."""
    volume = map_volume(reading, read, shape, dtype, fileobj, offset, order)
    if volume is NotImplemented or sys.modules["nibabel.fileslice"].is_fancy(sliceobj):
        return NotImplemented
    return np.array(volume[sliceobj], order=order)[()]
