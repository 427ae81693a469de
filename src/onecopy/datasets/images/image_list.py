"""`ImageFolder`'s cache, over (path, label) rows."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torchvision.datasets import VisionDataset

from onecopy.datasets.images import list_rows
from onecopy.datasets.images.base import ImageDataset
from onecopy.datasets.images.files import absent
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.image_store import Interpolation, Size
from onecopy.datasets.images.opening import open_cache
from onecopy.datasets.images.options import FileLoader, ImageOptions
from onecopy.datasets.images.own_loader.probes import LoaderProbes
from onecopy.datasets.leaf import Transform
from onecopy.errors import ArgumentError, MissingError, OnecopyError, PassOption, warn
from onecopy.memory.segments.placement import Placement
from onecopy.storage.file_lists.column_choice import Column, LabelColumns, Wanted
from onecopy.stored_names import public


class NoClassesError(OnecopyError, AttributeError, TypeError):
    """The labels of a list are not the names of classes."""


@public
class ImageList(ImageDataset, VisionDataset):  # type: ignore[misc]
    """Images named by (path, label) rows, cached by file as they are first read.

    It shares its images with every list and `ImageFolder` that has the same root and options. Constructing
    it looks at no more than 8 files.

    Args:
        files: A list file that `read_file_list` reads, a data frame, a dict from paths to labels, or rows.
        root: Where relative paths start: a folder, a zip or tar, a folder inside one, or the URL of any of
            these. The default is the working directory. A path that is a URL needs none.
        transform: Applied to the PIL image at every read, after the cache. One of Albumentations gets it as
            `image=array`, and its result's `"image"` is the sample's.
        target_transform: Applied to the label at every read.
        loader: Opens a path, in place of Pillow. What it returns is cached, so it must not be random.
        is_valid_file: Chooses rows by their full path.
        allow_empty: Accept a list with no rows.
        path_column: The column of the paths: a name, or a position from 0.
        label_column: The column of the labels. A list of columns gives each sample one tensor of labels.
        suffix: Added to every path, such as `".jpg"` for a list that leaves it out.
        size: Cache the pixels of `Resize(size)`: the shorter side, or (height, width).
        interpolation: The filter of that resize, as a name or an `InterpolationMode`.
        store: `"file"`, `"pixels"` or `"jpeg"`, as for `ImageFolder`.
        version: Any value. Change it to start a new cache. With one, other jobs share what `loader` returns.
        on_error: `"raise"`, or `"substitute"` to warn of an image that fails and return the next one.
        max_bytes: The most that the cache may take, such as `"80GB"`. The default is what can be spared.
        keep: Leave the cache for later runs, until `onecopy rm` or a reboot.
        directory: Hold the cache in a file there, such as on a local SSD. The default is `$ONECOPY_DIR`.
        storage_options: For URLs, the arguments of fsspec's file system, such as `{"anon": True}`.

    Example:
        >>> train = onecopy.ImageList("train.csv", "images", augment, label_column="breed", suffix=".jpg")
        >>> image, label = train[0]
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[Any],
        root: str | os.PathLike[str] | None = None,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: FileLoader | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        path_column: Column | None = None,
        label_column: LabelColumns | None = None,
        suffix: str = "",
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
        self._check_places(root or "", transform)
        if not isinstance(suffix, str):
            raise ArgumentError(f"suffix is {suffix!r}.", remedy="Give text, such as '.jpg'.")
        placement = Placement.of(max_bytes=max_bytes, keep=keep, directory=directory)
        options = ImageOptions.of(loader, size, interpolation, store, version, on_error, placement)
        wanted = Wanted.of(path_column, label_column)
        opened = Root.open(root or "", placement, rows_are_relative=True, storage_options=storage_options)
        shown = opened.path if isinstance(root, str) else root
        VisionDataset.__init__(self, shown, transform=transform, target_transform=target_transform)

        found = given = list_rows.read_rows(files, wanted, options.transient)
        several_labels = list_rows.has_several_labels(found, wanted)
        if is_valid_file is not None:
            found = (row for row in found if is_valid_file(opened.spelled(row[0] + suffix)))
        rows = list_rows.as_shared(found, options.transient)
        if not rows and not allow_empty:
            raise MissingError(
                "the list names no image.", remedy=PassOption("allow_empty", True, "if that is meant")
            )
        dtype = list_rows.label_dtype(rows) if several_labels else None
        options = replace(options, suffix=suffix, label_dtype=dtype)

        table = FileTable(opened, rows, options)
        # A loader's paths need not be files: they may be the keys of a database.
        if (error := absent.refusal(table)) and not (
            options.loader and any(LoaderProbes(table, options.loader).digests())
        ):
            raise error
        self._use_cache(open_cache(table, options, given_rows=given))
        self.imgs = self.samples

    @cached_property
    def classes(self) -> list[Any]:
        """The distinct labels, sorted. Finding them reads every row."""
        if self._machine_cache.options.label_dtype:
            raise NoClassesError(
                "this ImageList has no classes, since each row has several labels.",
                remedy="They stand in the order of label_column, and `targets` has those of every row.",
            )
        try:
            classes = sorted(label for label in set(self.targets) if not _is_gap(label))
        except TypeError:
            raise NoClassesError(
                f"this ImageList has no classes, since its labels, such as {self.targets[0]!r:.80}, are not "
                "all numbers or all text.",
                remedy="Read `targets` for the labels as they are.",
            ) from None
        if self.targets and not classes:
            warn("this ImageList has no classes, since its rows have no labels. See label_column=.")
        return classes

    @cached_property
    def class_to_idx(self) -> dict[Any, int]:
        """The position of each label in `classes`."""
        return {label: index for index, label in enumerate(self.classes)}


def _is_gap(label: object) -> bool:
    return label is None or (isinstance(label, float) and math.isnan(label))
