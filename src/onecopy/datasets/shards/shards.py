"""The dataset over WebDataset's tars."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torchvision import transforms as v1

from onecopy.datasets.failures import read_or_substitute
from onecopy.datasets.images.image_store import Interpolation, Size
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.leaf import CachedLeaf, Transform, check_index
from onecopy.datasets.shards.cache import ShardCache
from onecopy.datasets.shards.records import check_fields
from onecopy.datasets.shards.source import ShardSource
from onecopy.datasets.stage import Stage, current_caller
from onecopy.datasets.tree import leaves
from onecopy.errors import ArgumentError
from onecopy.identity import passes
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.memory.segments.placement import Placement
from onecopy.samples import check_callable
from onecopy.storage.options import StorageOptions
from onecopy.storage.shards.listing import list_by_headers
from onecopy.storage.shards.patterns import find_shards
from onecopy.stored_names import public

ShardsT = TypeVar("ShardsT", bound="Shards")


@public
class Shards(CachedLeaf):
    """WebDataset's tars as a map-style dataset, whose samples are cached as they are first read.

    Images decode to RGB, `cls` to an integer, `txt` to text, and `json` and `npy` to their values. Any other
    field stays bytes. The shards are listed at the first use. If that is `warm`, one pass does both.

    Args:
        shards: A brace pattern, a glob, a folder or a list of those: local, or URLs.
        fields: The extensions whose values make a tuple. Of `"jpg;png"`, the first that a sample has counts.
            Without it, a sample is a dict of all its fields and its `"__key__"`.
        transform: Applied at every read, after the cache, to the first of `fields`, or else to the dict.
        target_transform: Applied at every read to the second of two `fields`.
        allow_empty: Accept shards that hold no sample at all.
        size: Cache the pixels of `Resize(size)` of each image: the shorter side, or (height, width).
        interpolation: The filter of that resize, as a name or an `InterpolationMode`.
        store: `"file"`, `"pixels"` or `"jpeg"`, as for `ImageFolder`.
        version: Any value. Change it to start a new cache.
        on_error: `"raise"`, or `"substitute"` to warn of a sample that fails and return the next one.
        max_bytes: The most that the cache may take, such as `"80GB"`. The default is what can be spared.
        keep: Leave the cache and the listing for later runs, until `onecopy rm` or a reboot.
        directory: Hold the cache in a file there, such as on a local SSD. The default is `$ONECOPY_DIR`.
        storage_options: For URLs, the arguments of fsspec's file system, such as `{"anon": True}`.

    Example:
        >>> train = onecopy.Shards("train-{000..127}.tar", ("jpg;png", "cls"), augment, size=256)
        >>> image, label = train[0]
    """

    def __init__(
        self,
        shards: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        fields: Sequence[str] | None = None,
        transform: Transform | None = None,
        *,
        target_transform: Transform | None = None,
        allow_empty: bool = False,
        size: Size | None = None,
        interpolation: Interpolation = "bilinear",
        store: str | None = None,
        version: object = None,
        on_error: str = "raise",
        max_bytes: int | str | None = None,
        keep: bool = False,
        directory: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        placement = Placement.of(max_bytes=max_bytes, keep=keep, directory=directory)
        options = ImageOptions.of(None, size, interpolation, store, version, on_error, placement)
        fields = check_fields(fields)
        self.transform = check_callable("transform", transform)
        self.target_transform = check_callable("target_transform", target_transform)
        self._on_error = options.on_error
        _check_target(fields, target_transform)
        _check_takes_dicts(fields, transform)
        places = find_shards(shards, StorageOptions.of(storage_options))
        self._shard_source = ShardSource(places, fields, options, allow_empty)
        self._shard_source.open_store()
        passes.notice_data_loaders()

    @property
    def shards(self) -> list[str]:
        """The path or URL of each shard, in order and without credentials."""
        return list(map(str, self._shard_source.places))

    @property
    def _machine_cache(self) -> ShardCache:  # type: ignore[override]
        return self._shard_source.open_cache()

    def __len__(self) -> int:
        return len(self._machine_cache.store)

    def __getitem__(self, index: int) -> Any:
        cache = self._machine_cache
        index = check_index(index, length := len(cache.store))
        if self._on_error == "substitute":
            sample = read_or_substitute(cache.load, index, length)
        else:
            sample = cache.load(index)
        return self._stage().run(sample, index, current_caller.get())

    def with_transform(self: ShardsT, transform: Transform | None) -> ShardsT:
        """Return a dataset that reads the same cache through another transform.

        Args:
            transform: What to apply in place of this dataset's `transform`.

        Example:
            >>> validation = train.with_transform(center_crop)
        """
        twin = self._duplicate()
        twin.transform = transform
        return twin

    def close(self) -> None:
        """Let go of the cache. Its memory is returned once nothing else on the machine uses it."""
        self._shard_source.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(arguments := state["_shard_source"], dict):
            self._shard_source = ShardSource.from_arguments(arguments)

    def _fingerprint_(self) -> object:
        return qualified_name(type(self)), sorted(vars(self).items())

    def _begin_pass_(self) -> None:
        """List here, since what only the workers hold would end with them."""
        self._shard_source.open_cache()

    def _stage(self) -> Stage:
        _check_target(self._shard_source.fields, self.target_transform)
        return Stage(self.transform, self.target_transform)

    def _title(self) -> str:
        return f"shards {self._machine_cache.listing.portable_digest[:8]}"

    def _portable_facts(self) -> dict[str, object]:
        cache = self._machine_cache
        return {
            **super()._portable_facts(),
            "fields=, store=, size= or interpolation=": str((cache.form.fields, *cache.image_store.key)),
            "the keys and sizes in the shards": cache.listing.portable_digest.encode(),
            "the start of the first shard": fingerprint(cache.files.file(0).read(0, 1 << 16)).encode(),
        }

    def _duplicate(self: ShardsT) -> ShardsT:
        twin = copy.copy(self)
        twin._shard_source = copy.deepcopy(self._shard_source)
        return twin

    def _bare(self) -> Shards:
        return self.with_transform(None)


def list_sparingly(dataset: object) -> None:
    """List the shards in a dataset by their headers alone, since others may be the ones to read them."""
    for leaf in leaves(dataset):
        if isinstance(leaf, Shards):
            leaf._shard_source.open_cache(lambda store: list_by_headers(store.files.shards))


def _check_target(fields: Sequence[str] | None, target_transform: object) -> None:
    if target_transform is not None and len(fields or ()) != 2:
        raise ArgumentError(
            f"target_transform needs samples of two fields, and fields is {fields!r}.",
            remedy="Name two, such as ('jpg', 'txt'), or leave fields out and give transform the whole dict.",
        )


def _check_takes_dicts(fields: Sequence[str] | None, transform: object) -> None:
    """Refuse a step of torchvision's v1 where it would get a dict. Its own error would not say why."""
    while isinstance(transform, v1.Compose) and transform.transforms:
        transform = transform.transforms[0]
    name = type(transform).__name__
    wraps_others = name in ("Compose", "Lambda", "RandomApply", "RandomChoice", "RandomOrder")
    if fields is None and not wraps_others and getattr(v1, name, None) is type(transform):
        raise ArgumentError(
            f"{name} takes an image, and without fields a sample is a dict.",
            remedy="Name the fields, with the image first, such as fields=('jpg;png', 'cls').",
        )
