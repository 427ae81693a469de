"""`onecopy.open`: from a path or URL to a file object."""

from __future__ import annotations

import builtins
import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from onecopy.errors import ArgumentError, MissingError, ReadOnlyError, UnsupportedError
from onecopy.identity.files import NOTHING, working_directory
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.readers import reading
from onecopy.readers.files.blocks import BLOCK_BYTES, NO_BYTES, CachedFile, block_store
from onecopy.readers.files.members import find_member
from onecopy.readers.files.versions import FileVersion, LocalVersion, RemoteVersion
from onecopy.storage.options import StorageOptions
from onecopy.storage.positioned_reader import PositionedReader
from onecopy.storage.remote import reaching
from onecopy.storage.roots import is_archive_name
from onecopy.storage.urls import Url, is_url, refuse_mangled_url, without_credentials
from onecopy.stored_names import public

_BUFFER_BYTES = 32 << 10
_GROWTH = 3  # A miss reads so many times as far ahead as the file has been read in order.
_PREFIXES = re.compile(r"(onecopy::|onecopy://)*(file://)?")


@public
def open(
    path: str | bytes | os.PathLike[str],
    mode: str = "rb",
    buffering: int = -1,
    *,
    storage_options: Mapping[str, Any] | None = None,
    **placement: Any,
) -> io.BufferedReader:
    """Open a read-only, seekable binary file whose blocks the machine holds once, for all ranks and workers.

    Only the blocks that are read, and some that follow them, are fetched. A file that has been rewritten is
    served new. One that changes while it is open raises `StorageError`.

    Args:
        path: A local path, a URL, or a member of a zip or tar at either, such as "data.tar/a/1.wav".
        mode: Only "rb". For text, wrap the file in `io.TextIOWrapper`.
        buffering: The size of the file object's own buffer, which is at least 32 KiB.
        storage_options: Arguments for a URL's fsspec file system, such as `{"anon": True}`.
        placement: `max_bytes`, `keep` and `directory`, for the one cache that all such files share.

    Example:
        >>> with onecopy.open("s3://bucket/scans.h5") as file, h5py.File(file) as scans:
        ...     patch = scans["volume"][10:20]
    """
    _check_mode(mode)
    if not isinstance(path, str | bytes | os.PathLike):
        raise UnsupportedError(f"cannot open a {type(path).__name__}.", remedy="Give a path or a URL.")
    path = _PREFIXES.sub("", os.fsdecode(path), count=1)
    name, options = without_credentials(path), StorageOptions.of(storage_options)
    store = block_store(_placement(placement))
    source, member = _find_url(Url(path, options), store) if is_url(path) else _find_path(path, store)
    file, start, length = CachedFile(source, store), 0, source.info.size
    if member:
        found = find_member(file, member, store)
        if isinstance(found, bytes):
            return io.BufferedReader(_Unpacked(name, found))
        start, length = found
    elif not length and not is_url(path):  # The files of /proc, too, claim to be empty.
        return builtins.open(source.name, "rb")
    return io.BufferedReader(_Blocks(name, file, start, length), max(buffering, _BUFFER_BYTES))


def _check_mode(mode: str) -> None:
    if isinstance(mode, str) and set(mode) & set("wax+"):
        raise ReadOnlyError(f"onecopy.open only reads, and mode is {mode!r}.", remedy="Use Python's open.")
    if mode not in ("rb", "br"):
        raise ArgumentError(
            f"onecopy.open gives binary files, and mode is {mode!r}.",
            remedy="Leave mode out. For text, wrap the file in io.TextIOWrapper.",
        )


def _placement(given: dict[str, Any]) -> Placement:
    """What is not given follows the `cache` or the `run` around this call."""
    around = reading.current.get()
    return Placement.of(**(vars(around.files.placement) if around else reading.placement_of_run) | given)


def _find_path(path: str, store: KeyedStore) -> tuple[FileVersion, str]:
    """Return the file that a path leads to or into, and the rest of the path."""
    if "\0" in path:
        raise ArgumentError(f"the path {path!r} holds a null character.")
    whole = os.path.expanduser(path)
    steps = (whole if whole.startswith("/") else working_directory() + whole).split("/")
    for depth in _depths(steps):
        source = LocalVersion("/".join(steps[:depth]), store)
        if source.found.stamp:
            return source, "/".join(steps[depth:])
    if path and source.found != NOTHING:
        raise ArgumentError(f"{path!r} is a folder, a pipe or a device.", remedy="Give a file's path.")
    refuse_mangled_url(path)
    raise MissingError(f"{path!r} does not exist, or is in a folder that you cannot enter.")


def _find_url(url: Url, store: KeyedStore) -> tuple[FileVersion, str]:
    start, rest = url.parts()
    steps = start.split("/")
    with reaching(url):
        for depth in _depths(steps)[:-1]:
            with suppress(IsADirectoryError, FileNotFoundError):
                archive, member = Url("/".join(steps[:depth]) + rest, url.options), "/".join(steps[depth:])
                return RemoteVersion(archive, store), unquote(member) if url.is_http else member
        with suppress(IsADirectoryError):
            return RemoteVersion(url, store), ""
    raise ArgumentError(f"{url} is a folder.", remedy="Give a file's URL.")


def _depths(steps: list[str]) -> list[int]:
    """Return after how many steps of a path a file may have been reached: at an archive, or at the end."""
    return [depth for depth in range(1, len(steps)) if is_archive_name(steps[depth - 1])] + [len(steps)]


class _Blocks(PositionedReader):
    """A file, or the part of an archive that is one member."""

    def __init__(self, name: str, file: CachedFile, start: int, length: int) -> None:
        super().__init__(name, length)
        self._file, self._start = file, start
        self._streak_start = self._streak_end = 0  # of the latest reads that have followed one another
        self._unstored_start, self._unstored = 0, NO_BYTES  # what was read ahead and found no room

    def _fill(self, out: memoryview) -> int:
        self._file.source.check()
        position = self._position
        if not self._streak_start <= position <= self._streak_end + BLOCK_BYTES:
            self._streak_start = position
        end = self._streak_end = position + len(out)
        ahead = min(_GROWTH * (position - self._streak_start), self._length - end)
        while out:
            if 0 <= (skipped := position - self._unstored_start) < len(self._unstored):
                count = len(part := self._unstored[skipped : skipped + len(out)])
                out[:count] = part.data
            else:
                count, self._unstored = self._file.read_into(self._start + position, out, ahead)
                self._unstored_start = position + count
            position, out = position + count, out[count:]
        return end - self._position

    def close(self) -> None:
        vars(self).pop("_file", None)  # Its descriptor goes with it.
        self._unstored = NO_BYTES
        super().close()


class _Unpacked(io.BytesIO):
    mode = "rb"

    def __init__(self, name: str, data: bytes) -> None:
        super().__init__(data)
        self.name = name

    def writable(self) -> bool:
        return False
