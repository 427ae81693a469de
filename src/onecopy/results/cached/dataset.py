"""What `cache` returns: the cached parts of a source, behind that source's own attributes."""

from __future__ import annotations

import copyreg
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, MapDataPipe, Subset, get_worker_info

from onecopy.datasets import tree
from onecopy.datasets.failures import read_or_substitute
from onecopy.datasets.leaf import CachedLeaf, Transform, check_index, is_integer
from onecopy.datasets.stage import Stage, current_caller
from onecopy.errors import ReadOnlyError, SampleError, UnsupportedError
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.placement import Placement
from onecopy.results.cached.advice import call_on_source, warn_of_unmoved
from onecopy.results.cached.calls import SourceOptions
from onecopy.results.cached.leaf import CachedSource, assign, begin_pass
from onecopy.results.cached.mirror import Mirror, twins_of
from onecopy.results.cached.pickling import OpenParts, reopened
from onecopy.results.cached.split.stand_ins import TRANSFORM_NAMES
from onecopy.samples import Source, check_callable
from onecopy.sharing.containers.look_alikes import class_for_others
from onecopy.stored_names import public

# Code reads these without `__getitem__`, or takes them apart as it does a batch.
_NOT_IMITATED = (list, tuple, dict, range, np.ndarray, torch.Tensor, MapDataPipe)
# These put what a method of Hugging Face's `Dataset` returns in its place, which would leave the cache out.
_REBUILDING_PACKAGES = ("datasets", "transformers", "trl", "sentence_transformers")
_SAME: Any = object()
_DEFAULTS = SourceOptions("dataset", fingerprint(None), Placement.of()).arguments()


