"""`--storage-option`, for the commands that take a URL."""

import json
from typing import Annotated, Any

import typer

from onecopy.errors import ArgumentError

StorageOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="For a URL, an argument of fsspec, as text or JSON; may be repeated."
    ),
]


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():  # It is not shown, since it may be a secret.
            raise ArgumentError("a --storage-option is not NAME=VALUE.", remedy="Give one such as anon=true.")
        try:
            options[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            options[name] = text
    return options


def placeholder_for(pairs: list[str] | None) -> str:
    """Return what stands for the options in a line of Python that we print."""
    return ", storage_options=storage_options" if pairs else ""
