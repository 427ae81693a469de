"""fsspec's protocol "onecopy", as in "onecopy::s3://bucket/a.parquet". An entry point registers it."""

from __future__ import annotations

import io
from typing import Any

from fsspec.implementations.chained import ChainedFileSystem
from fsspec.utils import stringify_path

from onecopy.readers.files import opening
from onecopy.storage import client
from onecopy.storage.options import StorageOptions
from onecopy.storage.roots import is_archive_name
from onecopy.storage.urls import Url, is_url

_PREFIX = "onecopy://"
_LOCAL = "file://localhost"  # Hugging Face would drop the third slash of "onecopy:///data".
_PLACEMENT = ("max_bytes", "keep", "directory")


class OnecopyFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """Opens files with `onecopy.open`, and leaves listing to the file system that holds them.

    A path is one in the next link of the chain, or a whole URL as in "onecopy://s3://bucket/a.parquet".
    Arguments other than the placement go to that file system.
    """

    protocol = "onecopy"
    cachable = False  # fsspec would keep one for each file.

    def __init__(
        self,
        fo: str | None = None,
        target_protocol: str | None = None,
        target_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._placement = {name: options.pop(name) for name in _PLACEMENT if name in options}
        self._options = {**(target_options or {}), **options}
        is_local = target_protocol in (None, "file", "local")
        self._scheme = "" if is_local else f"{target_protocol}://"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return stringify_path(path).removeprefix("onecopy::").removeprefix(_PREFIX)

    def _open(self, path: str, mode: str = "rb", **_: object) -> io.BufferedReader:
        return opening.open(self._whole(path), mode, storage_options=self._options, **self._placement)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: object) -> bytes:
        with self._open(path) as file:
            start, end, _step = slice(start, end).indices(file.seek(0, io.SEEK_END))
            file.seek(start)
            return file.read(max(0, end - start))

    def info(self, path: str, **options: Any) -> Any:
        try:
            return self._ask("info", path, **options)
        except OSError:
            if not any(map(is_archive_name, self._whole(path).split("/")[:-1])):
                raise
            with self._open(path) as file:
                size = file.seek(0, io.SEEK_END)
            return {"name": self._strip_protocol(path), "size": size, "type": "file"}

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        return self._ask("ls", path, detail=detail, **options)

    def find(self, path: str, maxdepth: int | None = None, withdirs: bool = False, **options: Any) -> Any:
        return self._ask("find", path, maxdepth=maxdepth, withdirs=withdirs, **options)

    def glob(self, path: str, maxdepth: int | None = None, detail: bool = False, **options: Any) -> Any:
        """The names are whole URLs of this protocol, since Hugging Face opens each anew by its name alone."""
        found, whole = self._ask("glob", path, maxdepth=maxdepth, detail=True, **options), self._whole(path)
        scheme = whole.partition("://")[0] + "://" if is_url(whole) else _LOCAL
        named = {_PREFIX + (name if is_url(name) else scheme + name): info for name, info in found.items()}
        return named if detail else list(named)

    def _whole(self, path: str) -> str:
        path = str(self._strip_protocol(path))
        if path.startswith("file://"):
            return path.replace(f"{_LOCAL}/", "/", 1).removeprefix("file://")
        return path if is_url(path) else self._scheme + path

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        return client.call(Url(self._whole(path), StorageOptions(self._options)), method, **options)
