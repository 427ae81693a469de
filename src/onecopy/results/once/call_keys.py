"""What makes one call of a function or class the same as another, in any process and any run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from stat import S_ISDIR, S_ISREG
from typing import Any, NamedTuple

from onecopy.identity.contents import contents_of
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.draws.generators import get_state, global_generators
from onecopy.identity.evidence import opaque_among
from onecopy.identity.files import NOTHING, NamedFile, change_time, could_be_path, look_at, working_directory
from onecopy.identity.hashing import UnstableValueError, fingerprint, qualified_name
from onecopy.memory.segments.header import Identity
from onecopy.system.patches import unhooked

_MOST_FOLDERS, _MOST_NAMES = 16, 64
_MOST_TEXTS = 50_000


class Argument(NamedTuple):
    name: str
    value: object
    is_given: bool  # and not a default


def name_of(target: Callable[..., Any]) -> str:
    """Name the results of a callable. A partial goes by its function."""
    return qualified_name(getattr(target, "func", target))


class _Texts(set[str]):
    """Looks at the file that each text names. It keeps only recent texts, since a table may hold millions."""

    def __init__(self) -> None:
        self.files: dict[str, NamedFile] = {}
        self._directory = working_directory()

    def add(self, text: str) -> None:
        if text not in self and could_be_path(text):
            if len(self) >= _MOST_TEXTS:
                self.clear()
            super().add(text)
            path = os.path.join(self._directory, text)
            if path not in self.files and (file := look_at(path)) != NOTHING:
                self.files[path] = file


class CallKey:
    def __init__(self, target: Callable[..., Any], version: object, arguments: list[Argument]) -> None:
        name = name_of(target)
        texts = _Texts()  # All of them, since a call may read every file of a table.
        inspect_value = partial(contents_of, texts=texts)
        values = {f"its argument {each.name!r}": each.value for each in arguments}
        found = Dependencies(target, values=values, inspect_value=inspect_value)
        given = [(f"its argument {each.name!r}", each.value) for each in arguments if each.is_given]
        for what, value in [*given, ("its version", version)]:
            _check_stable(name, what, value)
        self.opaque = opaque_among(found.values)
        held_open = (file for value in found.values for file in value.contents.files)
        for text in (*held_open, *found.texts):
            texts.add(text)
        self.files = dict(sorted(texts.files.items()))
        self._constants = [text for text in dict.fromkeys(found.constants) if could_be_path(text)][
            :_MOST_NAMES
        ]
        # One call may draw from a generator that it is given, so here the state of that counts.
        shared = set(map(id, global_generators().values()))
        generators = (each for value in found.values for each in value.contents.generators)
        states = [get_state(each) for each in generators if id(each) not in shared]  # type: ignore[arg-type]
        function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
        own_code = getattr(unhooked(function), "__code__", None)
        lineage = fingerprint([name, own_code, found.digest, states, list(self.files)])
        edition = fingerprint(version)
        key = fingerprint([lineage, edition, [(file.place, file.stamp) for file in self.files.values()]])
        self.identity = Identity("once", name, key, version=edition, lineage=lineage)

    def changed_files(self) -> list[str]:
        return [path for path, file in self.files.items() if look_at(path)[:2] != file[:2]]

    def surroundings(self) -> str:
        """Return a digest of what ranks may see differently, and the key therefore leaves out.

        That is the files' ctimes, the folders' mtimes, and what the code's own text names in those folders.
        """
        folders = [path for path, file in self.files.items() if not file.stamp]
        inside = [
            os.path.join(folder, name) for folder in folders[:_MOST_FOLDERS] for name in self._constants
        ]
        changed = [file.changed for file in self.files.values()]
        return fingerprint([changed, list(map(_times, [*folders, *inside]))])


def _times(path: str) -> tuple[int, ...]:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if S_ISDIR(status.st_mode) or S_ISREG(status.st_mode):
            return status.st_mtime_ns, change_time(status)
    return ()


def _check_stable(name: str, what: str, value: object) -> None:
    try:
        fingerprint(value, strict=True)
    except UnstableValueError as error:
        raise UnstableValueError(
            f"once cannot tell calls of {name} apart by {what}: {error}.",
            remedy="Pass plain values, such as a path, and make the object inside the function.",
        ) from error


def bind(target: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> list[Argument]:
    """Name each argument, so that f(1) and f(x=1) are one call."""
    try:
        bound = inspect.signature(target).bind(*args, **kwargs)
    except (TypeError, ValueError):  # It has no signature, or the call will say what is wrong with it.
        return [
            Argument(str(name), value, True) for name, value in [*enumerate(args), *sorted(kwargs.items())]
        ]
    given = set(bound.arguments)
    bound.apply_defaults()
    named = []
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            named += [Argument(keyword, item, True) for keyword, item in sorted(value.items())]
        else:
            named.append(Argument(name, value, name in given))
    return named
