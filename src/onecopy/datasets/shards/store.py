"""The machine's samples of shards. Datasets over one folder share them, if their fields and options agree."""

from __future__ import annotations

import copy
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from onecopy.datasets.images.files.dead_records import remove_dead_records
from onecopy.datasets.images.files.table import encoded
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.shards.records import Fields, RecordForm
from onecopy.identity.files import path_digest
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity, State, is_first
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.storage.folder import LocalFolder
from onecopy.storage.shards.files import ShardFiles
from onecopy.storage.shards.grouping import RawSample
from onecopy.system.cpus import cpus_for_process
from onecopy.system.threads import ThreadPool

Done = Callable[[BaseException | None], None]

_MOST_WAITING_BYTES, _LEAST_SAMPLE_BYTES = 64 << 20, 16 << 10
_MOST_THREADS = 16


class ShardStore:
    """A record's key is its shard's name and its start there, and its stamp is the shard's."""

    def __init__(self, files: ShardFiles, fields: Fields, options: ImageOptions) -> None:
        self.files = files
        self.form = RecordForm(fields, options.image_store)
        key = fingerprint(["shards", files.folder, fields, options.image_store.key, options.version])
        form = f"{' '.join(fields or ['all fields'])}; {options.image_store.describe()}"
        identity = Identity("shards", files.folder, key, version=options.version, form=form)
        self.keyed = KeyedStore.open(identity, options.placement)
        if is_first(self.keyed.state, State.TIDIED) and remove_dead_records(self.keyed, LocalFolder("/")):
            self.keyed.close()
            self.keyed = KeyedStore.open(identity, options.placement)

    def duplicate(self) -> ShardStore:
        twin = copy.copy(self)
        twin.keyed = self.keyed.duplicate()
        return twin

    def key(self, shard: int, start: int, *, raw: bool = False) -> bytes:
        return path_digest(f"{self.files.shards[shard].name}\0{start}{' raw' * raw}")

    def stamp(self, shard: int) -> int:
        return self.files.shards[shard].info.exact

    def note(self, shard: int) -> bytes:
        """Return what finds a record's shard again: nothing for a URL, which may take credentials."""
        place = self.files.shards[shard].place
        return encoded(place) if isinstance(place, str) else b""

    def describe(self, slot: int, shard: int, start: int) -> str:
        return f"sample {slot}, at byte {start:,} of {self.files.shards[shard].name!r}"

    def put(self, shard: int, sample: RawSample, *, is_compressed: bool) -> None:
        """Store a sample. If that fails in a compressed shard, keep its members, which are slow to reach."""
        key, stamp, note = self.key(shard, sample.start), self.stamp(shard), self.note(shard)
        if self.keyed.has(key, stamp):
            return
        try:
            self.keyed.put(key, self.form.encode(sample, self.files.shards[shard].name), stamp, note)
        except Exception:
            if is_compressed:
                members = pickle.dumps(tuple(vars(sample).values()), 4)
                self.keyed.put(self.key(shard, sample.start, raw=True), [members], stamp, note)
            raise

    def failed_sample(self, shard: int, start: int) -> RawSample | None:
        payload = self.keyed.get(self.key(shard, start, raw=True), self.stamp(shard))
        return None if payload is None else RawSample(*pickle.loads(payload.data))


class Sweep:
    """Stores samples on all cores while one thread reads on. That waits when it is far enough ahead."""

    def __init__(self, store: ShardStore, threads: int | None = None) -> None:
        self._store = store
        self._pool = ThreadPool(min(threads or 2 * cpus_for_process(), _MOST_THREADS))
        self._running: deque[tuple[Future[None], int, Done | None]] = deque()
        self._bytes = 0

    def add(self, shard: int, sample: RawSample, *, is_compressed: bool, done: Done | None = None) -> None:
        """`done` is called in order, on this thread, with the sample's error if it has one."""
        stored = self._pool.submit(partial(self._store.put, shard, sample, is_compressed=is_compressed))
        nbytes = _LEAST_SAMPLE_BYTES + sum(len(data) for _, data in sample.members if data)
        self._running.append((stored, nbytes, done))
        self._bytes += nbytes
        while self._running and (self._running[0][0].done() or self._bytes > _MOST_WAITING_BYTES):
            self._wait_for_oldest()

    def finish(self) -> None:
        while self._running:
            self._wait_for_oldest()

    def close(self) -> None:
        self._pool.close()

    def _wait_for_oldest(self) -> None:
        stored, nbytes, done = self._running.popleft()
        error = stored.exception()
        self._bytes -= nbytes
        if done is not None:
            done(error)
