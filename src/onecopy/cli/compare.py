"""`onecopy compare`: the same epochs three ways, under real ranks and workers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress

from onecopy.cli.output import JsonObject, make_console, make_progress, make_table, print_json
from onecopy.cli.signals import termination_as_interrupt
from onecopy.cli.storage_options import StorageOption, parse_storage_options
from onecopy.errors import OnecopyError
from onecopy.memory.sizes import format_size

if TYPE_CHECKING:
    from onecopy.storage.base import Storage

WAYS = {
    "stock": "ImageFolder + DataLoader",
    "list": "A Python list per rank",
    "onecopy": "onecopy",
}
_OWN_PHOTOS = 50


def compare(
    folder: Annotated[
        str | None,
        typer.Argument(
            help="Images by class, in a folder, zip or tar, or at a URL. Default: made-up photos."
        ),
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, max=64, help="Processes that torchrun starts.")] = 2,
    workers: Annotated[int, typer.Option(min=1, max=64, help="Workers or threads of each rank.")] = 2,
    samples: Annotated[
        int, typer.Option(min=64, max=200_000, help="Images in an epoch: files are picked or repeated.")
    ] = 3200,
    epochs: Annotated[int, typer.Option(min=2, max=100)] = 3,
    storage_option: StorageOption = None,
    as_json: JsonObject = False,
) -> None:
    """Measure RAM and speed beside stock ImageFolder and a Python list cache."""
    from onecopy.cli.files import list_images

    results = []
    with (
        termination_as_interrupt(),
        tempfile.TemporaryDirectory(prefix="onecopy-compare-") as scratch,
        make_progress() as progress,
    ):
        folder = _own_photos(Path(scratch, "photos")) if folder is None else folder
        storage, files = list_images(folder, parse_storage_options(storage_option))
        root = _stage(storage, files, samples, Path(scratch, "images"), progress)
        task = progress.add_task("", total=len(WAYS) * epochs)
        for way, title in WAYS.items():
            progress.update(task, description=title)
            readings = list(_launch([way, root, workers, epochs], ranks, lambda: progress.advance(task)))
            results.append({"way": way, **_summary(readings)})
    setting = {"files": min(len(files), samples), "samples": samples, "ranks": ranks, "workers": workers}
    if as_json:
        print_json({**setting, "epochs": epochs, "in_page_cache": True, "results": results})
    else:
        _print_table(results, setting)


def _own_photos(root: Path) -> str:
    """Make JPEGs with the size and the amount of detail of ImageNet's."""
    import numpy as np
    from PIL import Image

    (root / "class").mkdir(parents=True)
    generator = np.random.default_rng(0)
    for number in range(_OWN_PHOTOS):
        size = (500, 375) if number % 4 else (375, 500)
        pixels = np.full((size[1], size[0], 3), 128.0)
        for cells, strength, channels in ((4, 0.7, 3), (24, 0.35, 3), (110, 0.15, 1), (375, 0.1, 1)):
            noise = Image.fromarray(generator.integers(0, 256, (cells, cells, channels), np.uint8).squeeze())
            pixels += strength * (
                np.atleast_3d(np.asarray(noise.resize(size, Image.Resampling.BICUBIC))) - 128.0
            )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            root / "class" / f"{number}.jpg", quality=95
        )
    return str(root)


def _stage(storage: "Storage", files: list[str], samples: int, root: Path, progress: Progress) -> Path:
    """Copy an epoch's worth of files, so that every way reads the same ones from the page cache."""
    from onecopy.cli.files import read_files
    from onecopy.transforms.imaging.decode import check_whole

    (root / "images").mkdir(parents=True)
    copies: dict[str, list[int]] = {}
    for number in range(samples):
        copies.setdefault(files[number * len(files) // samples], []).append(number)
    for path, data in progress.track(
        read_files(storage, list(copies)), len(copies), description="Copying files"
    ):
        try:
            if isinstance(data, OSError):
                raise data
            check_whole(data)
        except Exception as error:
            raise OnecopyError(
                f"cannot use {storage.full_path(path)!r}: {error}. Move it away, or pick another folder."
            ) from error
        try:
            for number in copies[path]:
                (root / "images" / f"{number}{os.path.splitext(path)[1]}").write_bytes(data.data)
        except OSError as error:
            raise OnecopyError(
                f"cannot copy {samples:,} files to {str(root)!r}: {error.strerror}. "
                "Set TMPDIR to a folder with room, or pass fewer --samples."
            ) from error
    return root


def _launch(arguments: list[object], ranks: int, advance: Callable[[], None]) -> Iterator[dict[str, Any]]:
    """Run the ranks, and yield rank 0's reading of each epoch."""
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [sys.executable, "-m", *launcher, "-m", "onecopy.cli.compare_rank", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as job:
            try:
                for line in job.stdout or ():
                    if line.startswith("{"):
                        advance()
                        yield json.loads(line)
            except BaseException:
                job.terminate()
                raise
        if job.returncode:
            errors.seek(0)
            cause = next(
                (line.strip() for line in errors if "Error: " in line), f"exit code {job.returncode}"
            )
            raise OnecopyError(
                f"the {arguments[0]} run has failed: {cause}. Try `onecopy doctor`, or fewer --samples."
            )


def _summary(epochs: list[dict[str, Any]]) -> dict[str, float]:
    first, *later = epochs
    return {
        "ram_bytes": max(epoch["ram_bytes"] for epoch in epochs),
        "first_epoch_images_per_second": first["images"] / first["seconds"],
        "later_epoch_images_per_second": sum(e["images"] for e in later) / sum(e["seconds"] for e in later),
    }


def _print_table(results: list[dict[str, Any]], setting: dict[str, int]) -> None:

    table = make_table()
    table.add_column("")
    for title in ("RAM", "First epoch", "Later epochs"):
        table.add_column(title, justify="right")
    for result in results:
        rates = (result[f"{which}_epoch_images_per_second"] for which in ("first", "later"))
        table.add_row(
            WAYS[result["way"]],
            format_size(result["ram_bytes"]),
            *(f"{rate:,.0f} images/s" for rate in rates),
        )
    console = make_console(pipe_columns=100)
    console.print(table)
    console.print(
        "\n{ranks} ranks with {workers} workers each; {samples:,} images an epoch, from {files:,} files; "
        "random crop to 224, flip, normalised float32. Both caches hold the images at size 256. RAM is that "
        "of all processes, PyTorch's own included, with shared pages counted once. The files were in the "
        "page cache: on slow storage, stock ImageFolder is slower in every epoch.".format(**setting)
    )
