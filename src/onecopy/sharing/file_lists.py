"""`read_file_list`: a list of files and labels, read in a stream by one process per machine."""

from __future__ import annotations

import os
import stat
from typing import Any

from onecopy.errors import ArgumentError, MissingError, UnsupportedError
from onecopy.memory.blob import Blob, BlobWriter
from onecopy.memory.header import Identity
from onecopy.memory.placement import Placement
from onecopy.sharing.keys import file_stamp, fingerprint
from onecopy.sharing.pickled_rows import decode_row, encode_row
from onecopy.sharing.shared_list import SharedList


def read_file_list(
    path: str | os.PathLike[str], labels: str | os.PathLike[str] | None = None, **placement: Any
) -> SharedList:
    """Return the (path, label) rows of a `.npy`, text, CSV, TSV or Parquet file.

    `labels` names a second file, with one label for each row. Labels are integers where all of them spell
    one, else text, and None where there are none. `placement` is `max_bytes`, `keep` and `directory`.
    """
    place = Placement.of(**placement)
    files = [_checked(file) for file in ([path] if labels is None else [path, labels])]
    stamps = [file_stamp(file) for file in files]

    def build(writer: BlobWriter) -> bytes:
        # Here, so that only the process that parses pays for Arrow.
        from onecopy.sharing.lists.writing import write_file_list

        layout = write_file_list(writer, *files)
        for file, stamp in zip(files, stamps):
            if file_stamp(file) != stamp:
                raise ArgumentError(f"{file!r} changed while it was read. Read it once it is complete.")
        return encode_row(tuple(layout), 0)

    lineage = fingerprint(("file list", [os.path.realpath(file) for file in files]))
    blob = Blob.obtain(
        Identity("list", files[0], fingerprint((lineage, stamps)), lineage=lineage), place, build
    )
    return SharedList(blob, decode_row(blob.root))


def _checked(file: Any) -> str:
    if not isinstance(file, str | bytes | os.PathLike):
        raise UnsupportedError(
            f"read_file_list takes the names of files, not a {type(file).__name__}. "
            "For rows that are in memory already, use share(zip(paths, labels))."
        )
    name = os.path.abspath(os.path.expanduser(os.fsdecode(file)))
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise ArgumentError(
                f"{name!r} is a folder or a pipe, not a list file. For a folder of images, use ImageFolder."
            )
        os.close(os.open(name, os.O_RDONLY))
    except OSError as error:
        raise MissingError(f"cannot read the list {name!r}: {error.strerror}. Check the path.") from error
    return name
