"""The files that a function appends to itself. They have no bearing on results, so no key counts them."""

from __future__ import annotations

import marshal
import os

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.identity.files import NamedFile
from onecopy.memory.stores.keyed import KeyedStore

LOGS_KEY = xxh3_128_digest(b"logs")  # of their list, which lies among the results


class Logs:
    def __init__(self, store: KeyedStore) -> None:
        self._store = store
        self.paths: set[str] = set()

    def read(self) -> set[str]:
        """Learn of those that other processes have found."""
        if (data := self._store.get(LOGS_KEY)) is not None:
            self.paths = self.paths.union(marshal.loads(data.tobytes()))
        return self.paths

    def find(self, of_context: dict[str, NamedFile], of_arguments: dict[str, NamedFile]) -> bool:
        """After a call that has written something, add the files that are longer. Tell whether any is."""
        grown = {path for path, before in (of_context | of_arguments).items() if _size(path) > before.size}
        # A file that a call makes of its own argument, as by a download, is its data.
        logs = {
            path for path in grown if path in of_context or of_arguments[path].stamp or len(of_arguments) > 1
        }
        if logs:
            self.paths = self.read() | logs
            data = marshal.dumps(sorted(self.paths), 2)
            self._store.put(LOGS_KEY, [data], xxh3_64_intdigest(data) or 1)
        return bool(logs)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path) if os.path.isfile(path) else 0
    except OSError:
        return 0
