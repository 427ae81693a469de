"""The samples of some shards by their number."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.shards.store import ShardStore, Sweep
from onecopy.datasets.shards.streaming import StreamingFill
from onecopy.errors import warn
from onecopy.identity.hashing import fingerprint
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.segment import BUILD_BYTE
from onecopy.memory.stores.keyed import ListedStore
from onecopy.memory.stores.log import Integers, Words
from onecopy.storage.archives.source import StreamingReader
from onecopy.storage.archives.tar import reading_tar
from onecopy.storage.archives.tar_headers import TarError
from onecopy.storage.base import check_size
from onecopy.storage.shards.grouping import RawSample, read_samples
from onecopy.storage.shards.listing import ShardListing


@dataclass
class _Entries:
    """Leads a `ListedStore` from slots to records."""

    records: ShardStore
    listing: ShardListing

    def keys(self, slots: Integers) -> Words:
        shards, starts = self.listing.shards_of(slots).tolist(), self.listing.spans[slots, 0].tolist()
        return np.frombuffer(b"".join(map(self.records.key, shards, starts)), np.uint64).reshape(-1, 2)

    def stamps(self, slots: Integers) -> Words:
        return np.fromiter(map(self.records.stamp, self.listing.shards_of(slots).tolist()), np.uint64)

    def stamps_now(self, slots: Integers) -> tuple[Words, Words]:
        """In another version of a shard, other samples lie at these places. So it is not looked at again."""
        stamps = self.stamps(slots)
        return stamps, stamps

    def note(self, slot: int) -> bytes:
        return self.records.note(self.listing.place_of(slot)[0])


class ShardCache(SampleCache):
    """Reads and decodes samples itself, so any number of threads may fill it."""

    thread_safe = reads_storage_itself = True
    store: ListedStore

    def __init__(self, records: ShardStore, listing: ShardListing) -> None:
        """It takes over the handle `records`."""
        self.listing, self.files, self.form = listing, records.files, records.form
        self.image_store = records.form.image_store
        key = fingerprint([(shard.name, shard.info.exact) for shard in records.files.shards])
        slots = replace(records.keyed.segment.identity, key=key, slots=len(listing), keyed=False)
        super().__init__(ListedStore.over(records.keyed, slots, _Entries(records, listing)))

    @property
    def _records(self) -> ShardStore:
        return self.store.entries.records  # type: ignore[attr-defined,no-any-return]

    def duplicate(self) -> ShardCache:
        return ShardCache(self._records.duplicate(), self.listing)

    def describe(self, slot: int) -> str:
        return self._records.describe(slot, *self.listing.place_of(slot)[:2])

    def fill_in_bulk(
        self, slots: Integers | None, workers: int | None, is_stopped: Callable[[], bool]
    ) -> None:
        """Download the shards that are wanted whole and mostly missing, with no request for each sample."""
        if not self.files.has_urls:
            return
        with closing(self.store.segment.lock(BUILD_BYTE)) as lock:
            lock.acquire()
            lengths, slots = (
                np.diff(self.listing.firsts),
                np.arange(len(self.store)) if slots is None else slots,
            )
            wanted, missing = (
                np.bincount(self.listing.shards_of(some), minlength=len(lengths))
                for some in (slots, slots[self.store.empty(slots)])
            )
            shards = np.flatnonzero((wanted == lengths) & (2 * missing > lengths) & (not self.full)).tolist()
            deque(StreamingFill(self._records, workers).read(shards, is_stopped), 0)

    def decode(self, slot: int, payload: Bytes) -> Any:
        return self.attempt(slot, self.form.decode, payload, discard=True)

    def decode_lazily(self, slot: int, payload: Bytes) -> Any:
        return self.attempt(slot, partial(self.form.decode, lazily=True), payload, discard=True)

    def put_fetched(self, slot: int, fetched: RawSample | Bytes) -> list[Buffer]:
        if not isinstance(fetched, RawSample):
            return [fetched]
        name = self.files.shards[self.listing.place_of(slot)[0]].name
        return super().put_fetched(slot, self.attempt(slot, self.form.encode, fetched, name))

    def _from_storage(self, slot: int) -> RawSample | Bytes:
        """Return a sample's members, or its payload if that has been stored meanwhile."""
        shard, start, end = self.listing.place_of(slot)
        if shard in self.listing.compressed:
            # One at a time on the machine: each takes all cores, and stores what most others wait for.
            with closing(self.store.segment.lock(BUILD_BYTE)) as lock:
                lock.acquire()
                if (payload := self.store.read(slot)) is not None:
                    return payload
                return self._records.failed_sample(shard, start) or self._decompress(shard, start)
        check_size(end - start)
        file = self.files.file(shard)
        data = io.BytesIO(file.read(start, end - start, drop_pages=not self.store.full))  # type: ignore[arg-type]
        with suppress(TarError):
            samples = list(read_samples(data, self.form.is_wanted, is_part=True))
            if [(sample.start, sample.end) for sample in samples] == [(0, end - start)]:
                return samples[0]
        raise file.changed()

    def _decompress(self, shard: int, start: int) -> RawSample:
        """Reaching one sample means decompressing all before it. So the whole shard is stored at once."""
        file, found = self.files.file(shard), None
        if self.store.full:
            warn(
                f"the cache of {self.name!r} is full, and each sample that it lacks is slow to reach in its "
                "compressed shard. Give it more room, or decompress the shards."
            )
        with closing(Sweep(self._records)) as sweep, reading_tar(StreamingReader(file)) as stream:
            for sample in read_samples(stream, self.form.is_wanted):
                found = sample if sample.start == start else found
                if not self.store.full:
                    sweep.add(shard, sample, is_compressed=True)
                elif found:
                    break
            sweep.finish()
        if found is None:
            raise file.changed()
        return found
