"""Opening the cache of some shards step by step, each step no sooner than it is needed.

Listing shards costs a pass over them. Put off until `warm`, that pass can fill the cache too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.shards.cache import ShardCache
from onecopy.datasets.shards.records import Fields
from onecopy.datasets.shards.store import ShardStore
from onecopy.datasets.shards.streaming import StreamingFill
from onecopy.errors import MissingError, PassOption
from onecopy.storage.shards.files import ShardFiles
from onecopy.storage.shards.listing import Contents, ShardListing, list_by_headers, list_quickly
from onecopy.storage.shards.patterns import Place
from onecopy.storage.urls import Url, is_url
from onecopy.system.cpus import ranks_on_machine
from onecopy.system.launchers import current_launch


def _list_unasked(store: ShardStore) -> Iterator[Contents]:
    """List shards for a caller who has not said which samples this machine will want."""
    if (launch := current_launch()) and launch.size > ranks_on_machine():  # A machine may take only a share.
        return list_by_headers(store.files.shards)
    # A request for each header takes longer than a download, and no page cache would keep that.
    return StreamingFill(store).list_all() if store.files.has_urls else list_quickly(store.files)


class ShardSource:
    """A worker process gets it as it is. Any other pickle gets its arguments, without credentials."""

    def __init__(self, places: list[Place], fields: Fields, options: ImageOptions, allow_empty: bool) -> None:
        self.places, self.fields, self.options, self.allow_empty = places, fields, options, allow_empty
        self.cache: ShardCache | None = None
        self._store: ShardStore | None = None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> ShardSource:
        """It opens nothing, since a checkpoint must load where the data is not."""
        places = [Url(name) if is_url(name) else name for name in arguments["shards"]]
        options = ImageOptions.from_arguments(arguments["options"])
        return cls(places, arguments["fields"], options, arguments["allow_empty"])

    def __reduce__(self) -> tuple[object, ...]:
        arguments = {
            "shards": list(map(str, self.places)),
            "fields": self.fields,
            "options": self.options.arguments(),
            "allow_empty": self.allow_empty,
        }
        return dict, (arguments,)

    def __deepcopy__(self, memo: object) -> ShardSource:
        """Return a handle that closes on its own."""
        twin = ShardSource(self.places, self.fields, self.options, self.allow_empty)
        twin._store = self._store and self._store.duplicate()
        twin.cache = self.cache and self.cache.duplicate()
        return twin

    def _fingerprint_(self) -> object:
        versions = [(shard.name, shard.info.exact) for shard in self.open_store().files.shards]
        return versions, self.fields, self.options.image_store, self.options.version

    def open_store(self) -> ShardStore:
        """Look at each shard's size and version, and hold the machine's store."""
        if self._store is None:
            self._store = ShardStore(ShardFiles(self.places), self.fields, self.options)
            self.places = [shard.place for shard in self._store.files.shards]
        return self._store

    def open_cache(self, list_all: Callable[[ShardStore], Iterator[Contents]] = _list_unasked) -> ShardCache:
        if self.cache is None:
            store = self.open_store()
            store.keyed.segment.descriptor()  # It raises if this is closed.
            listing = ShardListing.obtain(store.files, self.options.placement, lambda: list_all(store))
            if not len(listing) and not self.allow_empty:
                raise MissingError(
                    f"the shards in {store.files.folder!r} hold no sample.",
                    remedy=PassOption("allow_empty", True, "if that is meant"),
                )
            self.cache = ShardCache(store.duplicate(), listing)
        return self.cache

    def close(self) -> None:
        if self._store is not None:
            self._store.keyed.close()
            self._store.files.close()
        if self.cache is not None:
            self.cache.store.close()


ForkingPickler.register(ShardSource, lambda source: (object.__new__, (ShardSource,), vars(source)))
