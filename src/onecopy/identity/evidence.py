"""What tells one source or `loader=` from another where no probe does: its code, settings and paths.

It must hold across ranks and runs. So it leaves out the files that the loading code opens for itself, and has
where a path leads in place of how it is spelled.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from onecopy.attributes import is_a
from onecopy.errors import warn
from onecopy.identity.contents import Contents
from onecopy.identity.definitions import innermost, is_code
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.files import could_be_path
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.values import WatchedValue
from onecopy.samples import leaves_of

_MOST_PATHS = 128


class Evidence(NamedTuple):
    code: str  # a digest
    facts: list[tuple[str, object]]  # the label of each value, and what stands for it
    real_paths: dict[str, str]  # by the text that names each
    opaque: str | None  # says which value cannot be told from another. Then the digests prove nothing.
    own_state: list[str]  # the labels of the values that are left out

    @classmethod
    def of(cls, found: Dependencies) -> Evidence:
        data = [value for value in found.values if value.is_data]
        given = [each for each in data if not each.is_assigned]
        own = [value for value in data if _is_own_state(value, given, found.constants)]
        data = [value for value in data if value not in own]
        real_paths = _real_paths(data, found.constants)
        facts: list[tuple[str, object]] = [
            (value.label, real_paths.get(str(value.value)) or value.digest)
            if is_a(value.value, (str, PurePath))
            else (value.label, value.digest)
            for value in data
        ]
        # A function that it was given is a setting too.
        chosen = (each for each in found.values if each.label.startswith("self.") and is_code(each.value))
        facts += [(each.label, qualified_name(innermost(each.value))) for each in chosen]
        return cls(found.code_digest, facts, real_paths, opaque_among(data), [each.label for each in own])

    @property
    def digest(self) -> str:
        return fingerprint([self.code, self.settings()])

    def settings(self, without: Collection[str] = ()) -> str:
        """Return a digest of all but the code, and but the values with some labels."""
        facts = [fact for fact in self.facts if fact[0] not in without]
        return fingerprint([facts, sorted(set(self.real_paths.values()))])


def unhashed(value: object, by_key: bool) -> Contents:
    """Serves `Dependencies` that only have to notice changes."""
    return Contents()


def opaque_among(values: list[WatchedValue]) -> str | None:
    for value in values:
        if value.contents.opaque and not value.is_librarys:
            return f"{value.label}, which holds a {value.contents.opaque}"
    return None


def warn_of_no_sharing(what: str, opaque: str) -> None:
    warn(
        f"{what} reads {opaque}, and nothing tells one of those from another. So its results are neither "
        "kept nor shared with other ranks. Have it make that object at its first load, from a path or other "
        "plain values."
    )


def _is_own_state(value: WatchedValue, given: list[WatchedValue], constants: list[str]) -> bool:
    """Tell a place that loads have yet to fill, or a file that they open from a path that counts anyway."""
    if not value.is_assigned:
        return False
    if value.is_unset or value.contents.opaque:
        return True
    files = [os.path.realpath(file) + "/" for file in value.contents.files]
    if files:
        roots = tuple(f"{real}/" for real in _real_paths(given, constants).values())
        return all(file.startswith(roots) for file in files)
    return type(value.value) is dict and not value.value


def _real_paths(values: list[WatchedValue], constants: list[str]) -> dict[str, str]:
    texts = [text for value in values for text in (*value.texts, *_texts_in_first_rows(value))]
    candidates = list(filter(could_be_path, dict.fromkeys([*texts, *constants])))
    # A file that is not there yet counts by its folder, so that ranks agree while one of them makes it.
    named = (text for text in candidates if os.path.exists(text) or os.path.isdir(os.path.dirname(text)))
    return {text: os.path.realpath(text) for text, _ in zip(named, range(_MOST_PATHS))}


def _texts_in_first_rows(value: WatchedValue) -> list[str]:
    rows = []
    for read_row in value.rows:
        with suppress(LookupError, TypeError):
            rows.append(read_row(0))
    return [str(leaf) for leaf in leaves_of(rows) if is_a(leaf, (str, PurePath))][:_MOST_PATHS]