@public
class CachedDataset(tree.Wrapper):
    """What `cache` returns. The source's public attributes are read and assigned through it,
    and it passes the source's `isinstance`.

    Assigning `transform` or `transforms` acts as `cache` would on the source with that transform, and leaves
    the source itself alone. A transform that was given to `cache` or `with_transform` is replaced instead.

    Example:
        >>> train = onecopy.cache(Photos(frame, transform=None), "train")
        >>> train.transform = v2.Compose([v2.Resize(256), v2.RandomCrop(224), v2.ToImage()])
    """

    _is_bare = False  # whether `with_transform` made it
    _leaves_call_it = False  # whether `_transform` runs in the leaves, on the arguments of the source's own
    _arguments: dict[str, Any] | None = None  # with which a dataset that joins the source later is cached
    _mirror: Mirror | None = None
    _no_tables_ = frozenset({"_arguments"})  # for the key of a source that holds this one

    def __init__(
        self,
        source: Source,
        inner: Source,
        transform: Transform | None,
        sample_transform: Transform | None,
        on_error: str,
    ) -> None:
        self._source: Any = source
        self._inner = inner
        self._sample_transform = check_callable("sample_transform", sample_transform)
        self._on_error = on_error
        self._mirror = Mirror(source, inner)
        self._set_own_transform(transform)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for the source, as code expects that looks for its annotations or labels."""
        source: object = self
        while isinstance(source, CachedDataset):
            source = vars(source).get("_source")
        if source is None or isinstance(source, _NOT_IMITATED):
            return type(self)
        return class_for_others(self, type(source), *_REBUILDING_PACKAGES)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The usual way would ask `__class__`."""
        return copyreg._reconstructor, (type(self), object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self._followed())

    def __getitem__(self, index: int) -> Any:
        inner = self._inner
        if type(inner) is not CachedSource or type(index) is not int or self._on_error != "raise":
            inner = self._followed()
            if (type(index) is not int or not 0 <= index < len(inner)) and is_integer(index):
                index = check_index(index, len(inner))
        if self._on_error == "substitute" and type(index) is int:
            sample = read_or_substitute(inner.__getitem__, index, len(inner))
        else:
            sample = inner[index]
        if self._transform is None and self._sample_transform is None:
            return sample
        return self._stage().run(sample, index, current_caller.get())

    def _batch_reader(self) -> Any:
        """Return the part whose own way to read a batch `DataLoader` would take, if that matters."""
        part = self._followed()
        while tree.is_plain(part, Subset):
            part = part.dataset
        if isinstance(part, CachedSource):
            return None if part._machine_cache.findings.batches == "rows" else part
        return part if getattr(part, "__getitems__", None) else None

    def _read_batch(self, indices: list[int]) -> Any:
        reader, inner = self._batch_reader(), self._inner

        def read(indices: list[int]) -> Any:
            if reader is inner and isinstance(reader, CachedSource) and not all(map(is_integer, indices)):
                return reader.read_batch(indices)
            *_, last = (
                each for each in tree.descend(inner, indices, plain_only=True) if each.dataset is reader
            )
            chosen = indices if last.indices is None else last.indices.tolist()
            return (
                reader.read_batch(chosen) if isinstance(reader, CachedSource) else reader.__getitems__(chosen)
            )

        def readable(index: int) -> int:
            inner[index]
            return index

        try:
            samples = read(indices)
        except SampleError:
            if self._on_error != "substitute":
                raise
            samples = read([read_or_substitute(readable, index, len(inner)) for index in indices])
        stage, caller = self._stage(), current_caller.get()
        if type(samples) is not list:  # It is collated already.
            return stage.run(samples, 0, caller)
        return [stage.run(sample, 0, caller) for sample in samples]

    def _followed(self, *, is_thorough: bool = False) -> Any:
        """Return `_inner`, once its `Subset`s and `ConcatDataset`s are as those of the source."""
        if (mirror := self._mirror) is None:
            mirror = self._mirror = Mirror(self._source, self._inner)
        if not mirror.is_intact(is_thorough):
            self._inner = mirror.rebuilt(self._source, self._cached)
            self._mirror = Mirror(self._source, self._inner)
            self._leaves_call_it = self._is_bare and _replace_random_steps(
                tree.leaves(self._inner), self._transform
            )
        return self._inner

    def _cached(self, parts: list[Any]) -> list[Any]:
        options = SourceOptions.from_arguments(self._arguments or _DEFAULTS)
        return [part._bare() if self._is_bare else part for part in twins_of(parts, options, [])]

    def _begin_pass_(self) -> None:
        begin_pass(
            [leaf for leaf in tree.leaves(self._followed(is_thorough=True)) if type(leaf) is CachedSource]
        )

    def _stage(self) -> Stage:
        return Stage(None if self._leaves_call_it else self._transform, None, self._sample_transform)

    def with_transform(
        self, transform: Transform | None, *, sample_transform: Transform | None = _SAME
    ) -> CachedDataset:
        """Return the same cache, read through another transform.

        Args:
            transform: Takes the place of `transform=`, and of the steps that were split off a random
                transform of the source's. It is called as that was, such as with an image and its mask.
            sample_transform: Takes the place of `sample_transform=`, which otherwise stays.

        Example:
            >>> validation = train.with_transform(v2.Compose([v2.CenterCrop(224), v2.ToImage()]))
        """
        twin = self._with_leaves(lambda leaf: leaf._bare())
        twin._is_bare = True
        twin._set_own_transform(transform)
        if sample_transform is not _SAME:
            twin._sample_transform = check_callable("sample_transform", sample_transform)
        return twin

    def close(self) -> None:
        """Let go of the cache. Its memory is returned once nothing else on the machine uses it."""
        for leaf in tree.leaves(self):
            leaf.close()

    def _bare(self) -> CachedDataset:
        return self.with_transform(None)

    def _duplicate(self) -> CachedDataset:
        return self._with_leaves(lambda leaf: leaf._duplicate())

    def __copy__(self) -> CachedDataset:
        """People copy a dataset to give the copy another transform or mode, so it gets sources of its own."""
        twin = self._with_leaves(
            lambda leaf: leaf._copy() if type(leaf) is CachedSource else leaf._duplicate()
        )
        twin._source = tree.map_leaves(twin._inner, _source_of)
        twin._mirror = Mirror(twin._source, twin._inner)
        return twin

    def _with_leaves(self, convert: Callable[[Any], Any]) -> CachedDataset:
        twin, inner = object.__new__(type(self)), tree.map_leaves(self._followed(), convert)
        vars(twin).update(vars(self), _inner=inner, _mirror=Mirror(self._source, inner))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        handle = OpenParts(self._followed(is_thorough=True), self)
        return vars(self) | {"_inner": handle, "_mirror": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        held = vars(self).pop("_inner")
        if isinstance(held, OpenParts):
            self._inner = held.inner
        elif not isinstance(held, dict):
            from onecopy.migrations import saved_samples

            self._inner = saved_samples.upgraded(held)
        elif held["is_cyclic"]:  # What holds it is not restored yet, so it opens at its first use.
            self._unopened = held["parts"]
        else:
            self._inner = reopened(held["parts"])
        if "_inner" in vars(self):
            with suppress(AttributeError):  # The source holds this dataset, and is not whole yet.
                self._mirror = Mirror(self._source, self._inner)

    def _fingerprint_(self) -> object:
        return self._followed(), self._transform, self._sample_transform, self._on_error

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" and "_unopened" in vars(self):
            parts = vars(self).pop("_unopened")  # First, since opening looks at what the source holds.
            try:
                self._inner = reopened(parts)
            except BaseException:
                self._unopened = parts
                raise
            return self._inner
        if name == "__getitems__" and "_source" in vars(self) and self._batch_reader() is not None:
            return self._read_batch
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "sample_transform" and self._sample_transform is not None:
            return self._sample_transform
        if name == "transform" and (self._transform is not None or self._is_bare):
            return self._transform
        if name in TRANSFORM_NAMES and (holders := self._holders_of(name)):
            return getattr(holders[0], "assigned", {}).get(name, getattr(_source_of(holders[0]), name))
        if name in ("transform", "sample_transform"):
            return getattr(self._source, name, None)
        # People read and assign `fold.dataset.transform`, which must not go around the cache.
        if name == "dataset" and tree.is_plain(self._source, Subset):
            whole = CachedDataset(self._source.dataset, self._followed().dataset, None, None, self._on_error)
            whole._arguments = self._arguments
            return whole
        if name == "datasets" and tree.is_plain(self._source, ConcatDataset):
            # That is where a `worker_init_fn` opens files.
            return tree.map_leaves(self._followed(), _source_of).datasets
        value = getattr(self._source, name)
        if type(value) is types.MethodType and value.__self__ is self._source:
            return update_wrapper(partial(call_on_source, value), value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name == "transform" and (self._transform is not None or self._is_bare)
        if name in TRANSFORM_NAMES and not is_own and (holders := self._holders_of(name)):
            _assign(holders, name, value)
        elif name == "transform":
            self._set_own_transform(value)
        elif name == "sample_transform":
            self._sample_transform = check_callable(name, value)
        elif name.startswith("_"):
            super().__setattr__(name, value)
        elif name == "transforms" and not hasattr(self._source, name):
            raise ReadOnlyError(
                "cannot assign 'transforms' on this cached dataset, since its source has none.",
                remedy="Assign transform or sample_transform.",
            )
        elif hasattr(self._source, name) or (get_worker_info() and isinstance(self._inner, CachedSource)):
            setattr(self._source, name, value)  # A `worker_init_fn` may add one, such as an open file.
        else:
            super().__setattr__(name, value)

    def _holders_of(self, name: str) -> list[Any]:
        """Return the cached parts whose sources have an attribute."""
        return [part for part in tree.parts_of(self._followed()) if hasattr(_source_of(part), name)]

    def _set_own_transform(self, transform: Transform | None) -> None:
        check_callable("transform", transform)
        self._leaves_call_it = self._is_bare and _replace_random_steps(tree.leaves(self._inner), transform)
        self._transform: Transform | None = transform
        leaves = [] if transform is None or self._leaves_call_it else tree.leaves(self._inner)
        found = [leaf._machine_cache.findings for leaf in leaves if isinstance(leaf, CachedSource)]
        if geometry := next((each.geometry for each in found if each.geometry), None):
            warn_of_unmoved(geometry, transform)

    def __repr__(self) -> str:
        return f"CachedDataset({type(self._source).__name__}, {len(self):,} samples)"


def _source_of(part: object) -> Any:
    return part.origin if isinstance(part, CachedSource) else part


def _assign(parts: list[Any], name: str, transform: Transform | None) -> None:
    """Give cached parts another transform in place, so that every `Subset` of them follows."""
    check_callable(name, transform)
    assign([part for part in parts if isinstance(part, CachedSource)], name, transform)
    for part in parts:
        if not isinstance(part, CachedSource):
            setattr(part, name, transform)


def _replace_random_steps(leaves: list[CachedLeaf], transform: Transform | None) -> bool:
    """Give the leaves a transform, if a source passes its own more than a sample's first element."""
    splits = {
        leaf: leaf.random_split for leaf in leaves if isinstance(leaf, CachedSource) and leaf.random_split
    }
    if all(split.point.layout != "any" for split in splits.values()):
        return False
    if transform is not None and len(splits) < len(leaves):
        raise UnsupportedError(
            "only some parts of this dataset call a random transform, so one transform cannot serve all.",
            remedy="Cache each part, and join what their with_transform() returns.",
        )
    for leaf in splits:
        leaf.replace_after(transform)
    return True
