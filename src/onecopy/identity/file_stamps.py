"""Which file a text names, asked of the storage only when it may have changed.

1. The answers lie in a table that the machine shares, each stamped with the time at which it was asked.
2. A process accepts an answer if it has watched the file's folder since before then, and seen no change.
   So workers and ranks ask once between them, while a later job asks again.
3. The table is only a shortcut. When it is full, or a folder cannot be watched, every call asks the storage.
"""

from __future__ import annotations

import os
import struct
import time
from functools import cached_property
from weakref import WeakValueDictionary

from onecopy.identity import job
from onecopy.identity.file_changes import FileChanges, file_changes, ways_to_change
from onecopy.identity.files import NOTHING, NamedFile, look_at, path_digest
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import STAMPS_KIND, Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.memory.stores.keyed.index import KEY
from onecopy.memory.stores.log import HEAD_BYTES
from onecopy.system.processes import boot_id

# A `NamedFile`, and the length of the paths that a link leads through, which follow.
_ANSWER = struct.Struct("<16sQQqI")
_MOST_ABSENT = 256

# A thousand datasets may each wrap the same function.
_tables: WeakValueDictionary[tuple[str, str | None], KeyedStore] = WeakValueDictionary()


class FileStamps:
    def __init__(self, function: Identity, directory: str | None, *, sees_deletions: bool = False) -> None:
        """Without `sees_deletions`, a file that is gone counts as it last was."""
        self._sees_deletions = sees_deletions
        # A path means one thing only under one set of mounts, and a time only within one boot.
        key = fingerprint([_ANSWER.format, function.key, os.readlink("/proc/self/ns/mnt"), boot_id()])
        if (table := _tables.get((key, directory))) is None:
            table = KeyedStore.open(Identity(STAMPS_KIND, function.name, key), Placement(directory=directory))
        self.table = _tables[key, directory] = table
        self._absent: dict[str, int] = {}  # such as a mode that every call passes, as in "RGB"
        if not job.is_importing_parent():  # A spawned child gets its parent's watch only after its imports.
            self.poll()

    @cached_property
    def _changes(self) -> FileChanges:
        return file_changes()

    def poll(self) -> int:
        """Take note of the files that have been rewritten. Returns another number if there may be any."""
        changes = self._changes
        latest = changes.poll()
        return time.monotonic_ns() if changes.is_blind else latest

    def known(self, path: str, since_ns: int = 1) -> NamedFile | None:
        """Return what an absolute path named at the last `poll`, if that takes no look at the storage."""
        is_unchanged = self._changes.is_still_there if self._sees_deletions else self._changes.is_unchanged
        if (at := self._absent.get(path, 0)) >= since_ns and is_unchanged(path, at):
            return NOTHING
        # The table loses no record, so it is read in place, in half the time that `get` takes.
        _, asked_ns, word = self.table.index.find(*KEY.unpack(path_digest(path)))
        if (
            asked_ns < since_ns
            or not is_unchanged(path, asked_ns)
            or (record := self.table.log.view(word)) is None
        ):
            return None
        place, stamp, size, changed, length = _ANSWER.unpack_from(record, HEAD_BYTES)  # type: ignore[arg-type]
        if length:
            targets = os.fsdecode(record[HEAD_BYTES + _ANSWER.size :][:length].tobytes()).split("\0")
            if not all(is_unchanged(target, asked_ns) for target in targets):
                return None
        return tuple.__new__(NamedFile, (place, stamp, size, changed))

    def ask(self, path: str, expected: NamedFile | None = None) -> NamedFile:
        """Ask the storage, and tell the machine the answer unless it is the expected one."""
        paths = []
        for each in ways_to_change(path):
            paths.append(each)
            self._changes.watch(each)
        asked_ns = time.monotonic_ns()
        found = look_at(path)
        if found != NOTHING or paths[1:]:
            self._absent.pop(path, None)
        elif len(self._absent) < _MOST_ABSENT or path in self._absent:
            self._absent[path] = asked_ns
        if found != expected and all(self._changes.is_unchanged(each, asked_ns) for each in paths):
            targets = os.fsencode("\0".join(paths[1:]))
            self.table.put(path_digest(path), [_ANSWER.pack(*found, len(targets)), targets], asked_ns)
        return found

    def fresh(self, path: str, since_ns: int) -> NamedFile:
        """Return what the storage has said since some time."""
        return self.known(path, since_ns) or self.ask(path, self.known(path))

    def get(self, path: str) -> NamedFile:
        return self.known(path) or self.ask(path)
