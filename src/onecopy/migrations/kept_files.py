"""Kept files of older formats, and which call each belongs to.

An older key missed some of what decides a result, so one file may answer to calls that differ. The first call
that finds a file therefore claims it, by writing its own evidence where the older formats have zeros. Nothing
else changes, so a kill cannot spoil the file, and an earlier release goes on reading it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

from onecopy.memory.segments import header
from onecopy.memory.segments.folder import open_folder
from onecopy.memory.segments.header import FORMAT_VERSION, Identity

OLD_EVIDENCE_OFFSET = 32


def old_evidence(fd: int) -> str:
    digest = os.pread(fd, 16, OLD_EVIDENCE_OFFSET)
    return digest.hex() if any(digest) else ""


def older_files(directory: str | None, key: str) -> list[tuple[str, Identity, str]]:
    """Return the name, the header and the old evidence of each older file with a key."""
    found = []
    with open_folder(directory) as home:
        for name, held in home.kept().items():
            if held.key == key and held.format_version < FORMAT_VERSION:
                with suppress(FileNotFoundError), open(home.open_file(name), "rb") as file:
                    found.append(
                        (name, header.read_identity(file.fileno(), name), old_evidence(file.fileno()))
                    )
    return found


def claim(directory: str | None, name: str, evidence: str) -> Identity | None:
    """Return what finds a file from now on, unless another call has claimed it. "" claims nothing."""
    with (
        open_folder(directory) as home,
        home.gate(),
        suppress(FileNotFoundError),
        open(home.open_file(name), "rb") as file,
    ):
        held = header.read_identity(file.fileno(), name)
        if held.evidence in ("", evidence):
            header.write_evidence(file.fileno(), evidence)
            return replace(held, evidence=evidence)
    return None
