"""Answers that threads share, so that many who ask at once cost one request."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_KEYS = 4096


class _Answer(Generic[T]):
    value: T

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.asked = -math.inf


class RecentAnswers(Generic[T]):
    """One for a module. A forked process starts with none, since a thread may have held a lock."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def get(self, key: Hashable, since: float, ask: Callable[[], T]) -> T:
        """Return an answer that was asked for at the `time.monotonic` of `since`, or later."""
        with self._lock:
            answer = self._answer_for(key)
        with answer.lock:
            if answer.asked < since:
                asked = time.monotonic()
                answer.value = ask()
                answer.asked = asked
            return answer.value

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._answer_for: Callable[[Hashable], _Answer[T]] = lru_cache(_MOST_KEYS)(lambda key: _Answer())
