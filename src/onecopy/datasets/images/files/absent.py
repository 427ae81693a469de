"""Refusing a list whose paths lead nowhere, with the likely cause."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from torchvision.datasets.folder import IMG_EXTENSIONS

from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import FileTable
from onecopy.errors import MissingError, OnecopyError, PassOption, StorageError
from onecopy.identity.probes import probe_indices
from onecopy.storage.urls import is_url

_MOST_FOLDERS_TRIED = 32
_MOST_ZEROS_TRIED = 12
_SUFFIXES = (*IMG_EXTENSIONS, ".JPEG", ".JPG", ".PNG")


def refusal(files: FileTable) -> OnecopyError | None:
    """Look at up to 8 files, and return the error to raise if none of them is there."""
    slots, fault = probe_indices(len(files.paths)), None
    for slot in slots:
        try:
            _look_at(files.root, files.paths[slot])
            return None
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            pass
        except OSError as error:
            fault = StorageError(
                f"cannot read {files.full_path(slot)!r}, or the others that were tried: "
                f"{str(error).rstrip('.')}.",
                remedy="Check the storage, and your rights to it.",
            )
            if isinstance(error, TimeoutError):
                break
    if fault or not slots:
        return fault
    return MissingError(
        f"none of the list's files that were looked at ({len(slots)}) exists. "
        f"The first is {files.full_path(0)!r}.",
        remedy=next(_remedies(files)),
    )


def _look_at(root: Root, path: str) -> None:
    """Raise unless a path names a file."""
    root.storage.stat(location := root.locate(path))
    if root.local and os.path.isdir(location):
        raise IsADirectoryError(location)


def _remedies(files: FileTable) -> Iterator[str | PassOption]:
    root, (path, label) = files.root, files.rows[0]

    def exists(candidate: str) -> bool:
        with suppress(OSError, ValueError, OnecopyError):
            _look_at(root, candidate)
            return True
        return False

    if is_url(path):
        yield "Check the URLs in the list."
    for suffix in _SUFFIXES:
        if exists(path + suffix):
            yield PassOption("suffix", files.suffix + suffix, "since the list leaves the extension out")
    if files.suffix and exists(f"{path.removesuffix(files.suffix)}.{files.suffix}"):
        yield PassOption("suffix", f".{files.suffix}", "with its dot")
    if files.suffix and exists(path.removesuffix(files.suffix)):
        yield "The paths are whole without it, so leave suffix out."
    if (stem := path.removesuffix(files.suffix)).isdecimal() and any(
        exists("0" * zeros + stem + files.suffix) for zeros in range(1, _MOST_ZEROS_TRIED + 1)
    ):
        yield "The ids have lost their leading zeros. Read them as text, as pandas does with dtype=str."
    if isinstance(label, str) and exists(label + files.suffix):
        yield "The labels name files, so pass path_column and label_column to tell the columns apart."
    if "\\" in path and exists(path.replace("\\", "/")):
        yield "The paths have the backslashes of Windows. Replace them with slashes."
    with suppress(OnecopyError):
        for folder in root.storage.folders()[:_MOST_FOLDERS_TRIED]:
            if folder == str(label) and exists(f"{folder}/{path}"):
                yield "Each file lies in the folder of its label. Put that in the paths, or use ImageFolder."
            if exists(f"{folder}/{path.lstrip('/')}"):
                yield PassOption("root", os.path.join(root.path, folder), "since the paths start there")
    steps = path.lstrip("/").split("/")
    for depth in range(1, len(steps)):
        if exists("/".join(steps[depth:])):
            extra = "/".join(steps[:depth])
            yield f"The root holds it without the leading {extra!r}. Shorten the root or the paths."
    start = "Check root," if root.path else "Pass root=, the folder"
    yield f"{start} where the paths start. Also see suffix=, if they lack an extension, and path_column=."
