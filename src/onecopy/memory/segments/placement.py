"""Where a cache lives, how large it may grow and how long it stays."""

from __future__ import annotations

import os
from dataclasses import dataclass

from onecopy.errors import ArgumentError, UnsupportedError, require_linux
from onecopy.memory.sizes import parse_size


@dataclass(frozen=True)
class Placement:
    max_bytes: int | None = None
    keep: bool = False
    directory: str | None = None

    @classmethod
    def of(
        cls,
        *,
        max_bytes: int | str | None = None,
        keep: bool = False,
        directory: str | os.PathLike[str] | None = None,
        **unknown: object,
    ) -> Placement:
        """Check a user's `**placement` arguments, and apply `ONECOPY_DIR`."""
        require_linux()
        if unknown:
            raise UnsupportedError(
                f"unexpected argument {next(iter(unknown))!r}. "
                "The placement arguments are max_bytes, keep and directory."
            )
        if isinstance(keep, str | os.PathLike):
            raise ArgumentError(f"keep is {keep!r}.", remedy="Pass keep=True, and the place as directory=.")
        directory = directory or os.environ.get("ONECOPY_DIR")
        if directory and (not isinstance(directory, str | os.PathLike) or "\0" in os.fsdecode(directory)):
            raise ArgumentError(
                f"directory is {directory!r}.", remedy="Give the path of a folder on a local disk."
            )
        return cls(
            None if max_bytes is None else parse_size(max_bytes),
            bool(keep),
            os.path.abspath(os.path.expanduser(directory)) if directory else None,
        )
