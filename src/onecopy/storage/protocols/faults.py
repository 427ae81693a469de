"""What a library's error says about the server. Each library has its own classes, and may quote secrets."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any

from onecopy.storage.urls import Url

_NOT_FOUND = (404, 410)
_FORBIDDEN = (401, 403, 407)
_BUSY = (429, 503)
_UNAVAILABLE = (*_BUSY, 408, 502, 504)
_UNSUPPORTED = (501, 505)
# Classes of Python, aiohttp, botocore, httpx and requests. They go by name, since none need be installed.
_NOT_CONNECTED = {
    *("ConnectionRefusedError", "ClientConnectorError", "EndpointConnectionError", "ProxyConnectionError"),
    *("SSLError", "ConnectError"),
}
_CUT_OFF = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"),
    *("IncompleteReadError", "TransportError", "ChunkedEncodingError", "Timeout"),
}


class StatusError(Exception):
    """A web server's refusal."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answers {status} {responses.get(status, '')}".strip())
        self.status, self.headers = status, headers


@dataclass(frozen=True)
class Fault:
    error: BaseException
    status: int = 0  # of HTTP, if the server has answered
    retry_after_seconds: float = 0.0

    @classmethod
    def of(cls, error: BaseException) -> Fault:
        """Look at the causes too: fsspec reports any fault of a web server as a missing file."""
        for cause in _with_causes(error):
            status, headers = _response_of(cause)
            if status >= 400:
                return cls(cause, status, _retry_after(headers))
            if _is_network_fault(cause):
                return cls(cause)
        return cls(error)

    @property
    def is_answer(self) -> bool:
        return bool(self.status) or isinstance(self.error, FileNotFoundError | PermissionError)

    @property
    def is_throttling(self) -> bool:
        return self.status in _BUSY

    @property
    def is_unconnected(self) -> bool:
        return _is_among(self.error, _NOT_CONNECTED)

    @property
    def may_pass(self) -> bool:
        is_servers = self.status >= 500 and self.status not in _UNSUPPORTED
        return is_servers or self._is_unavailable

    @property
    def _is_unavailable(self) -> bool:
        return self.status in _UNAVAILABLE if self.status else _is_network_fault(self.error)

    def as_error(self, url: Url) -> OSError:
        """Return a built-in error without credentials. Only "not found" gives `FileNotFoundError`."""
        error, message = self.error, url.redact(str(self.error))
        if type(error) not in (StatusError, OSError, TimeoutError, FileNotFoundError, PermissionError):
            message = f"{type(error).__name__}: {message}"
        if self.retry_after_seconds:
            message += f", and asks to wait {self.retry_after_seconds:,.0f} s"
        if self.status in _NOT_FOUND or (not self.status and isinstance(error, FileNotFoundError)):
            return FileNotFoundError(message)
        if self.status in _FORBIDDEN or isinstance(error, PermissionError):
            return PermissionError(message)
        if isinstance(error, TimeoutError):
            return TimeoutError(message)
        return ConnectionError(message) if self._is_unavailable else OSError(message)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_among(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _is_network_fault(error: BaseException) -> bool:
    return _is_among(error, _NOT_CONNECTED | _CUT_OFF)


def _response_of(error: BaseException) -> tuple[int, Mapping[str, str]]:
    response: Any = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore's
        facts = response.get("ResponseMetadata", {})
        return facts.get("HTTPStatusCode", 0), facts.get("HTTPHeaders", {})
    holder = error if response is None else response
    statuses = (getattr(holder, name, None) for name in ("status", "status_code", "code"))
    status = next((status for status in statuses if isinstance(status, int)), 0)
    return status, getattr(holder, "headers", None) or {}


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait. The header holds a number or a date; Hugging Face has one of its own."""
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if date := parsedate_tz(text):
        sent = parsedate_tz(headers.get("date", ""))  # The server's clock may differ from ours.
        return max(0.0, mktime_tz(date) - (mktime_tz(sent) if sent else time.time()))
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0.0
