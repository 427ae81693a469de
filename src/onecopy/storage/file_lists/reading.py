"""`read_file_list`: a list of files and labels, read in a stream by one process per machine."""

from __future__ import annotations

import os
import re
import stat
from typing import Any

from onecopy.errors import ArgumentError, MissingError, UnsupportedError, warn
from onecopy.identity.hashing import file_stamp, fingerprint
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter, Build
from onecopy.sharing.containers.pickled_rows import decode_row, encode_row
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.storage.base import make_stamp
from onecopy.storage.file_lists.column_choice import Column, LabelColumns, Wanted
from onecopy.storage.file_lists.names import HasCredentials
from onecopy.storage.folder import stat_file
from onecopy.stored_names import public

_RULES = "3"  # A new value tells apart the lists that other rules have read from the same files.


@public
def read_file_list(
    path: str | os.PathLike[str],
    labels: str | os.PathLike[str] | None = None,
    *,
    path_column: Column | None = None,
    label_column: LabelColumns | None = None,
    **placement: Any,
) -> SharedList:
    """Return the (path, label) rows of a list file, held once on the machine.

    Labels are integers where all of them are whole numbers, floats where some are fractions or blank (NaN),
    else text, and None where there are none.

    Args:
        path: A text, CSV, TSV, JSON, JSON Lines, Parquet or `.npy` file.
        labels: A second file, with the labels in the same order. `label_column` then refers to it.
        path_column: The column of the paths: a name from the header, or a position from 0. It is needed
            only where the file leaves a doubt.
        label_column: The column of the labels, likewise. A list, range or slice of columns gives each row a
            tuple of labels, and an empty list gives None.
        placement: `keep`, `directory` and `max_bytes`, as for `cache`.

    Example:
        >>> onecopy.read_file_list("list_attr_celeba.txt", label_column=["Smiling", "Young"])[0]
        ('000001.jpg', (1, 1))
    """
    place, wanted = Placement.of(**placement), Wanted.of(path_column, label_column)
    if labels is not None and wanted.labels == ():
        raise ArgumentError("label_column is empty, yet there is a file of labels.", remedy="Leave one out.")
    files = [_checked(file) for file in ([path] if labels is None else [path, labels])]
    stamps = [file_stamp(file) for file in files]

    def build(writer: BlobWriter) -> bytes:
        # Here, so that only the process that parses pays for Arrow.
        from onecopy.storage.file_lists.writing import write_file_list

        layout = write_file_list(writer, wanted, *files, to_file=place.keep or bool(place.directory))
        for file, stamp in zip(files, stamps):
            if file_stamp(file) != stamp:
                raise ArgumentError(
                    f"{file!r} changed while it was read.", remedy="Read it once it is complete."
                )
        return encode_row(tuple(layout), 0)

    columns = [repr((wanted.path, wanted.labels))] if wanted.is_named else []  # Kept lists have no such part.
    lineage = fingerprint(("file list", [os.path.realpath(file) for file in files], *columns))
    key, changed = fingerprint((lineage, stamps)), make_stamp(*(stat_file(file).changed for file in files))
    identity = Identity("list", files[0], key, probes=(_RULES,), lineage=lineage, files=changed)
    try:
        blob = _obtain(identity, place, build, files)
    except HasCredentials:
        if place.keep:
            warn(f"{files[0]!r} is not kept, since its URLs may hold credentials.")
        place = Placement(place.max_bytes)
        blob = Blob.obtain(identity, place, build)
    return SharedList(blob, decode_row(blob.root))


def _obtain(identity: Identity, placement: Placement, build: Build, files: list[str]) -> Blob:
    # Not by its name, which depends on the link through which the file was reached.
    if keeps_older(placement.directory, "list", up_to_format=2) and not Blob.exists(identity, placement):
        from onecopy.migrations import kept_lists

        if blob := kept_lists.find(identity, placement, build, files):
            return blob
    return Blob.obtain(identity, placement, build)


def _checked(file: object) -> str:
    if not isinstance(file, str | bytes | os.PathLike):
        raise UnsupportedError(
            f"read_file_list takes the names of files, not a {type(file).__name__}.",
            remedy="For rows that are in memory already, use share(zip(paths, labels)).",
        )
    name = os.path.expanduser(os.fsdecode(file))
    if re.match(r"\w\w+:/", name) and not os.path.exists(name):
        raise MissingError("a list must be a local file, and this one is a URL.", remedy="Download it first.")
    # `abspath` misreads a ".." that follows a link.
    name = os.path.realpath(name) if ".." in name.split("/") else os.path.abspath(name)
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise ArgumentError(
                f"{name!r} is a folder or a pipe, not a list file.",
                remedy="For a folder of images, use ImageFolder.",
            )
        os.close(os.open(name, os.O_RDONLY))
    except OSError as error:
        raise MissingError(
            f"cannot read the list {name!r}: {error.strerror}.", remedy="Check the path."
        ) from error
    return name
