"""What `ImageFolder` and `ImageList` have in common: images cached by file, and labels read live."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any, TypeVar

from onecopy.datasets.failures import read_or_substitute
from onecopy.datasets.images import pickling
from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.list_rows import label_tensor
from onecopy.datasets.images.opening import open_cache
from onecopy.datasets.images.options import FileLoader
from onecopy.datasets.images.own_loader.probes import LoaderProbes
from onecopy.datasets.images.rows import EditableList, is_edited
from onecopy.datasets.leaf import NO_SLOT, CachedLeaf, Indices, Transform, check_index
from onecopy.datasets.stage import Stage, current_caller
from onecopy.errors import UnsupportedError
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.probes import probe_indices
from onecopy.memory.segments.placement import Placement
from onecopy.samples import check_callable

DatasetT = TypeVar("DatasetT", bound="ImageDataset")


class ImageDataset(CachedLeaf):
    _machine_cache: ImageCache
    # The key of a cache around this dataset holds the name of each attribute that is as long as it is. So
    # these names are stored data, and any other such table belongs in `_machine_cache.files`.
    _listed_rows: EditableList
    _listed_labels: Sequence[object]
    _current_rows: Any
    targets: Any

    loader: FileLoader
    transform: Transform | None
    target_transform: Transform | None

    @property
    def samples(self) -> Any:
        """The (path, label) rows. Edit or replace them freely: the cache follows the paths."""
        return self._current_rows

    @samples.setter
    def samples(self, rows: object) -> None:
        self._assign_rows(rows)

    def __len__(self) -> int:
        return len(self._current_rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        length = len(self._current_rows)
        if type(index) is not int or not 0 <= index < length:
            index = check_index(index, length)
        if self._on_error == "substitute":
            image, label = read_or_substitute(self._load_row, index, length)
        else:
            image, label = self._load_row(index)
        if dtype := self._machine_cache.options.label_dtype:
            label = label_tensor(label, dtype)
        return self._stage().run((image, label), index, current_caller.get())  # type: ignore[no-any-return]

    def with_transform(self: DatasetT, transform: Transform | None) -> DatasetT:
        """Return a dataset that reads the same cache through another transform, and has rows of its own.

        Args:
            transform: What to apply to each image, in place of this dataset's `transform`.

        Example:
            >>> validation = train.with_transform(center_crop)
        """
        twin = self._duplicate()
        twin.transform = transform
        return twin

    def __copy__(self: DatasetT) -> DatasetT:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> pickling.State:
        # A subclass that restores itself expects its attributes as they are.
        is_ours = type(self).__setstate__ is ImageDataset.__setstate__ and "_machine_cache" in vars(self)
        return pickling.state_of(self) if is_ours else dict(vars(self))

    def __setstate__(self, state: pickling.State) -> None:
        pickling.restore(self, state)

    def _fingerprint_(self) -> object:
        if "_machine_cache" not in vars(self):  # Its own loader refers to it.
            return qualified_name(type(self)), sorted(vars(self).items())
        cache = self._machine_cache
        attributes = {name: value for name, value in sorted(vars(self).items()) if value is not cache}
        how = cache.image_store, cache.options.version, cache.options.loader, cache.options.label_dtype
        files = cache.name, cache.files.listing and cache.files.listing.digest
        return qualified_name(type(self)), files, how, attributes

    def _check_places(self, root: object, transform: object) -> None:
        """Catch arguments that were given in the wrong place. A subclass may take any transform."""
        if not isinstance(root, str | bytes | os.PathLike):
            raise UnsupportedError(
                f"root is a {type(root).__name__}.",
                remedy="Give the path of a folder, and the rest by keyword.",
            )
        if type(self).__getitem__ is ImageDataset.__getitem__:
            check_callable("transform", transform)

    def _use_cache(self, cache: ImageCache) -> None:
        files = cache.files
        self._machine_cache = self.loader = cache
        self._on_error = cache.options.on_error
        self._listed_labels = files.shared_rows.column(1)
        self.targets = EditableList(self._listed_labels)
        # The index of paths is built here, not in workers, where it would be lost after each epoch.
        self._current_rows = self._listed_rows = EditableList(files.rows, files.index)
        if type(self).__getitem__ is not ImageDataset.__getitem__:
            files.index()

    def _assign_rows(self, rows: object) -> None:
        if "_machine_cache" in vars(self):
            self._machine_cache.files.index()
        self._current_rows = rows

    def _placed(self: DatasetT, placement: Placement) -> DatasetT:
        """Return a duplicate whose cache follows those placement arguments that have been given."""
        cache, twin = self._machine_cache, self._duplicate()
        if (options := cache.options.placed(placement)) != cache.options:
            twin.close()
            twin._machine_cache = open_cache(cache.files, options)
            if self.loader is cache:
                twin.loader = twin._machine_cache
        return twin

    def _load_row(self, index: int) -> tuple[object, object]:
        cache = self._machine_cache
        if self.loader is cache and self._is_as_listed():
            return cache.load(index), self._listed_labels[index]
        path, label = self._current_rows[index]
        return self.loader(path), label

    def _is_as_listed(self) -> bool:
        """Tell whether sample `i` is still slot `i`."""
        return self._current_rows is self._listed_rows and not is_edited(self._listed_rows)

    def _stage(self) -> Stage:
        return Stage(self.transform, self.target_transform)

    def _reads_its_cache(self) -> bool:
        return self.loader is self._machine_cache and self._machine_cache.is_used

    def _begin_pass_(self) -> None:
        self._machine_cache.follow()

    def _locate(self, indices: Indices) -> tuple[Indices, list[Any]]:
        cache = self._machine_cache
        if self._is_as_listed():
            slots, labels = indices, list(map(self._listed_labels.__getitem__, indices.tolist()))
        else:
            rows = list(map(self._current_rows.__getitem__, indices.tolist()))
            slots = cache.files.slots_of(path for path, _ in rows)
            labels = [label for _, label in rows]
        if dtype := cache.options.label_dtype:
            labels = [label_tensor(label, dtype) for label in labels]
        return slots, labels

    def _slots(self, indices: Indices | None) -> Indices | None:
        self._machine_cache.follow()
        if len(self) != len(self._current_rows):  # A subclass numbers its samples in its own way.
            indices = None
        if self._is_as_listed():
            return indices
        rows = (
            self._current_rows if indices is None else map(self._current_rows.__getitem__, indices.tolist())
        )
        slots = self._machine_cache.files.slots_of(row[0] for row in rows)
        return slots.compress(slots != NO_SLOT)

    def _title(self) -> str:
        paths = self._machine_cache.files.paths
        return f"images {fingerprint([os.path.basename(paths[i]) for i in probe_indices(len(paths))])[:8]}"

    def _portable_facts(self) -> dict[str, object]:
        options = self._machine_cache.options
        how = str((*options.image_store.key, options.loader and qualified_name(options.loader)))
        facts = {**super()._portable_facts(), "store=, size=, interpolation= or loader=": how}
        if options.loader is not None:
            digests = LoaderProbes(self._machine_cache.files, options.loader).digests()
            for slot, digest in zip(probe_indices(len(self._listed_labels)), digests):
                facts[f"the content of sample {slot}"] = digest and digest.encode()
        return facts

    def _portable_tables(self) -> dict[str, object]:
        files = self._machine_cache.files
        if files.listing is not None:
            return {"files": files.listing.portable_digest}
        return {"paths": files.paths, "labels": self.targets}

    def _bare(self) -> ImageDataset:
        return self.with_transform(None)

    def _duplicate(self: DatasetT) -> DatasetT:
        twin = super()._duplicate()
        if self.loader is self._machine_cache:
            twin.loader = twin._machine_cache
        # Rows of its own, so that filtering a validation set leaves the training set alone.
        copies = {id(rows): _copy_of(rows) for rows in (self._listed_rows, self._current_rows, self.targets)}
        vars(twin).update(
            {name: copies[id(value)] for name, value in vars(self).items() if id(value) in copies}
        )
        return twin


def _copy_of(rows: object) -> Any:
    return rows.duplicate() if isinstance(rows, EditableList) else copy.copy(rows)
