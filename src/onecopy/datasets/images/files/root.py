"""From the path in a row to the file that it means."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from onecopy.memory.segments.placement import Placement
from onecopy.storage.archives.archive import OnListed
from onecopy.storage.base import Storage
from onecopy.storage.folder import LocalFolder
from onecopy.storage.roots import open_storage
from onecopy.storage.urls import is_url

_MOST_REMEMBERED_FOLDERS = 1 << 14


class Root:
    """A dataset's storage, and how the paths in its rows lead into it.

    `locate` gives a file one name, whichever folder or list spells it. The working directory and the links
    on the way to the root are resolved once, so changing them later changes nothing that is read.
    """

    def __init__(self, path: str, workdir: str, *, local: bool, rows_are_relative: bool, name: str) -> None:
        """`path` is the root as given. Unless `rows_are_relative`, each row's path starts with it."""
        self.path = path
        self.workdir = workdir
        self.local = local
        self.rows_are_relative = rows_are_relative
        self.name = name
        self.placement = Placement()  # of an archive's index
        self.stamp = 0  # of an archive, unless this was loaded from a pickle
        absolute = os.path.join(workdir, path).rstrip("/")
        start = os.path.abspath(absolute or "/")
        if local and os.path.realpath(start) != name:  # `abspath` misreads a ".." that follows a link.
            start = name
        self.start = os.path.join(start if rows_are_relative else workdir, "")
        self._pinned = {"": ""} | dict.fromkeys([absolute, start.rstrip("/")] * local, name.rstrip("/"))
        self.forget_links()

    @classmethod
    def open(
        cls,
        path: str | bytes | os.PathLike[str],
        placement: Placement,
        *,
        rows_are_relative: bool,
        on_listed: OnListed | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Root:
        storage = open_storage(path, placement, on_listed, storage_options=storage_options)
        root = cls(
            storage.root,
            os.getcwd(),
            local=storage.local,
            rows_are_relative=rows_are_relative,
            name=storage.name,
        )
        root.storage, root.stamp = storage, storage.stamp
        return root

    @cached_property
    def storage(self) -> Storage:
        """A root that was unpickled opens it only now, since a checkpoint must load where the data is not."""
        return LocalFolder(self.name) if self.local else open_storage(self.name, self.placement)

    def arguments(self) -> dict[str, Any]:
        """Return what `from_arguments` takes, in built-in types."""
        names = ("path", "workdir", "local", "rows_are_relative", "name")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any], placement: Placement) -> Root:
        if arguments["local"]:
            real = os.path.realpath(os.path.join(arguments["workdir"], arguments["path"]))
            arguments = {**arguments, "name": real}
        root = cls(**arguments)
        root.placement = placement
        return root

    def locate(self, path: str) -> str:
        """Return the path to give the storage. A local one is absolute, with no link among its folders."""
        if "://" in path and is_url(path) and (self.local or self.rows_are_relative):
            return path
        if not self.local:
            return path.removeprefix("./" if self.rows_are_relative else os.path.join(self.path, ""))
        folder, _, name = self.absolute(path).rpartition("/")
        real = self._real_folders.get(folder)
        return f"{self._resolve(folder) if real is None else real}/{name}"

    def full_name(self, path: str) -> str:
        """Name a row's file for a key or a message, without credentials."""
        located = self.locate(path)
        return located if self.local and located[0] == "/" else self.storage.full_path(located)

    def absolute(self, path: str) -> str:
        """Join a local path to where it starts, and follow no link."""
        if path[:1] != "/":
            return self.start + path
        if self.rows_are_relative and self.path and not path.startswith(self.start):
            below = self.start + path.lstrip("/")
            if self._is_only_below(path, below):
                return below
        return path

    def spelled(self, path: str) -> str:
        """Return a row's whole path, for the user's code."""
        return self.absolute(path) if self.local and not is_url(path) else self.full_name(path)

    def for_loader(self, path: str) -> str:
        """Return a path for the user's `loader`: as the row spells it, while that leads to the same file."""
        if is_url(path) or not self.local:
            return self.locate(path)
        spelled, located = self.absolute(path), self.locate(path)
        if spelled == located or os.path.realpath(os.path.dirname(spelled)) == os.path.dirname(located):
            return spelled
        return located

    def forget_links(self) -> None:
        """Look again at the folders and links that are not on the way to the root."""
        self._real_folders = dict(self._pinned)
        self._existing_folders: dict[str, bool] = {}

    def _resolve(self, folder: str) -> str:
        """Like `os.path.realpath`, with one look at each folder for all the files in it."""
        if len(self._real_folders) > _MOST_REMEMBERED_FOLDERS:
            self._real_folders = dict(self._pinned)
        known, names = self._real_folders, []
        while (real := known.get(folder)) is None:
            folder, _, name = folder.rpartition("/")
            names.append(name)
        for name in reversed(names):
            folder, real = f"{folder}/{name}", f"{real}/{name}"
            if name in ("", ".", "..") or os.path.islink(real):
                real = os.path.realpath(real).rstrip("/")
            known[folder] = real
        return real

    def _is_only_below(self, path: str, below: str) -> bool:
        """Tell whether a path with a leading slash exists only under the root. Mostly its folder decides."""
        if not self._folder_exists(below):
            return False
        return not self._folder_exists(path) or (not os.path.lexists(path) and os.path.lexists(below))

    def _folder_exists(self, path: str) -> bool:
        folder = os.path.dirname(path)
        if (exists := self._existing_folders.get(folder)) is None:
            if len(self._existing_folders) > _MOST_REMEMBERED_FOLDERS:
                self._existing_folders = {}
            exists = self._existing_folders[folder] = os.path.isdir(folder)
        return exists
