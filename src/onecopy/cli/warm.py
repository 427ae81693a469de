"""`onecopy warm`: filling a kept image cache before any training run asks for it."""

import os
import re
from typing import Annotated, Any

import typer

from onecopy.cli.caches import Directory
from onecopy.cli.shards import Fields, names_shards
from onecopy.cli.storage_options import StorageOption, parse_storage_options, placeholder_for
from onecopy.errors import ArgumentError, OnecopyError, PassOption, warn


def warm(
    source: Annotated[
        str,
        typer.Argument(
            help="Images by class, in a folder, zip or tar, or at a URL. Or a list file, or shards."
        ),
    ],
    size: Annotated[str | None, typer.Option(help="The shorter side, or HEIGHTxWIDTH.")] = None,
    store: Annotated[str | None, typer.Option(help="file, pixels or jpeg.")] = None,
    interpolation: str = "bilinear",
    root: Annotated[str | None, typer.Option(help="Where a list file's paths start.")] = None,
    path_column: Annotated[
        str | None, typer.Option(help="A list's column of paths: a name or number.")
    ] = None,
    label_column: Annotated[
        list[str] | None, typer.Option(help="A list's column of labels; may be repeated.")
    ] = None,
    suffix: Annotated[str | None, typer.Option(help="Added to a list's paths, such as .jpg.")] = None,
    fields: Fields = None,
    on_error: Annotated[str, typer.Option(help="raise, or substitute to go on past bad files.")] = "raise",
    allow_empty: Annotated[bool, typer.Option("--allow-empty", help="Accept a class with no image.")] = False,
    max_bytes: Annotated[str | None, typer.Option(help="Such as 80GB. Default: what can be spared.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=1024, help="Reads in flight.")] = None,
    directory: Directory = None,
    storage_option: StorageOption = None,
) -> None:
    """Fill a cache of images and keep it, for later runs with the same root, size and store."""
    import onecopy
    from onecopy.storage.roots import is_archive_name
    from onecopy.storage.urls import without_credentials

    is_shards = names_shards(source, fields)
    is_list = not is_shards and os.path.isfile(source) and not is_archive_name(source)
    shown = without_credentials(source)
    labels = list(map(_column, label_column or ()))
    of_list = {
        "root": root,
        "path_column": None if path_column is None else _column(path_column),
        "label_column": labels[0] if len(labels) == 1 else labels or None,
        "suffix": suffix,
    }
    for name, value in () if is_list else of_list.items():
        if value is not None:
            warn(f"--{name.replace('_', '-')} is ignored, since {shown!r} is not a list file.")
    given = {
        **(of_list if is_list else {}),
        "fields": fields,
        "size": _sides(size),
        "store": store,
        "interpolation": None if interpolation == "bilinear" else interpolation,
        "on_error": None if on_error == "raise" else on_error,
        "allow_empty": allow_empty or None,
        "directory": directory,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    storage_options = parse_storage_options(storage_option)
    kind = onecopy.Shards if is_shards else onecopy.ImageList if is_list else onecopy.ImageFolder
    try:
        dataset = kind(source, max_bytes=max_bytes, keep=True, storage_options=storage_options, **options)
        result = onecopy.warm(dataset, workers=workers)
    except OnecopyError as error:
        if isinstance(error.remedy, PassOption):
            raise OnecopyError(error.problem, remedy=error.remedy.as_flag()) from error
        if is_list and error.remedy:
            flags = re.sub(f"({'|'.join(of_list)})=", lambda m: "--" + m[1].replace("_", "-"), error.remedy)
            raise OnecopyError(error.problem, remedy=flags) from error
        raise
    if "root" in options:
        options["root"] = without_credentials(options["root"])
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    arguments += placeholder_for(storage_option)
    print(f"{result}, kept until `onecopy rm`. This reads them:")
    print(f"dataset = onecopy.{kind.__name__}({shown!r}, transform=transform{arguments})")


def _column(text: str) -> str | int:
    return int(text) if text.isascii() and text.removeprefix("-").isdecimal() else text


def _sides(size: str | None) -> int | tuple[int, ...] | None:
    if size is None:
        return None
    try:
        sides = tuple(map(int, size.lower().replace(",", "x").split("x")))
    except ValueError:
        raise ArgumentError(f"--size is {size!r}. Give the shorter side, such as 256, or 128x128.") from None
    return sides[0] if len(sides) == 1 else sides
