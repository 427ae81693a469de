"""Telling whether two datasets' loaders are the same, so that they may share their samples.

A store's header notes what the loader that made it gave for a few files, and a digest of its code and
settings. Another dataset may list other files, so it loads the noted ones.
"""

from __future__ import annotations

import json
import os
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.options import FileLoader
from onecopy.datasets.images.own_loader.files import LoaderFiles
from onecopy.errors import RandomSourceError
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import DrawWatch
from onecopy.identity.evidence import Evidence, warn_of_no_sharing
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.large_values import without_limits
from onecopy.identity.probes import digest_of, probe_indices
from onecopy.identity.scope import Scope
from onecopy.memory.segments.header import FORMAT_VERSION, Identity
from onecopy.memory.segments.segment import Segment
from onecopy.storage.base import MISSING
from onecopy.storage.urls import without_credentials
from onecopy.system.forking import Lost, map_in_child
from onecopy.system.patches import storing, unhooked

_MOST_NOTE_CHARACTERS = 6000


class _Trial(NamedTuple):
    digests: list[str | None]  # None where a load failed
    is_random: bool = False


class LoaderProbes:
    def __init__(self, files: FileTable, loader: FileLoader, scope: Scope | None = None) -> None:
        self.loader = loader
        self.scope = scope or Scope(is_shared=False)  # for a store that the machine does not share
        self._files, self._files_digest = LoaderFiles(files), files.digest
        self._trials: dict[tuple[str, ...], _Trial] = {}
        self._own = tuple(files.root.for_loader(files.paths[row]) for row in probe_indices(len(files.paths)))

    @property
    def key(self) -> object:
        """What is known of the loader without calling it."""
        return qualified_name(self.loader), getattr(unhooked(self.loader), "__code__", None)

    def digests(self) -> list[str | None]:
        """Return a digest for each of the dataset's own probes, or None where the load failed."""
        return self._trial(self._own).digests

    @cached_property
    def dependencies(self) -> Dependencies:
        return Dependencies(self.loader)

    @cached_property
    def evidence(self) -> Evidence:
        found = Evidence.of(self.dependencies)
        return found._replace(code=os.urandom(16).hex()) if found.opaque else found

    def of_call(self, identity: Identity) -> Identity:
        """Turn the identity of the machine's store into one on which the matching calls of a job agree."""
        key, probes = fingerprint([identity.key, self._own]), tuple(self.digests())
        return replace(identity, key=key, probes=probes, evidence=self.evidence.digest, note=self.note())

    def note(self) -> str:
        """Return what a new store notes of the loader."""
        trial = self._trial(self._own)
        if self.evidence.opaque:
            warn_of_no_sharing("loader=", self.evidence.opaque)
        files = [
            (without_credentials(path), self._files.info(path).stamp, digest)
            for path, digest in zip(self._own, trial.digests)
        ]
        while len(json.dumps(files)) > _MOST_NOTE_CHARACTERS:
            files.pop()
        return json.dumps({"evidence": self.evidence.digest, "rows": self._files_digest, "files": files})

    def agree_with(self, store: Segment) -> bool | None:
        """Tell whether the loader is the one that was noted. None means that every noted file has changed."""
        note = store.identity.note
        theirs = json.loads(note)
        if not knows_loader(note):
            return theirs["rows"] == self._files_digest and not any(self.digests())
        with_credentials = {without_credentials(path): path for path in self._own}
        noted = {
            with_credentials.get(path, path): digest
            for path, stamp, digest in theirs["files"]
            if digest and self._files.info(path).stamp == stamp
        }
        if not noted:  # If no file is there at all, a checkpoint is being loaded away from its data.
            return all(self._files.info(path) == MISSING for path in self._own) or None
        paths = self._own if noted.keys() <= set(self._own) else tuple(noted)
        ours, is_older = self._trial(paths), store.identity.format_version < FORMAT_VERSION
        if is_older and not set(noted.values()) <= set(ours.digests):  # Its samples may be very large.
            with without_limits():
                ours = self._try_anew(paths)
        digests = dict(zip(paths, ours.digests))
        # One failed read must not make a second cache.
        compared = [digests[path] == digest for path, digest in noted.items() if digests[path]]
        if compared and is_older:
            from onecopy.migrations import kept_loaders

            if not (all(compared) or kept_loaders.rounds_anew(self.loader, paths)):
                return False
            digest = None if self.evidence.opaque else self.evidence.digest
            return kept_loaders.is_same(self.loader, paths, theirs["evidence"], digest, store)
        return bool(compared and all(compared) and self.evidence.digest == theirs["evidence"])

    def _trial(self, paths: tuple[str, ...]) -> _Trial:
        if paths not in self._trials:
            self._trials[paths] = self._try_anew(paths)
        if self._trials[paths].is_random:
            raise RandomSourceError(
                "loader= draws random numbers, or gives different results for one file, so a cache would "
                "show the same draw in every epoch.",
                remedy="Move the random steps to transform=.",
            )
        return self._trials[paths]

    def _try_anew(self, paths: tuple[str, ...]) -> _Trial:
        with self._files.all_reachable(paths) as reachable:
            # In a child, so that what the loader opens never reaches a worker.
            (answer,) = map_in_child(partial(_try, self.loader), [reachable])
            if isinstance(answer, Lost):
                return _Trial([None] * len(paths))
            if isinstance(answer, _Trial) and any(answer.digests):
                return answer
            return _try(self.loader, reachable)  # It may need this process's GPU or connections.


def knows_loader(note: str) -> bool:
    """Tell whether any of the noted loads worked. If none did, nothing tells that loader from another."""
    return any(digest for _, _, digest in json.loads(note)["files"])


@storing()
def _try(loader: FileLoader, paths: tuple[str, ...]) -> _Trial:
    draws = DrawWatch(loader)
    drawn: list[str | None] = []

    def watched(path: str) -> object:
        call = draws.call(loader, path)
        drawn.append(call.drew)
        return call.result

    with PrivateGenerators(loader).restored():
        digests = [digest_of(loader, path) for path in paths]
        pairs = [(first, digest_of(watched, path)) for first, path in zip(digests, paths) if first]
    is_random = any(drawn) or any(second not in (first, None) for first, second in pairs)
    return _Trial(digests, is_random)
