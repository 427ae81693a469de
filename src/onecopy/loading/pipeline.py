"""Keeping several batches under way, and handing them over in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from onecopy.loading.device import Destination
from onecopy.loading.jobs import Job
from onecopy.loading.order import Task

T = TypeVar("T")


def deliver(
    jobs: Iterator[tuple[Task, Job]], depth: int, destination: Destination
) -> Iterator[tuple[Task, Any]]:
    """Yield finished batches, with `depth` more started and, for a device, the next one on its way there."""
    sent: Iterator[tuple[Task, Callable[[], Any]]]
    sent = ((task, destination.send(job())) for task, job in _ahead(jobs, depth))
    for task, hand_over in sent if destination.is_host else _ahead(sent, 1):
        yield task, hand_over()


def _ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """Take items `depth` early. An error is raised where it belongs, after the items before it."""
    waiting: deque[T] = deque()
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > depth:
                yield waiting.popleft()
    except Exception:
        while waiting:
            yield waiting.popleft()
        raise
    while waiting:
        yield waiting.popleft()
