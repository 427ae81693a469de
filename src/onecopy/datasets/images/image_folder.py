"""torchvision's `ImageFolder`, with one copy of the images per machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from contextvars import ContextVar
from typing import Any

from torchvision import datasets
from torchvision.datasets.folder import IMG_EXTENSIONS

from onecopy.datasets.images.base import ImageDataset
from onecopy.datasets.images.early_fill import EarlyFill
from onecopy.datasets.images.files.listing import (
    Listing,
    Row,
    filter_listing,
    list_classes,
    list_rows,
    walk_classes,
    warn_of_splits_as_classes,
)
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.files.watched_store import WatchedStore
from onecopy.datasets.images.image_store import Interpolation, Size
from onecopy.datasets.images.opening import open_cache
from onecopy.datasets.images.options import FileLoader, ImageOptions
from onecopy.datasets.leaf import Transform
from onecopy.errors import ArgumentError, MissingError, PassOption, warn
from onecopy.identity.file_changes import file_changes
from onecopy.memory.segments.placement import Placement
from onecopy.storage.base import Storage, is_hidden
from onecopy.storage.roots import open_storage
from onecopy.stored_names import public

_LAYOUT = (
    "ImageFolder expects ROOT/CLASS/IMAGE; for any other layout, use onecopy.ImageList or onecopy.Shards."
)
# torchvision's hooks get only the root's text, which lacks its credentials and would be resolved anew.
_being_listed: ContextVar[Storage | None] = ContextVar("being_listed", default=None)


@public
class ImageFolder(ImageDataset, datasets.ImageFolder):  # type: ignore[misc]
    """Images in one folder per class, cached by file as they are first read.

    It has the order, classes, attributes and pixels of torchvision's `ImageFolder`.

    Args:
        root: A folder, a zip or tar, a folder inside one (`"data.tar/train"`), or the URL of any of these.
        transform: Applied to the PIL image at every read, after the cache. One of Albumentations gets it as
            `image=array`, and its result's `"image"` is the sample's.
        target_transform: Applied to the label at every read.
        loader: Opens a path, in place of Pillow. What it returns is cached, so it must not be random.
        is_valid_file: Chooses files by their path, in place of the usual extensions.
        allow_empty: Accept classes that have no image.
        size: Cache the pixels of `Resize(size)`: the shorter side, or (height, width).
        interpolation: The filter of that resize, as a name or an `InterpolationMode`.
        store: `"file"` keeps the bytes on disk, and is the default without `size`. `"pixels"` keeps the
            decoded image, and is the default with it. `"jpeg"` encodes the resized image again, with loss.
        version: Any value. Change it to start a new cache. With one, other jobs share what `loader` returns.
        on_error: `"raise"`, or `"substitute"` to warn of an image that fails and return the next one.
        max_bytes: The most that the cache may take, such as `"80GB"`. The default is what can be spared.
        keep: Leave the cache for later runs, until `onecopy rm` or a reboot.
        directory: Hold the cache in a file there, such as on a local SSD. The default is `$ONECOPY_DIR`.
        storage_options: For URLs, the arguments of fsspec's file system, such as `{"anon": True}`.

    Example:
        >>> train = onecopy.ImageFolder("data/train", transform=augment, size=256)
        >>> image, label = train[0]
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: FileLoader | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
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
        self._check_places(root, transform)
        placement = Placement.of(max_bytes=max_bytes, keep=keep, directory=directory)
        options = ImageOptions.of(loader, size, interpolation, store, version, on_error, placement)
        filtered = is_valid_file is not None or any(
            getattr(type(self), method) is not getattr(ImageFolder, method)
            for method in ("find_classes", "make_dataset")
        )
        with closing(EarlyFill(options)) as early:
            try:
                opened = Root.open(
                    root,
                    placement,
                    rows_are_relative=False,
                    on_listed=None if filtered else early,
                    storage_options=storage_options,
                )
            except MissingError as error:
                raise MissingError(str(error), remedy=_LAYOUT) from None
            shown = opened.path if isinstance(root, str) else root
            datasets.VisionDataset.__init__(
                self, shown, transform=transform, target_transform=target_transform
            )
            self.extensions = IMG_EXTENSIONS if is_valid_file is None else None
            before = _being_listed.set(opened.storage)
            try:
                self.classes, self.class_to_idx = self.find_classes(self.root)
                changes = file_changes()
                since = changes.poll()
                for name in self.class_to_idx if opened.local else ():
                    changes.watch(f"{opened.name}/{name}/")
                listing = self._list_folder(opened, is_valid_file, allow_empty, options.transient)
            finally:
                _being_listed.reset(before)
            files = FileTable(opened, listing.rows, options, listing)
            self._use_cache(open_cache(files, options, tidy=True))
        if isinstance(slots := self._machine_cache.store, WatchedStore):
            slots.trust_listing(since)
        self.imgs = self.samples
        if not (opened.local or filtered):
            warn_of_splits_as_classes(opened.path, self.classes, files.paths)

    def find_classes(self, directory: str | os.PathLike[str]) -> tuple[list[str], dict[str, int]]:
        """Return the names of the class folders, and their labels. Override it as in torchvision."""
        classes = [name for name in _storage_of(directory).folders() if not is_hidden(name)]
        if not classes:
            raise MissingError(
                f"Couldn't find any class folder in {_storage_of(directory).root}.", remedy=_LAYOUT
            )
        return classes, {name: index for index, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: str | os.PathLike[str],
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | str | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[Row]:
        """List the samples as a plain list, for a subclass that overrides this to start from."""
        if not class_to_idx or (extensions is None) == (is_valid_file is None):
            raise ArgumentError("make_dataset needs class_to_idx, and one of extensions and is_valid_file.")
        endings = (extensions,) if isinstance(extensions, str) else extensions and tuple(extensions)
        skipped: list[str] = []
        found = walk_classes(_storage_of(directory), class_to_idx, endings, skipped, stat=False)
        rows = [row for row, _ in found if is_valid_file is None or is_valid_file(row[0])]
        _warn_of_skipped(skipped)
        if not allow_empty:
            _refuse_empty(class_to_idx, {label for _, label in rows}, endings)
        return rows

    def _list_folder(
        self, root: Root, is_valid_file: Callable[[str], bool] | None, allow_empty: bool, placement: Placement
    ) -> Listing:
        if type(self).make_dataset is not ImageFolder.make_dataset:
            rows = self.make_dataset(
                self.root,
                class_to_idx=self.class_to_idx,
                extensions=self.extensions,
                is_valid_file=is_valid_file,
                allow_empty=allow_empty,
            )
            return list_rows(root, rows, placement)
        if not self.class_to_idx:
            raise ArgumentError("find_classes returned no class. It must return at least one.")
        listing = found = list_classes(root, self.class_to_idx, self.extensions, placement)
        if is_valid_file is not None:  # In every rank: a filter may well depend on which one it is.
            listing = filter_listing(root, found, is_valid_file, placement)
        hidden = [
            name for name in root.storage.folders() if is_hidden(name) and name not in self.class_to_idx
        ]
        _warn_of_skipped([os.path.join(root.path, name) for name in hidden] + found.skipped)
        if not allow_empty:
            _refuse_empty(self.class_to_idx, listing.labels_found, self.extensions)
        return listing


def _storage_of(directory: str | os.PathLike[str]) -> Storage:
    storage = _being_listed.get()
    return storage if storage and storage.root == os.fsdecode(directory) else open_storage(directory)


def _warn_of_skipped(paths: list[str]) -> None:
    if paths:
        shown = ", ".join(map(repr, paths[:3])) + (", ..." if len(paths) > 3 else "")
        warn(f"skipped entries that are hidden, unreadable or a loop of links ({len(paths):,}): {shown}")


def _refuse_empty(
    class_to_idx: Mapping[str, object], found: set[object], extensions: Iterable[str] | None
) -> None:
    if empty := sorted(
        name for name, label in class_to_idx.items() if isinstance(label, int | str) and label not in found
    ):
        supported = f" Supported extensions are: {', '.join(extensions)}." if extensions else ""
        raise MissingError(
            f"Found no valid file for the classes {', '.join(empty)}.{supported}",
            remedy=PassOption("allow_empty", True, "to go on without them"),
        )
