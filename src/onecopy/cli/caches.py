"""`onecopy ls` and `onecopy rm`: the user's caches on this machine."""

import os
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from onecopy.cli.output import JsonList, format_fill, make_console, make_table, print_json
from onecopy.errors import MissingError, StorageError
from onecopy.memory.segments.placement import Placement
from onecopy.memory.sizes import format_size
from onecopy.text import printable

if TYPE_CHECKING:
    from onecopy.memory.inventory import CacheEntry

Directory = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="What the job passed as directory=. Default: $ONECOPY_DIR."),
]

_TABLE_COLUMNS = 120  # Narrower than this, a table leaves no room for names.
_MOST_PIDS = 8


def ls(
    as_json: JsonList = False,
    directory: Directory = None,
) -> None:
    """List your caches and shared values: those in use, and those kept."""

    entries = _entries(directory)
    if as_json:
        print_json([entry.to_json() for entry in entries])
        return
    console = make_console(pipe_columns=10_000)  # A pipe gets each name whole, on one line.
    if not entries:
        console.print("No caches. For those kept with directory=, pass --directory.")
        return
    rows = list(map(_cells, entries))
    if console.width < _TABLE_COLUMNS:
        for name, samples, form, each, size, users, kept, place, owner in rows:
            console.print(name, style="bold", soft_wrap=True)
            console.print(f"  {samples}, {size} ({place}), users: {users}, kept: {kept}")
            console.print(Text(f"  belongs to: {owner}"))
            if form or each:
                console.print("  " + ", ".join(filter(None, [form, each and f"{each} each"])))
        return
    table = make_table()
    table.add_column("Name", overflow="fold")
    table.add_column("Samples", justify="right", no_wrap=True)
    table.add_column("Stored as", overflow="fold")
    for title in ("Each", "Size", "Users", "Kept", "In"):
        table.add_column(title, justify="left" if title in ("Kept", "In") else "right", no_wrap=True)
    table.add_column("Belongs to", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(table)


def _cells(entry: "CacheEntry") -> tuple[str, ...]:

    return (
        printable(entry.name),
        printable(entry.kind) if entry.cached is None else format_fill(entry),
        printable(entry.form),
        "" if entry.sample_bytes is None else format_size(entry.sample_bytes),
        format_size(entry.nbytes),
        "hidden" if entry.in_use and not entry.pids else str(len(entry.pids)),
        "yes" if entry.kept else "no",
        "RAM" if entry.in_ram else "disk",
        printable(entry.job) or "machine",
    )


def rm(
    name: Annotated[
        str,
        typer.Argument(help="A name from `onecopy ls`, an image cache's root, or one path from `ls --json`."),
    ],
    force: Annotated[bool, typer.Option("--force", "-f", help="Remove it even if it is in use.")] = False,
    directory: Directory = None,
) -> None:
    """Remove every kept cache of that name. The source's files are never touched."""
    from onecopy.memory.inventory import remove

    refusals = []
    for entry in _named(name, directory):
        if remove(entry, force=force):
            later = " Its room is returned when its users end." if entry.in_use else ""
            print(f"Removed {printable(entry.name)} ({format_size(entry.nbytes)}).{later}")
        elif entry.path is None:
            refusals.append(
                f"{entry.name!r} is in use by {_users(entry)}, and has no file to remove. "
                "Its memory is returned when the last of them ends."
            )
        elif os.path.lexists(entry.path):
            refusals.append(f"{entry.name!r} is in use by {_users(entry)}. End them first, or pass --force.")
    if refusals:
        raise StorageError(" ".join(dict.fromkeys(refusals)))


def _entries(directory: str | None) -> "list[CacheEntry]":
    from onecopy.memory.inventory import inventory

    place = Placement.of(directory=directory).directory
    if directory and not os.path.isdir(place or ""):
        raise MissingError(
            f"{directory!r} is not a folder.", remedy="Give the one that the job passed as directory=."
        )
    return inventory(place)


def _named(name: str, directory: str | None) -> "list[CacheEntry]":
    from onecopy.memory.segments.folder import folder_path
    from onecopy.storage.urls import is_url, without_credentials

    entries = _entries(directory)
    if is_url(name) and name not in (entry.name for entry in entries):
        name = without_credentials(name).rstrip("/")
    found = [entry for entry in entries if name in (entry.name, printable(entry.name))]
    if not found and name and "\0" not in name:
        path = os.path.realpath(os.path.expanduser(name))
        found = [entry for entry in entries if path in _paths(entry)]
    if not found:
        raise MissingError(
            f"there is no cache named {name!r}. `onecopy ls` lists them; for one kept with directory=, "
            "pass --directory."
        )
    if (place := Placement.of(directory=directory).directory) is None:
        return found
    home = os.path.realpath(folder_path(place))
    if here := [entry for entry in found if entry.path is None or _folder_of(entry.path) == home]:
        return here
    other = os.path.dirname(_folder_of(found[0].path or ""))
    raise MissingError(
        f"{name!r} is in {other!r}, not in {place!r}.", remedy="Pass that folder as --directory."
    )


def _paths(entry: "CacheEntry") -> list[str]:
    """Return an image cache's root, and the cache's own file, which tells apart two of one name."""
    paths = [path for path in (entry.name, entry.path) if path and os.path.isabs(path) and "\0" not in path]
    return [os.path.realpath(path) for path in paths]


def _folder_of(path: str) -> str:
    return os.path.realpath(os.path.dirname(path))


def _users(entry: "CacheEntry") -> str:
    pids = sorted(entry.pids)
    if not pids:
        return "processes that are hidden from this one, as in another container"
    more = f" and {len(pids) - _MOST_PIDS} more" if len(pids) > _MOST_PIDS else ""
    return f"PID{'s' * (len(pids) > 1)} {', '.join(map(str, pids[:_MOST_PIDS]))}{more}"
