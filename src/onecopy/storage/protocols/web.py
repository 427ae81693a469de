"""Web servers. fsspec gives the session; its own requests hide the status and headers that we need."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from onecopy.storage.base import Entry
from onecopy.storage.protocols.base import Details, Part, Resource, proxy_settings
from onecopy.storage.protocols.index_pages import entries_in
from onecopy.storage.protocols.patience import Progress
from onecopy.storage.protocols.ranges import UNCOMPRESSED, RangeRequest, check_status, content_size

_PAGE_TYPES = ("text/html", "application/xhtml+xml")
_COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz")


class WebResource(Resource):
    def details(self, since: float | None) -> Details:
        return self._request(lambda _: self._describe())  # type: ignore[no-any-return]

    def entries(self) -> Iterable[Entry]:
        page, found_at = self._request(self._read_page)
        return entries_in(page, [found_at, str(self.url)])

    def read(self, offset: int, count: int, *, is_whole: bool) -> Part:
        async def fetch(progress: Progress) -> Part:
            request = RangeRequest(self.url, offset, count, is_whole, progress)
            async with self._send("GET", request.headers) as response:
                request.begin(response.status, self._headers_of(response))
                while request.wants_more and (chunk := await response.content.readany()):
                    request.add(chunk)
            return request.part()

        return self._request(fetch)  # type: ignore[no-any-return]

    def _connect(self) -> tuple[Any, str]:
        import aiohttp
        import fsspec

        # aiohttp would end any request after five minutes, however steadily it is served.
        settings = {"timeout": aiohttp.ClientTimeout(), **proxy_settings()}
        return fsspec.filesystem(self.url.protocol, **self._options(client_kwargs=settings)), self.url.secret

    @asynccontextmanager
    async def _send(self, method: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
        session, given = await self.system.set_session(), self.system.kwargs
        arguments = {**given, "headers": {**(given.get("headers") or {}), **headers}}
        if self._is_compressed_file:
            arguments["auto_decompress"] = False
        async with session.request(method, self.system.encode_url(self.path), **arguments) as response:
            yield response

    @property
    def _is_compressed_file(self) -> bool:
        """Flask and Apache give such a file's own compression as the answer's `Content-Encoding`."""
        return self.url.parts()[0].lower().endswith(_COMPRESSED_SUFFIXES)

    def _headers_of(self, response: Any) -> Mapping[str, str]:
        if not self._is_compressed_file:
            return response.headers  # type: ignore[no-any-return]
        headers = response.headers.copy()
        headers.popall("content-encoding", None)
        return headers  # type: ignore[no-any-return]

    async def _ping(self) -> None:
        async with self._send("HEAD", {}):
            pass

    async def _describe(self) -> Details:
        """A server may know no HEAD, and a signed URL allows none. Then GET, and leave the body unread."""
        from aiohttp import ServerDisconnectedError

        with suppress(ServerDisconnectedError):
            async with self._send("HEAD", UNCOMPRESSED) as response:
                headers = self._headers_of(response)
                if response.status in (429, 503) or (response.ok and content_size(headers) >= 0):
                    return _details_of(response.status, headers)
        async with self._send("GET", UNCOMPRESSED) as response:
            return _details_of(response.status, self._headers_of(response))

    async def _read_page(self, progress: Progress) -> tuple[str, str]:
        """Return an index page, and the URL at which it was found."""
        chunks = []
        async with self._send("GET", {}) as response:
            check_status(response.status, response.headers)
            if "Content-Type" not in response.headers or response.content_type in _PAGE_TYPES:
                async for chunk in response.content.iter_any():
                    progress()
                    chunks.append(chunk)
        # A link's bytes go back to the server as they are, whatever the page's encoding.
        return b"".join(chunks).decode(errors="surrogateescape"), str(response.url)


def _details_of(status: int, headers: Mapping[str, str]) -> Details:
    check_status(status, headers)
    versions = {name: headers.get(name) for name in ("ETag", "Last-Modified")}
    return {"type": "file", "size": content_size(headers), **versions}
