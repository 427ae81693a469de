"""`onecopy warm`: filling a kept image cache before any training run asks for it."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from onecopy.cli.caches import Directory
from onecopy.errors import ArgumentError
from onecopy.text import printable


def warm(
    source: Annotated[Path, typer.Argument(help="Images in one folder per class, or a list file.")],
    size: Annotated[str | None, typer.Option(help="The shorter side, or HEIGHTxWIDTH.")] = None,
    store: Annotated[str | None, typer.Option(help="file, pixels or jpeg.")] = None,
    interpolation: str = "bilinear",
    root: Annotated[Path | None, typer.Option(help="Where a list file's paths start.")] = None,
    on_error: Annotated[str, typer.Option(help="raise, or substitute to go on past bad files.")] = "raise",
    max_bytes: Annotated[str | None, typer.Option(help="Such as 80GB. Default: what can be spared.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=1024, help="Reads in flight.")] = None,
    directory: Directory = None,
) -> None:
    """Fill a cache of images and keep it, for later runs with the same size and store."""
    import onecopy

    matching: dict[str, Any] = {"size": _sides(size), "store": store, "directory": directory}
    if interpolation != "bilinear":
        matching["interpolation"] = interpolation
    options = {**matching, "on_error": on_error, "max_bytes": max_bytes, "keep": True}
    if source.is_file():
        matching["root"] = root and os.fspath(root)
        dataset: Any = onecopy.ImageList(source, root, **options)
    else:
        dataset = onecopy.ImageFolder(source, **options)
    result = onecopy.warm(dataset, workers=workers)
    arguments = "".join(f", {name}={value!r}" for name, value in matching.items() if value is not None)
    print(f"{result}, kept until `onecopy rm`. This reads them:")
    call = f"{type(dataset).__name__}({os.fspath(source)!r}, transform=transform{arguments})"
    print(printable(f"dataset = onecopy.{call}"))


def _sides(size: str | None) -> int | tuple[int, ...] | None:
    if size is None:
        return None
    try:
        sides = tuple(map(int, size.lower().replace(",", "x").split("x")))
    except ValueError:
        raise ArgumentError(f"--size is {size!r}. Give the shorter side, such as 256, or 128x128.") from None
    return sides[0] if len(sides) == 1 else sides
