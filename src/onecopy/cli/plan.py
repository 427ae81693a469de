"""`onecopy plan`: what each way of caching a folder would cost, judged from a sample of its files."""

import random
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from onecopy.cli.output import JsonObject, make_console, make_progress, make_table, print_json
from onecopy.cli.storage_options import StorageOption, parse_storage_options, placeholder_for
from onecopy.errors import SampleError, warn
from onecopy.memory.sizes import format_size
from onecopy.text import printable

if TYPE_CHECKING:
    from onecopy.memory.libc import Bytes
    from onecopy.storage.base import Storage

_SAMPLED_FILES = 100
_BYTES_PER_RECORD = 72  # its slot, its head, and half a unit of padding


@dataclass
class Option:
    store: str
    size: int | None
    nbytes: int
    decode_microseconds: float  # for each image, in every epoch
    fits: bool


def plan(
    folder: Annotated[
        str, typer.Argument(help="Images in one folder per class. It may be in a zip or tar, or at a URL.")
    ],
    size: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A shorter side to try; may be repeated. Default: 256, 128."),
    ] = None,
    storage_option: StorageOption = None,
    as_json: JsonObject = False,
) -> None:
    """Estimate the RAM and decoding cost of each store and size, and give the line to write."""
    from onecopy.cli.files import list_images
    from onecopy.memory.budget import spare_ram_bytes

    sizes = list(dict.fromkeys(size or [256, 128]))
    choices = [
        ("pixels", None),
        ("file", None),
        *((store, side) for side in sizes for store in ("pixels", "jpeg")),
    ]
    with make_progress() as progress:
        listing = progress.add_task("Listing", total=None)
        storage, paths = list_images(folder, parse_storage_options(storage_option))
        spare = max(spare_ram_bytes(), 0)
        progress.remove_task(listing)
        files = _read_sample(storage, random.Random(0).sample(paths, min(len(paths), _SAMPLED_FILES)))
        options = [
            _measure(*choice, files, len(paths), spare)
            for choice in progress.track(choices, description="Measuring")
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
    line = f"dataset = onecopy.ImageFolder({storage.root!r}, transform{arguments})"
    if as_json:
        print_json(
            {"samples": len(paths), "spare_bytes": spare, "options": list(map(asdict, options)), "line": line}
        )
        return
    print(f"{len(paths):,} images, judged from {len(files)}. This machine can spare {format_size(spare)}.\n")
    _print_table(options, spare)
    if not best.fits:
        print("\nThis caches a part. For the rest, add directory= on a local SSD, or use MachineSampler.")
    if not storage.random_access:
        print("\nA compressed tar can only be warmed: call onecopy.warm(dataset) before reading a sample.")
    print(f"\n{printable(line)}")


def _read_sample(storage: "Storage", paths: list[str]) -> "list[Bytes]":
    from onecopy.cli.files import read_files
    from onecopy.transforms.imaging.decode import open_rgb

    files = []
    for path, data in read_files(storage, paths):
        try:
            if isinstance(data, OSError):
                raise data
            open_rgb(data)
            files.append(data)
        except Exception as error:
            warn(
                f"cannot load {storage.full_path(path)!r}: {error}. Training will need on_error='substitute'."
            )
    if files:
        return files
    raise SampleError("none of the sampled files is a readable image. Check the folder and its storage.")


def _measure(store: str, size: int | None, files: "list[Bytes]", count: int, spare: int) -> Option:
    from onecopy.datasets.images.image_store import ImageStore
    from onecopy.memory.codec import join
    from onecopy.transforms.imaging.decode import Jpeg

    image_store, nbytes, seconds = ImageStore.of(store, size, "bilinear"), 0, 0.0
    for data in files:
        payload = join(image_store.from_file(data))
        started = time.thread_time()
        if isinstance(image := image_store.to_lazy_image(payload), Jpeg):
            image.decode()
        seconds += time.thread_time() - started
        nbytes += len(payload) + _BYTES_PER_RECORD
    total = nbytes * count // len(files)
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
