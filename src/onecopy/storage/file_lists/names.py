"""What a cell or a column's name looks like: a file, a number, the paths' heading or the labels'."""

import re
from collections.abc import Sequence

NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"  # for Python's `re` and Arrow's RE2
CREDENTIALS = r"://\S*[@?]\S*"  # likewise: the rest of a URL that has a user or a query

_EXTENSION = re.compile(r"[^.\s]\.(?=[0-9]?[a-z])[a-z0-9]{1,7}\Z", re.IGNORECASE)
_PATH = re.compile(r"(image|img|file|video|audio|rel|relative|full)?(path|file|filename|fname|name|id)?s?")
_LABEL = re.compile(r"(label|class|target|category)(e?s|id|idx|index|name)?|y")
_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


class HasCredentials(Exception):
    """A list that was on its way into a file has a URL with a user or a query."""


def is_file(cell: str) -> bool:
    return bool(_EXTENSION.search(cell))


def is_number(cell: str) -> bool:
    return bool(re.match(NUMBER, cell))


def holds_files(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_file, cells)) > len(cells)


def names_path(name: str) -> bool:
    return len(word := bare_word(name)) > 1 and bool(_PATH.fullmatch(word))


def names_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(bare_word(name)))


def names_url(name: str) -> bool:
    return bare_word(name) in ("url", "imageurl", "imgurl")


def names_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def redacted(text: str) -> str:
    """Return a cell or a line as a message may show it."""
    return re.sub(CREDENTIALS, "://...", text)


def bare_word(name: str) -> str:
    return re.sub(r"[ _#-]", "", name.lower())
