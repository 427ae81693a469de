"""The file that a `loader` gets. Any loader takes a path, so a file that has none is copied for the call."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import unquote

from onecopy.datasets.images.files.table import FileTable, local_info
from onecopy.errors import OnecopyError
from onecopy.storage.base import MISSING, FileInfo
from onecopy.storage.urls import Url, is_url, without_credentials


class LoaderFiles:
    """Its paths are those that `Root.for_loader` gives."""

    def __init__(self, table: FileTable) -> None:
        self._table = table

    @property
    def is_stream(self) -> bool:
        """Whether only `warm` can read the files, as those of a compressed tar."""
        with suppress(OnecopyError):  # A checkpoint may be loaded away from its data.
            return not self._table.root.storage.random_access
        return False

    def is_copied(self, path: str) -> bool:
        return not self._table.root.local or (self._table.copies_urls and is_url(path))

    def info(self, path: str) -> FileInfo:
        if not self.is_copied(path):
            return local_info(path)
        with suppress(OSError, OnecopyError):
            return self._table.root.storage.stat(path)
        return MISSING

    @contextmanager
    def copy(self, path: str, listed: FileInfo | None = None) -> Iterator[tuple[str, FileInfo]]:
        """Give a temporary copy with the file's name and its folder's, which a loader may go by."""
        data, info = self._table.root.storage.read(path, listed, drop_pages=True)
        if is_url(path):
            url = Url(without_credentials(path))
            path = unquote(url.parts()[0]) if url.is_http else url.parts()[0]
        steps = [step for step in path.split("/") if step not in ("", ".", "..")]
        with tempfile.TemporaryDirectory(prefix="onecopy-") as folder:
            copy = os.path.join(folder, *steps[-2:])
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            data.tofile(copy)
            del data
            yield copy, info

    @contextmanager
    def reachable(self, path: str) -> Iterator[str]:
        """Give a path at which the loader finds a file."""
        if self.is_copied(path):
            with self.copy(path) as (copy, _):
                yield copy
        else:
            yield path

    @contextmanager
    def all_reachable(self, paths: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        """Do the same for several. One that cannot be copied gets a path that names nothing."""
        if not any(map(self.is_copied, paths)):
            yield paths
            return
        found = [os.path.join(os.devnull, "missing")] * len(paths)
        with ExitStack() as copies:
            with suppress(OnecopyError), (storage := self._table.root.storage).sequential_access():
                for at in storage.read_order(paths).tolist():
                    with suppress(OSError):
                        found[at] = copies.enter_context(self.reachable(paths[at]))
            yield tuple(found)
