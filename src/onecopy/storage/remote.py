"""Files below a URL: a bucket, a web server, or anything else that fsspec opens."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from onecopy.errors import MissingError, StorageError
from onecopy.memory.libc import Bytes
from onecopy.storage import client
from onecopy.storage.base import Entry, FileInfo, Storage
from onecopy.storage.urls import Url, is_url, without_credentials


class RemoteFolder(Storage):
    reads_in_flight = client.REQUESTS_IN_FLIGHT

    def __init__(self, url: Url) -> None:
        self._url = url
        self.root = self.name = str(url) if str(url).endswith("://") else str(url).rstrip("/")

    def folders(self) -> list[str]:
        with reaching(self._url):
            return sorted(entry.name for entry in client.scan(self._url) if entry.is_folder)

    def stat(self, path: str) -> FileInfo:
        with self._reaching_root(path):
            return client.stat(self._url_of(path), self.opened_at)

    def read(
        self, path: str, listed: FileInfo | None = None, *, drop_pages: bool = False
    ) -> tuple[Bytes, FileInfo]:
        with self._reaching_root(path):
            return client.read(self._url_of(path), listed, self.opened_at)

    def full_path(self, path: str) -> str:
        path = self._below_root(path)
        return without_credentials(path) if is_url(path) else f"{self.name}/{path.lstrip('/')}"

    def size_hint(self, path: str) -> int:
        return 0

    def _scan(self, folder: str) -> list[Entry]:
        with reaching(self._url):  # A folder that is skipped over a passing fault would shorten the dataset.
            try:
                return client.scan(self._url.join(folder))
            except FileNotFoundError:
                return []

    def _reaching_root(self, path: str) -> AbstractContextManager[None]:
        """An outage of the root's server is no fault of one file. That of another server is."""
        return nullcontext() if is_url(self._below_root(path)) else reaching(self._url, client.OUTAGES)

    def _url_of(self, path: str) -> Url:
        path = self._below_root(path)
        return self._own_url(path) if is_url(path) else self._url.join(path.lstrip("/"))


@contextmanager
def reaching(url: Url, faults: tuple[type[OSError], ...] = (OSError,)) -> Iterator[None]:
    """Report `faults` as those of the storage as a whole, which no other sample would escape."""
    try:
        yield
    except faults as error:
        if isinstance(error, FileNotFoundError):
            raise MissingError(
                f"{url} does not exist.", remedy="Check the name of the bucket or host, and the path."
            ) from None
        raise StorageError(
            f"cannot read {url}: {str(error).rstrip('.')}.",
            remedy="Check the server's address, the network and your credentials. What is cached stays.",
        ) from None
