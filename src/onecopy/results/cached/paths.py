"""Where a source's paths lead, and whether the files that its settings name are as they were."""

from __future__ import annotations

import os
from collections.abc import Iterable

from onecopy.identity.files import NamedFile, could_be_path, look_at, path_digest, working_directory
from onecopy.identity.guard import moved_among
from onecopy.identity.hashing import fingerprint
from onecopy.memory.libc import closing_fd
from onecopy.system import inotify

_MOST_LINKS = 8  # Each costs every miss a look at the storage.
_MOST_FILES = 128


def files_named(texts: Iterable[str]) -> dict[str, NamedFile]:
    """Look at each regular file that some texts name."""
    found = ((text, look_at(os.path.abspath(text))) for text in texts if could_be_path(text))
    return dict([(text, file) for text, file in found if file.stamp][:_MOST_FILES])


class ReadWatch:
    """A context that tells which of some files are read inside it, by any code and in any process."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.may_have_been_read = set(paths)

    def __enter__(self) -> ReadWatch:
        paths = self.may_have_been_read
        self._fd, mask = inotify.start() if paths else -1, inotify.ACCESSED | inotify.ONCE
        self._watches = {path: inotify.add_watch(self._fd, path, mask) for path in paths}
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd >= 0:
            with closing_fd(self._fd):
                read = {watch for watch, _, _ in inotify.events(self._fd)}
            self.may_have_been_read -= {
                path for path, watch in self._watches.items() if watch >= 0 and watch not in read
            }


class Paths:
    def __init__(self, real_paths: dict[str, str], texts: Iterable[str]) -> None:
        """`texts` may name files whose contents count."""
        self._texts = [text for text in texts if text in real_paths]
        self._files = files_named(self._texts)
        linked = (text for text, real in real_paths.items() if os.path.abspath(text) != real)
        self._links = {text: path_digest(real_paths[text]) for text in sorted(linked, key=len)[:_MOST_LINKS]}
        self._directory = working_directory()

    @property
    def stamp(self) -> int:
        """A digest of the files' sizes and times, or 0 if there are none."""
        stamps = sorted({file.stamp for file in self._files.values()})
        return int(fingerprint(stamps)[:15], 16) if stamps else 0

    @property
    def exact_stamp(self) -> str:
        return fingerprint(sorted((file.stamp, file.changed) for file in self._files.values()))

    def moved(self) -> str | None:
        """Name what leads elsewhere since the last call."""
        if (directory := working_directory()) != self._directory:
            self._directory = directory
            return "the working directory"
        if (link := moved_among(self._links)) is not None:
            self._links[link] = path_digest(os.path.realpath(link))
        return link and f"the link {link!r}"

    def rewritten(self) -> str | None:
        """Name a file that has changed since the last call. One that is gone has not."""
        before, self._files = self._files, self._files | files_named(self._texts)
        return next(
            (f"the file {text!r}" for text, file in self._files.items() if file != before.get(text)), None
        )
