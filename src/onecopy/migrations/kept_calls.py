"""Finding what `memoize` kept in format 2.

A record holds no arguments, so it cannot be given today's key ahead of its call. The store stays in use, and
a call that finds nothing under today's key looks under the old one. That key missed some of what decides a
result, so each old context belongs to the first of today's contexts that finds a record in it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

from xxhash import xxh3_128_digest

from onecopy.identity.files import Look
from onecopy.identity.hashing import fingerprint
from onecopy.memory.libc import birth_ns
from onecopy.memory.segments.header import FORMAT_VERSION, Identity
from onecopy.memory.segments.segment import BUILD_BYTE
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.migrations.format_2.dependencies import Dependencies
from onecopy.migrations.format_2.readings import Reading, Readings
from onecopy.results.memoized.call_cache import Address, Args, CallCache, Files, Kwargs
from onecopy.results.memoized.context import Context
from onecopy.results.memoized.contexts import Contexts
from onecopy.results.memoized.memoize import Memoized
from onecopy.results.memoized.options import MemoizeOptions
from onecopy.storage.roots import is_archive_name

_CLAIMS = xxh3_128_digest(b"claims")  # the key of an entry whose stamp is the number of claims


def identity_of(function: Callable[..., object], options: MemoizeOptions) -> Identity | None:
    for reading in Readings():
        with reading.applied():
            old = options.identity(function, Dependencies)
        if (store := KeyedStore.find(old, options.placement)) is not None:
            with closing(store):
                if store.segment.identity.format_version < FORMAT_VERSION:
                    return old
    return None


def restore(function: Callable[..., Any], saved: dict[str, Any], store: KeyedStore) -> Memoized[Any]:
    """Load the pickle of a memoized function."""
    identity = store.segment.identity
    options = MemoizeOptions(
        identity.version, saved["placement"], saved["images"], bool(saved["allow_random"])
    )
    return Memoized(function, options, identity)


def _noting(look: Look, files: Files) -> Look:
    return lambda path: files.setdefault(path, look(path))


class _OldContexts(Contexts):
    _analyse = Dependencies

    def of_arguments(self, code: list[object]) -> dict[object, Context]:
        return {}


class TakenOverCalls(CallCache):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arguments, self._readings = arguments, Readings("after use", "before use")
        self._old: dict[Reading, CallCache] = {}

    def _old_cache(self, reading: Reading) -> CallCache:
        if reading not in self._old:
            old = CallCache(*self._arguments)
            old.contexts = _OldContexts(self.function, self.store, self.stamps, self.options.allow_random)
            self._old[reading] = old
        return self._old[reading]

    def count(self) -> int:
        claims = self.store.stamp(_CLAIMS)
        return super().count() - (0 if claims is None else claims + 1)

    def _find(self, context: Context, instance: object, args: Args, kwargs: Kwargs, look: Look) -> Address:
        files: Files = {}
        old_files: Files = {}
        key, _, _, in_arguments = address = self._locate(
            context, instance, args, kwargs, _noting(look, files)
        )
        if self.store.has(key):
            return address
        for reading in self._readings:
            old = self._old_cache(reading)
            with reading.applied():
                old_context = old.contexts.current(instance)
                old_key, stamp, old_stamp, _ = old._locate(
                    old_context, instance, args, kwargs, _noting(look, old_files)
                )
            if (stored := self.store.stamp(old_key)) is not None:
                break
        else:
            return address
        archives = {
            path: file
            for path, file in (context.files | files).items()
            if file.stamp and is_archive_name(path) and path not in old_context.files | old_files
        }
        # Old keys missed a member's archive, so it must not have changed since the store was made.
        if any(file.changed >= birth_ns(self.store.segment.fd) for file in archives.values()):
            self.store.remove(old_key)  # A copy of the store would be younger.
            return address
        code = fingerprint([getattr(each, "kind", each) for each in in_arguments]) if in_arguments else ""
        # Of the files that only today's context names, any change ends the claim.
        contexts = (context, *in_arguments.values())
        stamps = [
            file.stamp
            for each in contexts
            for path, file in each.files.items()
            if path not in old_context.files
        ]
        ours = xxh3_128_digest(repr([[each.key for each in contexts], list(filter(None, stamps))]).encode())
        if not self._claim(xxh3_128_digest(b"claim" + old_context.key + code.encode()), ours):
            return address
        places = b"".join(file.place for file in archives.values())  # A link may lead to another one later.
        if places and not self._claim(xxh3_128_digest(b"claim" + old_key), places):
            return address
        if stored not in (stamp, old_stamp):  # Its file has changed. A new result gets today's key.
            self.store.remove(old_key)
        return old_key, stamp, old_stamp, in_arguments

    def _claim(self, key: bytes, ours: bytes) -> bool:
        if not self.store.has(key) and not self.store.full:
            with closing(self.store.segment.lock(BUILD_BYTE)) as lock:
                lock.acquire()
                if not self.store.has(key) and self.store.put(key, [ours], 1):
                    self.store.put(_CLAIMS, [b"count"], (self.store.stamp(_CLAIMS) or 0) + 1)
        owner = self.store.get(key)
        return owner is None or owner.tobytes() == ours
