"""The part of a call's key that is the same for all calls on one instance, and keeping it up to date."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from onecopy.attributes import is_a
from onecopy.identity import passes
from onecopy.identity.arguments import plain
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import code_of
from onecopy.identity.evidence import opaque_among
from onecopy.identity.files import NOTHING, Look, NamedFile, could_be_path, named_by, working_directory
from onecopy.identity.guard import Guard
from onecopy.identity.values import WatchedValue
from onecopy.results.memoized.editions import History
from onecopy.results.memoized.effects import Effects

_MOST_TEXTS = 128


class Context:
    """A function's code, the values that it reads, and the files and folders that those name."""

    def __init__(
        self, found: Dependencies, instance: object, history: History, *, allow_random: bool
    ) -> None:
        self.history, self.effects = history, Effects(found)
        self._kind, self._turn = type(instance), passes.turn
        self._values, self._digest = found.values, found.digest.encode()
        self._functions, self._allow_random = found.functions, allow_random
        self._texts = list(filter(could_be_path, found.texts))[:_MOST_TEXTS]
        self._directory = working_directory()
        self._is_relative = not all(map(os.path.isabs, self._texts))
        # A snapshot covers only the first layers of a large model.
        self._weights = [weight for each in self._values if each.expires for weight in _weights(each.value)]
        self._writes = self._weights and _write_counts(self._weights)
        self.gather()
        self.opaque = opaque_among(self._values)
        self.has_run = False  # whether a call has shown which of the files it writes
        self.files: dict[str, NamedFile] = {}
        self.polled = -1  # what `FileStamps.poll` gave before the files were looked at
        self.key, self.stamp, self.changed = b"", 0, 0  # `stamp` is of sizes and mtimes, `changed` of ctimes.
        self.edition = self.hit_edition = self.stored_edition = b""

    @cached_property
    def guard(self) -> Guard:
        held = [value.value for value in self._values]
        steps = [code for each in PrivateGenerators(*held).definitions.values() for code in code_of(each)]
        return Guard([*self._functions, *steps], held, allow_random=self._allow_random)

    @property
    def is_thread_safe(self) -> bool:
        """Whether it reads only plain data, and no object that may have a position or a buffer."""
        return not any(value.holds_objects for value in self._values)

    def look_at_files(self, look: Look, ignored: Collection[str]) -> None:
        files: dict[str, NamedFile] = {}
        for text in self._texts:
            if (path := os.path.join(self._directory, text)) not in ignored:
                files.update(named_by(text, path, look))
        present = [found for found in files.values() if found != NOTHING]
        self.files = files
        self.key = xxh3_128_digest(b"".join([self._digest, *(found.place for found in present)]))
        self.stamp = xxh3_64_intdigest(repr([found.stamp for found in present]).encode())
        self.changed = sum(found.changed for found in present)
        self.edition = xxh3_64_digest(b"%s %d %d" % (self.key, self.stamp, self.changed))

    def is_current(self, instance: object) -> bool:
        for value in self._values:
            if not value.is_intact(instance):
                return False
        if self._is_relative and self._directory != working_directory():
            return False
        return type(instance) is self._kind and (not self._expires or self._is_recent())

    def selected_rows(self, arguments: Iterable[object], texts: list[str]) -> list[object]:
        """Return the rows that arguments may select, as `self.paths[index]`. Add their text to `texts`."""
        found = []
        for argument in arguments:
            for read_row in self.rows if isinstance(argument, int | str | np.integer) else ():
                try:
                    if (row := read_row(argument)) is not None:  # None is a place for the user's own cache.
                        found.append(plain(row, texts, [], strict=False))
                except (LookupError, TypeError, OverflowError):
                    pass
        return found

    def changed_by_call(self, instance: object) -> str | None:
        """After a call, name a value that has changed in a way that could bear on results."""
        changed = (each for each in self._values if not each.is_intact(instance))
        return next((each.label for each in changed if not each.accept_own_change(instance)), None)

    def gather(self) -> None:
        """Take note of the tables anew, since a call may have changed one."""
        self.rows = [row for value in self._values for row in value.rows]
        self._expires = min((value.expires for value in self._values if value.expires), default=None)

    def _is_recent(self) -> bool:
        """Large values are hashed anew in each pass and process, and now and then in between."""
        return self._is_same_turn() and time.monotonic() < (self._expires or 0)

    def _is_same_turn(self) -> bool:
        """Tell whether no pass has begun, and no optimizer has taken a step."""
        return self._turn is passes.turn and (
            not self._weights or self._writes == _write_counts(self._weights)
        )

    def still_valid(self, instance: object) -> list[WatchedValue]:
        now = time.monotonic() if self._is_same_turn() else float("inf")
        return [
            value
            for value in self._values
            if value.is_intact(instance) and (not value.expires or now < value.expires)
        ]


def _weights(value: Any) -> list[Any]:
    is_model = (torch := sys.modules.get("torch")) and is_a(value, torch.nn.Module)
    return [*value.parameters(), *value.buffers()] if is_model else []


def _write_counts(weights: list[Any]) -> list[int]:
    from onecopy.system.torch_internals import write_count

    return list(map(write_count, weights))
