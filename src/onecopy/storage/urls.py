"""URLs as text, and keeping the credentials in them out of names, messages and files."""

from __future__ import annotations

import re
from multiprocessing.reduction import ForkingPickler
from urllib.parse import quote, unquote

from xxhash import xxh3_128_hexdigest

from onecopy.errors import MissingError
from onecopy.storage.options import NO_OPTIONS, StorageOptions

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
# A password may hold "/", as Amazon's secret keys do, or "?". A number in its place is a port, but not on S3.
_USER = re.compile(r"(?<=://)([^/?]*|[^/?@:\[]+:(?!\d+[/?]|:)[^@]*|(?<=s3://)[^/?@:]+:[^@]*)@")
_QUERY = re.compile(r"\?(?![0-9a-f]{32}(?:$|/|::))(.+?)(?=::|$)")
_AZURE = ("abfs://", "abfss://", "az://")  # Here a container stands before the @.


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def refuse_mangled_url(path: str) -> None:
    """Call it before a local path is shown as missing. These messages leave out what may hold credentials."""
    if scheme := re.match(r"\w\w+:/", path):
        raise MissingError(f"a path starts with {scheme[0]!r}: Path drops a slash, so give a URL as a str.")
    if "://" in path:
        raise MissingError(f"a URL starts with {path.partition('://')[0]!r}, which is no protocol.")


def without_credentials(url: str) -> str:
    """Drop a URL's user and password. A query may be a signature or name the file, so it leaves a digest."""
    if not is_url(url):
        return url
    if not url.startswith(_AZURE):
        url = _USER.sub("", url)
    return _QUERY.sub(lambda query: "?" + xxh3_128_hexdigest(query[1].encode(errors="replace")), url)


class Url:
    """A URL that shows its credentials only in `secret`. Worker processes get them; a saved file does not."""

    def __init__(self, secret: str, options: StorageOptions = NO_OPTIONS) -> None:
        self.secret = secret
        self.options = options

    def __str__(self) -> str:
        return without_credentials(self.secret)

    def __reduce__(self) -> tuple[type[Url], tuple[str]]:
        return Url, (str(self),)

    def __deepcopy__(self, memo: object) -> Url:
        return self

    @property
    def protocol(self) -> str:
        return self.secret.partition("://")[0]

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def is_chain(self) -> bool:
        """Whether it is several URLs, as in `zip://a::s3://b`. A key or a web address may hold "::" too."""
        return "::" in self.secret and self.protocol not in ("s3", "s3a", "http", "https")

    @property
    def origin(self) -> str:
        """The protocol with the host or bucket."""
        return "/".join(str(self).partition("?")[0].split("/")[:3])

    def parts(self) -> tuple[str, str]:
        """Split the URL where its path ends: before a query, or the next link of an fsspec chain."""
        end = re.search(r"://(?:\[[^]]*\])?.*?(?=\?|::|$)", self.secret)
        at = end.end() if end else len(self.secret)
        return self.secret[:at], self.secret[at:]

    def join(self, path: str) -> Url:
        if not path:
            return self
        start, rest = self.parts()
        below = quote(path, errors="surrogateescape") if self.is_http else path
        return Url(f"{start.removesuffix('/')}/{below}{rest}", self.options)

    def split_user(self) -> tuple[str, str, str]:
        """Return the user, the password, and the URL without them."""
        found = _USER.search(self.secret)
        user, _, password = (found[1] if found else "").partition(":")
        return unquote(user), unquote(password), _USER.sub("", self.secret, count=1)

    def redact(self, message: str) -> str:
        """Take the credentials out of a library's message."""
        for secret in (*_USER.findall(self.secret), *_QUERY.findall(self.secret)):
            message = message.replace(f"{secret}@", "").replace(f"?{secret}", "")
        return re.sub(r"\w+://\S+", lambda url: without_credentials(url[0]), self.options.redact(message))


ForkingPickler.register(Url, lambda url: (Url, (url.secret, url.options)))
