"""Choosing the storage for a dataset's root."""

from __future__ import annotations

import os
import posixpath
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onecopy.errors import ArgumentError, MissingError
from onecopy.memory.segments.placement import Placement
from onecopy.storage import client
from onecopy.storage.archives.archive import SUFFIXES, Archive, OnListed
from onecopy.storage.archives.source import ArchiveFile, LocalFile, RemoteFile
from onecopy.storage.archives.tar import CompressedTar, Tar, decompressor_for, is_plain_tar
from onecopy.storage.archives.zip import Zip
from onecopy.storage.base import Storage
from onecopy.storage.folder import LocalFolder
from onecopy.storage.options import StorageOptions
from onecopy.storage.remote import RemoteFolder, reaching
from onecopy.storage.urls import Url, is_url, refuse_mangled_url


def open_storage(
    root: str | bytes | os.PathLike[str],
    placement: Placement | None = None,
    on_listed: OnListed | None = None,
    *,
    storage_options: StorageOptions | Mapping[str, Any] | None = None,
) -> Storage:
    """Open a folder, an archive, a folder in an archive (`data.tar/train`), or the URL of any of them.

    An archive's index goes where `placement` says. A tar's is kept with `keep`, as it costs a whole pass.
    If this process makes that pass over a plain, local tar, it calls `on_listed` for each member.
    `storage_options` serve the root, and the paths that are URLs of their own.
    """
    options = StorageOptions.of(storage_options)
    path = os.path.expanduser(os.fsdecode(root).removeprefix("file://"))
    placement, opened_at = placement or Placement(), time.monotonic()
    storage = (
        _open_url(Url(path, options), placement) if is_url(path) else _open_path(path, placement, on_listed)
    )
    storage.options, storage.opened_at = options, opened_at
    return storage


def _open_path(path: str, placement: Placement, on_listed: OnListed | None) -> Storage:
    if "\0" in path:
        raise ArgumentError(f"the root {path!r} holds a null character.")
    if os.path.isdir(path or "."):
        return LocalFolder(path)
    archive = whole = os.path.realpath(path)
    while not os.path.exists(archive):
        archive = os.path.dirname(archive)
    if not os.path.isfile(archive):
        refuse_mangled_url(path)
        raise MissingError(
            f"cannot list {path!r}: it is not a folder (No such file or directory).",
            remedy="Give the path or URL of a folder, a zip or a tar.",
        )
    return open_archive(path, LocalFile(archive), whole[len(archive) :], placement, on_listed)


def is_archive_name(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _open_url(url: Url, placement: Placement) -> Storage:
    start, rest = url.parts()
    steps = start.split("/")
    for depth in range(3, len(steps) + 1):
        if is_archive_name(steps[depth - 1]):
            archive = Url("/".join(steps[:depth]) + rest, url.options)
            with reaching(archive), suppress(IsADirectoryError):
                file = RemoteFile(archive, client.stat(archive))
                return open_archive(str(url), file, "/".join(steps[depth:]), placement)
    if not url.is_http:  # A web server need not answer for a folder.
        with reaching(url), suppress(IsADirectoryError):
            client.stat(url)
    return RemoteFolder(url)


def open_archive(
    root: str, file: ArchiveFile, inner: str, placement: Placement, on_listed: OnListed | None = None
) -> Archive:
    inner = posixpath.normpath(f"/{inner}").lstrip("/")
    placement = replace(placement, max_bytes=None)
    start = file.read(0, 512).tobytes()
    is_tar = is_plain_tar(start)
    if decompressor_for(start, file):
        return CompressedTar(root, file, inner, placement)
    if not is_tar and (start.startswith(b"PK") or file.name.lower().endswith(".zip")):
        return Zip(root, file, inner, replace(placement, keep=False))
    if is_tar or is_archive_name(file.name):
        return Tar(root, file, inner, placement, on_listed)
    raise MissingError(
        f"cannot list {root!r}: it is not a folder, a zip or a tar.",
        remedy="For a list of files, use onecopy.ImageList.",
    )
