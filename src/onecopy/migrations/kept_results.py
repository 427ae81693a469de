"""Finding what `once` kept in format 1 or 2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onecopy.identity.hashing import UnstableValueError
from onecopy.memory.segments.folder import open_folder
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.migrations.format_2.call_keys import call_identities
from onecopy.migrations.format_2.readings import Readings
from onecopy.migrations.kept_files import claim, older_files
from onecopy.results.once.call_keys import Argument, CallKey


def identity_of(
    target: Callable[..., Any], version: object, arguments: list[Argument], key: CallKey, placement: Placement
) -> Identity | None:
    old: list[Identity] = []
    try:
        for reading in Readings():
            with reading.applied():
                old += [each for each in call_identities(target, version, arguments) if each not in old]
    except UnstableValueError:  # So nothing was kept for it.
        return None
    files = [file for each in old for file in older_files(placement.directory, each.key)]
    for name, _, _ in files:
        if found := claim(placement.directory, name, "" if key.opaque else key.identity.key):
            return found
    # Today's key would not replace what was kept before the call's files changed.
    if placement.keep and not files:
        with open_folder(placement.directory) as home:
            for each in old:
                home.remove_outdated(each)
    return None
