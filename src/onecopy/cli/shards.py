"""Shards on the command line: telling them from a folder of images, and judging them by one."""

import glob
import os
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import typer

from onecopy.errors import MissingError

Fields = Annotated[
    str | None, typer.Option(help="Read WebDataset's shards, and cache these fields, such as 'jpg;png cls'.")
]


class Estimate(NamedTuple):
    images: int
    other_bytes: int  # of all fields that are no images
    some_images: list[tuple[str, bytes]]  # with their names


def names_shards(source: str, fields: str | None) -> bool:
    """One tar may as well hold a folder of images, so it takes `--fields`."""
    if fields is not None:
        return True
    if os.path.isdir(source):
        return bool(glob.glob("*.tar*", root_dir=source)) and not glob.glob("*/", root_dir=source)
    return not os.path.exists(source) and ("{" in source or "*" in source)


def estimate(
    source: str, fields: str | None, storage_options: Mapping[str, object] | None, most_images: int
) -> Estimate:
    """Read the first shard, and take the others to be like it."""
    from onecopy.datasets.images.image_store import ImageStore
    from onecopy.datasets.shards.records import RecordForm, check_fields, is_image
    from onecopy.storage.archives.source import StreamingReader
    from onecopy.storage.options import StorageOptions
    from onecopy.storage.shards.files import ShardFiles
    from onecopy.storage.shards.listing import Contents
    from onecopy.storage.shards.patterns import find_shards

    form = RecordForm(check_fields(fields), ImageStore.of(None, None, "bilinear"))
    files = ShardFiles(find_shards(source, StorageOptions.of(storage_options)))
    first, images, other_bytes, some = files.shards[0], 0, 0, list[tuple[str, bytes]]()
    for sample in Contents().read(StreamingReader(first.open()), form.is_wanted):
        for field, data in sample.members:
            if data is None or not is_image(field):
                other_bytes += len(data or b"")
            elif (images := images + 1) <= most_images:
                some.append((f"{first.name}/{sample.key}.{field}", data))
    if not images:
        raise MissingError(f"found no image in {first.name!r}.", remedy="Check --fields.")
    scale = sum(shard.info.size for shard in files.shards) / first.info.size
    return Estimate(round(images * scale), round(other_bytes * scale), some)
