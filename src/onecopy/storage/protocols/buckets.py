"""Amazon's S3 and Google's Cloud Storage."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from onecopy.storage.base import Entry
from onecopy.storage.protocols.base import (
    REQUESTS_IN_FLIGHT,
    Details,
    Part,
    Resource,
    entries_of,
    proxy_settings,
)
from onecopy.storage.protocols.faults import Fault
from onecopy.storage.protocols.patience import Progress
from onecopy.storage.protocols.ranges import PAST_THE_END, RangeRequest

_CHUNK_BYTES = 1 << 20
_S3_SETTINGS = {
    "max_pool_connections": 2 * REQUESTS_IN_FLIGHT,
    # botocore's own user agent, and its checks of our arguments, would take a seventh of a request's time.
    "user_agent": "onecopy",
    "parameter_validation": False,
    # We do the waiting and retrying: botocore's ignore Retry-After, and would look like silence to us.
    "read_timeout": None,
}
_GRPC_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"


class S3Resource(Resource):
    """s3fs drops the ETag that comes with a range, and a fault on a listing's last page loses all others."""

    def entries(self) -> Iterable[Entry]:
        return entries_of(self._list(), self.path)

    def read(self, offset: int, count: int, *, is_whole: bool) -> Part:
        bucket, key, version = self.system.split_path(self.path)
        place = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

        async def fetch(progress: Progress) -> Part:
            request = RangeRequest(self.url, offset, count, is_whole, progress)
            try:
                answer = await self._send("get_object", progress, Range=request.headers["Range"], **place)
            except OSError as error:
                if Fault.of(error).status == PAST_THE_END:
                    return request.part()
                raise
            try:
                head = answer["ResponseMetadata"]
                request.begin(head["HTTPStatusCode"], head["HTTPHeaders"])
                while request.wants_more and (chunk := await answer["Body"].read(_CHUNK_BYTES)):
                    request.add(chunk)
            finally:
                answer["Body"].close()
            return request.part()

        return self._request(fetch)  # type: ignore[no-any-return]

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        key, secret, text = self.url.split_user()
        # A new dict each time, since botocore changes it.
        options = self._options(config_kwargs={**_S3_SETTINGS, "retries": {"total_max_attempts": 1}})
        system = fsspec.filesystem("s3", **options | ({"key": key, "secret": secret} if key else {}))
        system.retries = 1  # Our settings make this instance ours alone.
        return system, text.partition("://")[2].rstrip("/")

    async def _send(self, operation: str, progress: Progress, **arguments: object) -> Any:
        answer = await self.system._call_s3(operation, **self.system.req_kw, **arguments)
        progress()
        return answer

    def _list(self) -> Iterator[Details]:
        bucket, key, _ = self.system.split_path(self.path)
        query = {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": "/"}
        while True:
            page = self._request(partial(self._send, "list_objects_v2", **query))
            for file in page.get("Contents", ()):
                yield {**file, "name": f"{bucket}/{file['Key']}", "type": "file", "size": file["Size"]}
            for folder in page.get("CommonPrefixes", ()):
                yield {"name": f"{bucket}/{folder['Prefix']}", "type": "directory", "size": 0}
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]


class GoogleResource(Resource):
    """gcsfs's default class asks for each bucket's kind over gRPC, whose threads do not survive a fork.

    Its base class speaks only HTTP. A user who sets gcsfs's own switch gets what that selects.
    """

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        kind = fsspec.get_filesystem_class(self.url.protocol)
        if kind.__module__ == "gcsfs.extended_gcsfs" and _GRPC_SWITCH not in os.environ:
            kind = next(base for base in kind.__mro__ if base.__module__ == "gcsfs.core")
        return kind(**self._options(session_kwargs=proxy_settings())), kind._strip_protocol(self.url.secret)
