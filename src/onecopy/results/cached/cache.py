"""`cache`: any map-style dataset, loaded once per machine."""

from __future__ import annotations

import os

from onecopy.datasets import tree
from onecopy.datasets.failures import check_on_error
from onecopy.datasets.images.image_store import Interpolation, Size
from onecopy.datasets.leaf import Transform
from onecopy.errors import ArgumentError, UnsupportedError, warn
from onecopy.identity.hashing import version_digest
from onecopy.memory.segments.placement import Placement
from onecopy.results.cached.calls import SourceOptions
from onecopy.results.cached.dataset import CachedDataset
from onecopy.results.cached.leaf import CachedSource
from onecopy.results.cached.mirror import twins_of
from onecopy.results.images import ResultImages
from onecopy.samples import Source, check_callable
from onecopy.stored_names import public

MAX_NAME_CHARACTERS = 200


@public
def cache(
    dataset: Source,
    name: str,
    *,
    transform: Transform | None = None,
    sample_transform: Transform | None = None,
    size: Size | None = None,
    interpolation: Interpolation = "bilinear",
    store: str | None = None,
    version: object = None,
    on_error: str = "raise",
    allow_random: bool = False,
    thread_safe: bool = False,
    max_bytes: int | str | None = None,
    keep: bool = False,
    directory: str | os.PathLike[str] | None = None,
) -> CachedDataset:
    """Keep each sample of a map-style dataset in memory that the whole machine shares, once it is loaded.

    A dataset that calls `self.transform` or `self.transforms` once, and returns the result unchanged, is
    split there: the leading steps that neither draw nor make floats of bytes are cached, and the rest run
    at every read. The cache belongs to this job, follows changes to the dataset, and loads a few hits again
    to check them.

    A dataset that is random in another way, as a mosaic is, runs as written, and the files that it reads
    through Pillow, OpenCV and other known readers are cached instead. It is refused only if it calls none.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. A `Subset` or `ConcatDataset` is looked through.
        name: Names the cache in `onecopy ls`, and is part of its key.
        transform: Runs after the cache, on the first element of a tuple, or else on the whole sample.
        sample_transform: Runs last, on the whole sample.
        size: Resizes the one image that is stored, to a shorter side or to (height, width).
        interpolation: How `size` resizes: "bilinear", "bicubic", "lanczos" or another of torchvision's.
        store: "pixels", or "jpeg" to hold that image in a tenth of the room, with some loss.
        version: Shares the cache with other jobs that give the same. Change it after editing the files.
        on_error: "raise", or "substitute" to warn and give the next sample in place of one that fails.
        allow_random: Stores the first draw of a random dataset, in place of its files, and checks no hit.
        thread_safe: Says that several threads may be inside `dataset[index]` at once.
        max_bytes: Limits the cache, as in "20GB". Samples beyond it are loaded at every read.
        keep: Keeps the cache after the job ends.
        directory: Holds the cache in a file there, in place of RAM.

    Example:
        >>> train = onecopy.cache(Photos(frame, transform=augment), "train", size=256)
        >>> loader = onecopy.Loader(train, batch_size=256, shuffle=True)
    """
    _check_name(name)
    check_on_error(on_error)
    tree.check_depth(dataset)
    check_callable("transform", transform)
    check_callable("sample_transform", sample_transform)
    placement = Placement.of(max_bytes=max_bytes, keep=keep, directory=directory)
    images = ResultImages.of(size, store, interpolation)
    options = SourceOptions(name, version_digest(version), placement, images, allow_random, thread_safe)
    given = {"max_bytes": max_bytes, "keep": keep or None, "directory": directory, "version": version}
    parts = tree.parts_of(dataset)
    cached = twins_of(parts, options, [each for each, value in given.items() if value is not None])
    by_id = dict(zip(map(id, parts), cached))
    inner = tree.map_leaves(dataset, lambda part: by_id[id(part)])
    result = CachedDataset(dataset, inner, transform, sample_transform, on_error)
    result._arguments = options.arguments()
    if (transform is not None or sample_transform is not None) and any(
        leaf._machine_cache.findings.names_only_files for leaf in cached if isinstance(leaf, CachedSource)
    ):
        warn(
            f"{name!r} holds the names of files and none of their data. If its transform reads the files, "
            "it does so at every hit: read them in the dataset's __getitem__, or with onecopy.memoize."
        )
    return result


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise UnsupportedError(f"a cache's name is text, such as 'train', not a {type(name).__name__}.")
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable() or "/" in name or "\\" in name:
        raise ArgumentError(
            f"{name[: 2 * MAX_NAME_CHARACTERS]!r} cannot be a cache's name. Use 1 to {MAX_NAME_CHARACTERS} "
            "characters with no slashes or control characters; directory= chooses where it is stored."
        )
