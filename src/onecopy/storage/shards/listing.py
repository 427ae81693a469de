"""Where each sample of some shards lies. One process finds out, and every process on the machine maps it.

A tar has no table of contents, so this takes a look at every header.
"""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from io import BufferedReader

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from onecopy.errors import UnsupportedError, warn
from onecopy.identity.hashing import fingerprint
from onecopy.memory.budget import spare_ram_bytes
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.storage.archives.index import Skipped
from onecopy.storage.archives.source import HoppingReader, SeekableReader, stream_each
from onecopy.storage.archives.tar import is_plain_tar, reading_tar
from onecopy.storage.shards.files import Shard, ShardFiles
from onecopy.storage.shards.grouping import RawSample, read_samples
from onecopy.storage.urls import Url
from onecopy.system.mounts import mount_of
from onecopy.system.threads import READS_IN_FLIGHT, ThreadPool, ahead

_LAYOUT_VERSION = 1
_APART = "with members that lie apart, which count as several samples; pack them with `tar --sort=name`"


@dataclass
class Contents:
    """What is found in one shard."""

    spans: array[int] = field(default_factory=lambda: array("q"))  # the start and end of each sample
    is_compressed: bool = False
    digest: int = 0  # of the keys
    skipped: Skipped = field(default_factory=Skipped)
    repeated: Skipped = field(default_factory=Skipped)

    def read(self, reader: SeekableReader, is_wanted: Callable[[str], bool] | None) -> Iterator[RawSample]:
        """Note a shard's samples as they are yielded."""
        keys, digest = set(), xxh3_64()
        with reading_tar(reader) as stream:
            self.is_compressed = not isinstance(stream, BufferedReader)
            if isinstance(stream, BufferedReader) and _is_zip(stream.peek()):
                raise UnsupportedError(
                    f"the shard {reader.file.name!r} is a zip.", remedy="Pack it as a tar."
                )
            for sample in read_samples(stream, is_wanted, self.skipped):
                key = sample.key.encode(errors="surrogateescape")
                if (number := xxh3_64_intdigest(key)) in keys:
                    self.repeated.add(sample.key, _APART)
                keys.add(number)
                digest.update(key + b"\0")
                self.spans.extend((sample.start, sample.end))
                yield sample
        self.digest = digest.intdigest()

    @classmethod
    def of(cls, reader: SeekableReader) -> Contents:
        contents = cls()
        for _ in contents.read(reader, None):
            pass
        return contents


def _is_zip(start: bytes) -> bool:
    return start.startswith(b"PK\3\4") and not is_plain_tar(start)


def list_by_headers(shards: list[Shard]) -> Iterator[Contents]:
    """Read as few bytes as can be. That takes a request for each sample, so a server gets many at once."""

    def hop(shard: Shard) -> Contents:
        file = shard.open()  # Anew, since the hint stays with the descriptor.
        file.advise(os.POSIX_FADV_RANDOM)
        return Contents.of(HoppingReader(file))

    is_remote = any(isinstance(each.place, Url) or mount_of(each.place).on_network for each in shards[:1])
    with closing(ThreadPool(READS_IN_FLIGHT if is_remote else 1)) as pool:
        running = (pool.submit(hop, shard) for shard in shards)
        yield from (listed.result() for listed in ahead(running, lambda: 2 * READS_IN_FLIGHT))


def list_quickly(files: ShardFiles) -> Iterator[Contents]:
    """Read local shards through if the page cache can hold them, as that is where they are read next."""
    shards = files.shards
    if not files.has_urls and sum(shard.info.size for shard in shards) < spare_ram_bytes(0.25) / 2:
        return map(Contents.of, stream_each(map(files.file, range(len(shards)))))
    return list_by_headers(shards)


class ShardListing:
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        layout = json.loads(blob.root)
        self.firsts: NDArray[np.int64] = np.cumsum([0, *layout["counts"]])  # each shard's first sample
        self.spans = blob.data[: 16 * len(self)].view(np.int64).reshape(-1, 2)
        self.compressed = frozenset(layout["compressed"])
        self.portable_digest: str = layout["digest"]  # which a copy on another machine has too

    @classmethod
    def obtain(
        cls, files: ShardFiles, placement: Placement, list_all: Callable[[], Iterator[Contents]]
    ) -> ShardListing:
        """Return the machine's listing. `list_all` is called only if there is none, and none under way."""
        place = fingerprint([_LAYOUT_VERSION, "shards", [shard.name for shard in files.shards]])
        key = fingerprint([place, [shard.info.exact for shard in files.shards]])
        identity = Identity("listing", f"{files.folder} (index of shards)", key, lineage=place)
        blob = Blob.obtain(identity, replace(placement, max_bytes=None), lambda out: _write(out, list_all()))
        layout = json.loads(blob.root)
        Skipped(layout["skipped"]).warn(f"skipped members of the shards in {files.folder!r}")
        Skipped(layout["repeated"]).warn(f"the shards in {files.folder!r} repeat keys,")
        if empty := [shard.name for shard, count in zip(files.shards, layout["counts"]) if not count]:
            warn(f"some shards hold no sample ({len(empty):,}). The first is {empty[0]!r}.")
        return cls(blob)

    def __reduce__(self) -> tuple[object, ...]:
        return ShardListing, (self._blob,)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def shards_of(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.firsts.searchsorted(samples, "right") - 1

    def place_of(self, sample: int) -> tuple[int, int, int]:
        """Return a sample's shard, and its start and end there."""
        start, end = self.spans[sample].tolist()
        return int(self.firsts.searchsorted(sample, "right")) - 1, start, end


def _write(writer: BlobWriter, shards: Iterator[Contents]) -> bytes:
    counts, compressed, digest = [], [], xxh3_64()
    skipped, repeated = Skipped(), Skipped()
    for number, contents in enumerate(shards):
        writer.append(spans := contents.spans.tobytes(), align=8)
        digest.update(b"%d %b" % (contents.digest, spans))
        counts.append(len(contents.spans) // 2)
        compressed += [number] * contents.is_compressed
        skipped.merge(contents.skipped)
        repeated.merge(contents.repeated)
    layout = {"counts": counts, "compressed": compressed, "skipped": skipped, "repeated": repeated}
    return json.dumps({**layout, "digest": digest.hexdigest()}).encode()
