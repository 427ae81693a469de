"""`onecopy plan`: what each way of caching a folder would cost, judged from a sample of its files."""

import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from onecopy.cli.output import JsonObject, make_console, make_progress, make_table, print_json
from onecopy.cli.shards import Fields, estimate, names_shards
from onecopy.cli.storage_options import StorageOption, parse_storage_options, placeholder_for
from onecopy.errors import SampleError, warn
from onecopy.memory.sizes import format_size
from onecopy.text import printable

if TYPE_CHECKING:
    from onecopy.memory.libc import Bytes

_SAMPLED_FILES = 100
_BYTES_PER_RECORD = 72  # its slot, its head, and half a unit of padding


@dataclass
class Option:
    store: str
    size: int | None
    nbytes: int
    decode_microseconds: float  # for each image, in every epoch
    fits: bool


@dataclass
class _Images:
    count: int
    sampled: "list[Bytes]"
    call: str  # the start of the line to write
    other_bytes: int = 0
    needs_warm: bool = False
    is_estimate: bool = False


def plan(
    folder: Annotated[
        str, typer.Argument(help="Images by class, in a folder, zip or tar, or at a URL. Or shards.")
    ],
    size: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A shorter side to try; may be repeated. Default: 256, 128."),
    ] = None,
    storage_option: StorageOption = None,
    fields: Fields = None,
    as_json: JsonObject = False,
) -> None:
    """Estimate the RAM and decoding cost of each store and size, and give the line to write."""
    from onecopy.memory.budget import spare_ram_bytes

    sizes = list(dict.fromkeys(size or [256, 128]))
    choices = [
        ("pixels", None),
        ("file", None),
        *((store, side) for side in sizes for store in ("pixels", "jpeg")),
    ]
    with make_progress() as progress:
        listing = progress.add_task("Listing", total=None)
        remote = parse_storage_options(storage_option)
        images = (
            _in_shards(folder, fields, remote) if names_shards(folder, fields) else _in_folder(folder, remote)
        )
        spare = max(spare_ram_bytes(), 0)
        progress.remove_task(listing)
        options = [
            _measure(*choice, images, spare) for choice in progress.track(choices, description="Measuring")
        ]

    # The first size is the one wanted. Then the quickest that fits, or else the smallest.
    wanted = [option for option in options if option.size == sizes[0] or option.store == "file"]
    fitting = [option for option in wanted if option.fits]
    best = (
        min(fitting, key=lambda o: o.decode_microseconds) if fitting else min(wanted, key=lambda o: o.nbytes)
    )
    arguments = (f", size={best.size}" if best.size else "") + (
        ", store='jpeg'" if best.store == "jpeg" else ""
    )
    arguments += placeholder_for(storage_option)
    line = f"dataset = onecopy.{images.call}{arguments})"
    if as_json:
        print_json(
            {
                "samples": images.count,
                "spare_bytes": spare,
                "options": list(map(asdict, options)),
                "line": line,
            }
        )
        return
    print(
        f"{'About ' * images.is_estimate}{images.count:,} images, judged from {len(images.sampled)}.", end=" "
    )
    print(f"This machine can spare {format_size(spare)}.\n")
    _print_table(options, spare)
    if not best.fits:
        print("\nThis caches a part. For the rest, add directory= on a local SSD, or use MachineSampler.")
    if images.needs_warm:
        print("\nA compressed tar can only be warmed: call onecopy.warm(dataset) before reading a sample.")
    print(f"\n{printable(line)}")


def _in_folder(folder: str, storage_options: Mapping[str, object] | None) -> _Images:
    from onecopy.cli.files import list_images, read_files

    storage, paths = list_images(folder, storage_options)
    sampled = read_files(storage, random.Random(0).sample(paths, min(len(paths), _SAMPLED_FILES)))
    files = _readable((storage.full_path(path), data) for path, data in sampled)
    call = f"ImageFolder({storage.root!r}, transform"
    return _Images(len(paths), files, call, needs_warm=not storage.random_access)


def _in_shards(shards: str, fields: str | None, storage_options: Mapping[str, object] | None) -> _Images:
    import numpy as np

    from onecopy.storage.urls import without_credentials

    count, other_bytes, sampled = estimate(shards, fields, storage_options, _SAMPLED_FILES)
    files = _readable((name, np.frombuffer(data, np.uint8)) for name, data in sampled)
    call = f"Shards({without_credentials(shards)!r}, {repr(fields) if fields else 'fields'}, transform"
    return _Images(count, files, call, other_bytes, is_estimate=True)


def _readable(sampled: "Iterable[tuple[str, Bytes | OSError]]") -> "list[Bytes]":
    from onecopy.transforms.imaging.decode import open_rgb

    files = []
    for name, data in sampled:
        try:
            if isinstance(data, OSError):
                raise data
            open_rgb(data)
            files.append(data)
        except Exception as error:
            warn(f"cannot load {name!r}: {error}. Training will need on_error='substitute'.")
    if files:
        return files
    raise SampleError("none of the sampled files is a readable image. Check the folder and its storage.")


def _measure(store: str, size: int | None, images: _Images, spare: int) -> Option:
    from onecopy.datasets.images.image_store import ImageStore
    from onecopy.memory.codec import join
    from onecopy.transforms.imaging.decode import Jpeg

    image_store, nbytes, seconds = ImageStore.of(store, size, "bilinear"), 0, 0.0
    for data in (files := images.sampled):
        payload = join(image_store.from_file(data))
        started = time.thread_time()
        if isinstance(image := image_store.to_lazy_image(payload), Jpeg):
            image.decode()
        seconds += time.thread_time() - started
        nbytes += len(payload) + _BYTES_PER_RECORD
    total = nbytes * images.count // len(files) + images.other_bytes
    return Option(
        store, size, total, 0.0 if store == "pixels" else seconds / len(files) * 1e6, total <= spare
    )


def _print_table(options: list[Option], spare: int) -> None:

    table = make_table()
    for title in ("Store", "Size", "RAM", "Decoding an image", "Fits"):
        table.add_column(title, justify="left" if title in ("Store", "Fits") else "right")
    for option in options:
        decoding = f"{option.decode_microseconds:,.0f} µs" if option.decode_microseconds else "none"
        fits = "yes" if option.fits else f"{spare * 100 // option.nbytes}% of it"
        table.add_row(
            option.store, str(option.size or "original"), format_size(option.nbytes), decoding, fits
        )
    make_console().print(table)
