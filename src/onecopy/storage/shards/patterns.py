"""From a brace pattern, a glob, a folder or a list of those to the places of shards."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain, islice, pairwise
from typing import TypeVar

from onecopy.errors import ArgumentError, MissingError, UnsupportedError
from onecopy.storage import client
from onecopy.storage.archives.archive import SUFFIXES
from onecopy.storage.base import Entry, is_hidden
from onecopy.storage.options import StorageOptions
from onecopy.storage.remote import reaching
from onecopy.storage.urls import Url, is_url, refuse_mangled_url, without_credentials

T = TypeVar("T")
Place = str | Url

MAX_SHARDS = 500_000
_MOST_BRACES = 100
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})(?:\.\.([1-9]\d{0,17}))?|([a-zA-Z])\.\.([a-zA-Z])")
_EXAMPLE = "Give a pattern such as 'train-{000..127}.tar' or 'train/*.tar', a folder, or a list."


def find_shards(shards: object, options: StorageOptions) -> list[Place]:
    """Return shards in the order given. Those of a glob or a folder are sorted by name."""
    patterns = shards if isinstance(shards, Iterable) and not isinstance(shards, str | bytes) else [shards]
    names = _limited(chain.from_iterable(_names(_checked(pattern)) for pattern in patterns))
    places = _limited(chain.from_iterable(_matches(name, options) for name in names))
    if not places:
        raise MissingError("the list names no shard.", remedy=_EXAMPLE)
    return places


def _limited(items: Iterator[T]) -> list[T]:
    if len(some := list(islice(items, MAX_SHARDS + 1))) > MAX_SHARDS:
        raise ArgumentError(
            f"shards names more than {MAX_SHARDS:,} files.",
            remedy="Check the pattern's ranges, or join several datasets with ConcatDataset.",
        )
    return some


def _checked(pattern: object) -> str:
    if not isinstance(pattern, str | bytes | os.PathLike):
        raise UnsupportedError(f"a shard is given as a {type(pattern).__name__}.", remedy=_EXAMPLE)
    text = os.path.expanduser(os.fsdecode(pattern).removeprefix("file://"))
    # These messages leave out the text, which may hold credentials.
    if text.startswith("pipe:"):
        raise UnsupportedError("a shard cannot be a 'pipe:' command.", remedy="Give the URL that it reads.")
    if re.search(r"\.tar::.*\.tar", text):
        raise ArgumentError("shards has patterns that are joined by '::'.", remedy="Give them as a list.")
    if not text or "\0" in text or text.count("{") > _MOST_BRACES:
        raise ArgumentError(
            f"a shard's name is empty, or has a null character or over {_MOST_BRACES} braces.",
            remedy=_EXAMPLE,
        )
    return text


def _names(pattern: str) -> Iterable[str]:
    return [pattern] if "{" in pattern and os.path.lexists(pattern) else _expand_braces(pattern)


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand `{008..011}` and `{a,b}` as a shell does, but lazily, so that a huge range can be refused."""
    start = pattern.find("{")
    while start >= 0:
        if group := _group_at(pattern, start):
            choices, end = group
            for choice in choices:
                yield from (pattern[:start] + rest for rest in _expand_braces(choice + pattern[end:]))
            return
        start = pattern.find("{", start + 1)
    yield pattern


def _group_at(pattern: str, start: int) -> tuple[Iterable[str], int] | None:
    """Return the choices of the braces that open at `start`, and where they end. None if they are text."""
    depth, bounds = 0, [start]
    for position in range(start, len(pattern)):
        depth += {"{": 1, "}": -1}.get(pattern[position], 0)
        if not depth or (depth == 1 and pattern[position] == ","):
            bounds.append(position)
        if not depth:
            choices = [pattern[before + 1 : after] for before, after in pairwise(bounds)]
            if len(choices) > 1:
                return choices, position + 1
            found = _RANGE.fullmatch(choices[0])
            return (_sequence(*filter(None, found.groups())), position + 1) if found else None
    return None


def _sequence(first: str, last: str, step: str = "1") -> Iterator[str]:
    low, high = (ord(end) if end.isalpha() else int(end) for end in (first, last))
    numbers = range(low, high + 1, int(step)) if low <= high else range(low, high - 1, -int(step))
    if first.isalpha():
        return map(chr, numbers)
    is_padded = any(len(end) > 1 and end[0] == "0" for end in (first, last))
    return (str(number).zfill(max(len(first), len(last)) if is_padded else 0) for number in numbers)


def _matches(name: str, options: StorageOptions) -> Iterable[Place]:
    found = _matches_at_url(Url(name, options)) if is_url(name) else _local_matches(name)
    if not found:
        raise MissingError(f"{without_credentials(name)!r} matches no tar file.", remedy=_EXAMPLE)
    return found


def _local_matches(name: str) -> list[str]:
    refuse_mangled_url(name)
    if name != glob.escape(name) and not os.path.lexists(name):
        return [path for path in sorted(glob.iglob(name, recursive=True)) if not os.path.isdir(path)]
    if _is_shard_name(name) or not os.path.isdir(name):
        return [name]
    return list(filter(_is_shard_name, sorted(glob.iglob(os.path.join(glob.escape(name), "*")))))


def _matches_at_url(url: Url) -> list[Url]:
    """A question mark starts a URL's query, so only `*` and `[` make a glob."""
    start, rest = url.parts()
    steps = start.split("/")
    host = max(2, start.count("/", 0, start.rfind("@") + 1) if str(url) != start + rest else 0)
    for depth in range(host + 1, len(steps)):
        if "*" in steps[depth] or "[" in steps[depth]:
            top = Url("/".join(steps[:depth]) + rest, url.options)
            return sorted(_glob(top, steps[depth:]), key=str)
    if _is_shard_name(start) or (not start.endswith("/") and _is_file(url)):
        return [url]
    return [url.join(each.name) for each in _entries(url) if not each.is_folder and _is_shard_name(each.name)]


def _glob(folder: Url, steps: list[str]) -> Iterator[Url]:
    step, *below = steps
    if step == "**":
        yield from _glob(folder, below or ["*"])
    for entry in _entries(folder):
        if step == "**":
            if entry.is_folder:
                yield from _glob(folder.join(entry.name), steps)
        elif entry.is_folder == bool(below) and fnmatchcase(entry.name, step):
            yield from _glob(folder.join(entry.name), below) if below else [folder.join(entry.name)]


def _entries(folder: Url) -> list[Entry]:
    with reaching(folder):
        return sorted(entry for entry in client.scan(folder) if not is_hidden(entry.name))


def _is_file(url: Url) -> bool:
    """A web server answers for a folder as for a file, so there the name decides."""
    if url.is_http:
        return "." in "".join(str(url).split("/")[3:][-1:]) or bool(url.parts()[1])
    with reaching(url), suppress(IsADirectoryError):
        client.stat(url)
        return True
    return False


def _is_shard_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.lower().endswith(".zip")
