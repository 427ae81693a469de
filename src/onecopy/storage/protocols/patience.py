"""Waiting for a request, and making it again.

1. A server is dead only if no request on this machine has heard from it for twice `PATIENCE_SECONDS`.
   Halfway, one small request asks for a sign of life.
2. A request that makes no progress is lost only if later ones are answered. One in a long queue is not.
3. A fault that may pass is retried for as long, and throttling for as long as other requests get through.
4. `Retry-After` holds back every request to that server.
5. Once a server has been given up, requests get one try each, until one succeeds or a while has passed.
"""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

from onecopy.errors import OnecopyError
from onecopy.storage.protocols import signs_of_life
from onecopy.storage.protocols.faults import Fault
from onecopy.storage.urls import Url

T = TypeVar("T")
Progress = Callable[[], None]  # A request calls it whenever bytes arrive.

PATIENCE_SECONDS = 7.0
_LONGEST_RETRY_AFTER_SECONDS = 300.0  # Hugging Face counts requests in windows this long.
_FEWEST_TRIES = 3

_jitter = random.SystemRandom()  # The user's generators must not notice a retry.


class _SilenceError(TimeoutError):
    """The server is dead."""


@dataclass
class _Server:
    """What this process knows of a server, as times of `time.monotonic`."""

    origin: str
    heard: float = -math.inf
    served: float = -math.inf  # A request succeeded.
    pinged: float = -math.inf
    given_up: float = -math.inf
    not_before: float = -math.inf
    newest_answered: float = -math.inf  # The start of that request.

    def note_end(self, started: float, request: Future[Any]) -> None:
        if not request.cancelled() and ((error := request.exception()) is None or Fault.of(error).is_answer):
            self.heard, self.newest_answered = time.monotonic(), max(self.newest_answered, started)


@lru_cache(maxsize=4096)
def _server_at(origin: str) -> _Server:
    return _Server(origin)


def request(
    url: Url, start: Callable[[Progress], Future[T]], ping: Callable[[], Future[Any]], unseen_seconds: float
) -> T:
    """Return the result of a request, or raise a built-in `OSError` without credentials.

    Args:
        start: Begins one try.
        ping: Begins a request that the server can answer at once.
        unseen_seconds: How long it may work without reporting progress, beyond the usual patience.
    """
    server, began = _server_at(url.origin), time.monotonic()
    is_last_try = server.given_up > max(server.served, began - 2 * PATIENCE_SECONDS)
    pause = PATIENCE_SECONDS / 100
    for tries in itertools.count(1):
        while (left := server.not_before - time.monotonic()) > 0:
            time.sleep(left)
        stall_seconds = 2 * PATIENCE_SECONDS * 2 ** min(tries, _FEWEST_TRIES) + unseen_seconds
        try:
            result = _try_once(server, start, ping, stall_seconds)
        except (OnecopyError, MemoryError):
            raise
        except Exception as error:
            fault = Fault.of(error)
        else:
            server.served = time.monotonic()
            return result
        if not _is_worth_repeating(fault, server):
            break
        now, since = time.monotonic(), max(began, server.served) if fault.is_throttling else began
        if is_last_try or (tries >= _FEWEST_TRIES and now - since > 2 * PATIENCE_SECONDS):
            server.given_up = now
            break
        server.not_before = max(server.not_before, now + fault.retry_after_seconds)
        time.sleep(pause * _jitter.uniform(0.75, 1.25))
        pause = min(2 * pause, PATIENCE_SECONDS / 2)
    raise fault.as_error(url) from None


def _is_worth_repeating(fault: Fault, server: _Server) -> bool:
    is_wrong_address = fault.is_unconnected and server.heard == -math.inf
    if is_wrong_address or isinstance(fault.error, _SilenceError):
        return False
    return fault.may_pass and fault.retry_after_seconds <= _LONGEST_RETRY_AFTER_SECONDS


def _try_once(
    server: _Server,
    start: Callable[[Progress], Future[T]],
    ping: Callable[[], Future[Any]],
    stall_seconds: float,
) -> T:
    progressed = started = time.monotonic()

    def progress() -> None:
        nonlocal progressed
        server.heard = progressed = time.monotonic()

    answer = start(progress)
    running: list[Future[Any]] = [answer]
    try:
        silent_seconds, checked = 0.0, started
        while not wait([answer], PATIENCE_SECONDS / 8).done:
            now = time.monotonic()
            if server.heard > checked:
                silent_seconds = 0.0
                signs_of_life.announce(server.origin, PATIENCE_SECONDS)
            else:  # Counted in turns, so that the time in which this process was suspended is no silence.
                silent_seconds += PATIENCE_SECONDS / 8
            checked = now
            is_overdue = silent_seconds >= 2 * PATIENCE_SECONDS
            if is_overdue and not signs_of_life.is_announced(server.origin, PATIENCE_SECONDS):
                raise _SilenceError(f"the server has not answered for {silent_seconds:.0f} s")
            if now - progressed > stall_seconds and server.newest_answered > progressed + stall_seconds / 2:
                raise TimeoutError(f"the server has left a request unanswered for {now - progressed:.0f} s")
            if silent_seconds >= PATIENCE_SECONDS and now - server.pinged > PATIENCE_SECONDS:
                server.pinged = now
                running.append(ping())
                running[-1].add_done_callback(partial(server.note_end, now))
        server.note_end(started, answer)
        return answer.result()
    finally:
        for future in running:
            future.cancel()
