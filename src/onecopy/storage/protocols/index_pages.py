"""The files and folders to which a web server's index page links."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

from onecopy.storage.base import Entry

_BARE_AMPERSAND = re.compile(r"&(?!#?\w+;)")  # Python would read "a&region.png" as "a®ion.png".
_URL_IN_TEXT = re.compile(r"https?://[^\s<>\"]+")
_NO_PATHS = ("mailto:", "javascript:", "data:", "tel:")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []
        self._is_in_link = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link.strip())
            self._is_in_link = True

    def handle_endtag(self, tag: str) -> None:
        self._is_in_link &= tag != "a"

    def handle_data(self, data: str) -> None:
        if not self._is_in_link:
            self.found += _URL_IN_TEXT.findall(data)


def entries_in(page: str, folder_urls: Sequence[str]) -> Iterable[Entry]:
    """List what lies in a folder, which has several URLs if the request for it was redirected."""
    links = _Links()
    links.feed(_BARE_AMPERSAND.sub("&amp;", page))
    links.close()
    folders = [(url.hostname, _decoded(url.path)) for url in map(urlsplit, folder_urls)]
    is_folder: dict[str, bool] = {}
    for link in links.found:
        with suppress(ValueError):  # It is no URL.
            name, slash, _ = next(_paths_below(link, folders), "").partition("/")
            if name:
                is_folder[name] = is_folder.get(name, False) or bool(slash)
    return [Entry(*entry) for entry in is_folder.items()]


def _paths_below(link: str, folders: list[tuple[str | None, str]]) -> Iterator[str]:
    if link.startswith(_NO_PATHS):
        return
    # In "12:30.png", what stands before the colon is no scheme.
    target = urlsplit(link if "://" in link or link.startswith("/") else f"./{link}")
    path = _decoded(target.path)
    for host, folder in folders:
        inside = f"{folder.rstrip('/')}/"
        # A page whose URL has no final slash may start its links with the folder's own name.
        from_parent = posixpath.normpath(posixpath.join(posixpath.dirname(folder), path))
        is_from_parent = not folder.endswith("/") and from_parent.startswith(inside)
        whole = from_parent if is_from_parent else posixpath.normpath(posixpath.join(inside, path))
        if target.hostname in (None, host) and whole.startswith(inside):
            yield whole[len(inside) :] + "/" * path.endswith("/")


def _decoded(path: str) -> str:
    return unquote(path, errors="surrogateescape")
