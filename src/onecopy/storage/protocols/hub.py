"""The Hugging Face Hub.

Its file system lists a file's folder before it opens the file, once in each thread, and never again. Here
all threads share listings that know their age, and ranges are fetched with the library's own session.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from onecopy.storage.base import Entry
from onecopy.storage.protocols.base import Details, Part, Resource, entries_of, settle
from onecopy.storage.protocols.patience import Progress
from onecopy.storage.protocols.ranges import RangeRequest
from onecopy.storage.protocols.recent import RecentAnswers

_REUSE_SECONDS = 10.0
_RENEWAL_SECONDS = 60.0
_ABANDONED_SECONDS = 600.0  # ends the thread of a request that we have given up
_CHUNK_BYTES = 1 << 16


@dataclass
class _Listing:
    details: dict[str, Details]  # by name
    asked_for: set[str] = field(default_factory=set)


_systems = RecentAnswers[Any]()
_listings = RecentAnswers[_Listing]()


class HubResource(Resource):
    def details(self, since: float | None) -> Details:
        """Without `since`, one listing serves a run of different files, and a second look at one is fresh."""
        if self._is_repository():
            return {"type": "directory"}
        folder, _, name = self.path.rpartition("/")
        now = time.monotonic()
        listing = self._listing(folder, now - _REUSE_SECONDS if since is None else since)
        if since is None and (name in listing.asked_for or name not in listing.details):
            listing = self._listing(folder, now)
        listing.asked_for.add(name)
        if name not in listing.details:
            raise FileNotFoundError(str(self.url))
        return listing.details[name]

    def entries(self) -> Iterable[Entry]:
        return entries_of(self._listing(self.path, time.monotonic()).details.values(), self.path)

    def read(self, offset: int, count: int, *, is_whole: bool) -> Part:
        def fetch(progress: Progress) -> Part:
            request = RangeRequest(self.url, offset, count, is_whole, progress)
            with self._get(request.headers) as (response, chunks):
                request.begin(response.status_code, response.headers)
                while request.wants_more and (chunk := next(chunks, b"")):
                    request.add(chunk)
            # A large file comes from another host, and only the redirection there names its hash.
            linked = (step.headers.get("x-linked-etag") for step in [*response.history, response])
            part = request.part()
            return part._replace(version=next(filter(None, linked), part.version))

        part: Part = self._request(fetch)
        return part if is_whole else part._replace(version=self._as_listed(str(part.version)))

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        kind = fsspec.get_filesystem_class("hf")
        options = fsspec.config.apply_config(kind, self._options())
        self._account = repr(options)
        # It is renewed, since it would remember for good that a repository is missing.
        system = _systems.get(
            self._account,
            time.monotonic() - _RENEWAL_SECONDS,
            lambda: kind(**{**options, "skip_instance_cache": True}),
        )
        return system, kind._strip_protocol(self.url.secret)

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        """Work in another thread, since the library's listings have no timeout."""
        answer: Future[Any] = Future()
        threading.Thread(target=settle, args=(answer, work), name="onecopy", daemon=True).start()
        return answer

    def _ping(self) -> None:
        from huggingface_hub import get_session

        get_session().head(self.system.endpoint, timeout=_ABANDONED_SECONDS)

    def _listing(self, folder: str, since: float) -> _Listing:
        def fetch(progress: Progress) -> _Listing:
            found = self.system.ls(folder, detail=True, refresh=True, expand_info=False)
            return _Listing({details["name"].rpartition("/")[2]: details for details in found})

        return _listings.get((self._account, folder), since, lambda: self._request(fetch, math.inf))

    def _as_listed(self, etag: str) -> object:
        """Translate an ETag into the version that a listing gives to that content."""
        folder, _, name = self.path.rpartition("/")
        details = self._listing(folder, 0.0).details.get(name, {})
        hashes = details.get("blob_id"), (details.get("lfs") or {}).get("sha256"), details.get("xet_hash")
        return details.get("blob_id") if etag.removeprefix("W/").strip('"') in hashes else None

    def _is_repository(self) -> bool:
        place = self._request(lambda _: self.system.resolve_path(self.path))
        return not (place.path_in_repo if hasattr(place, "repo_id") else place.path)

    @contextmanager
    def _get(self, headers: Mapping[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
        """Yield the head of the answer, and its body as it arrives."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        system = self.system
        session: Any = get_session()
        if hasattr(place := system.resolve_path(self.path), "repo_id"):
            where = {"repo_type": place.repo_type, "revision": place.revision, "endpoint": system.endpoint}
            url = hf_hub_url(place.repo_id, place.path_in_repo, **where)
        else:  # It lies in one of the Hub's buckets.
            url = system.url(self.path)
        headers = {**build_hf_headers(token=system.token), **headers}
        if callable(session.stream):
            with session.stream("GET", url, headers=headers, timeout=_ABANDONED_SECONDS) as response:
                yield response, response.iter_bytes()
        else:  # Before version 1, the library used requests.
            with session.get(url, headers=headers, timeout=_ABANDONED_SECONDS, stream=True) as response:
                yield response, response.iter_content(_CHUNK_BYTES)
