"""A memoized function's `warm`."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterable

from onecopy.datasets.statistics import Stats
from onecopy.errors import UnsupportedError
from onecopy.fill.calls import call_each
from onecopy.fill.runners import check_workers
from onecopy.results.memoized.call_cache import CallCache


def warm_calls(
    cache: CallCache, instance: object, items: Iterable[object], workers: int | None, progress: bool | None
) -> Stats:
    check_workers(workers)
    if isinstance(items, str | bytes | os.PathLike) or not isinstance(items, Iterable):
        raise UnsupportedError(
            f"warm takes the argument of each call, not one {type(items).__name__}.",
            remedy="Pass a list, such as of paths.",
        )
    listed = items if isinstance(items, list | tuple | range) else list(items)
    counts: Counter[str] = Counter()
    lock = threading.Lock()

    def fill(item: object) -> object:
        is_cached, result = cache.fill(instance, item)
        with lock:
            counts.update(cached=is_cached, failed=result is None)
        return result

    fill.__name__ = cache.name.rpartition(".")[2]
    for item in listed[:1]:  # It may open a file that all calls then use, which threads must not share.
        fill(item)
    if workers is None and not cache.contexts.current(instance).is_thread_safe:
        workers = 0
    for shown in (progress, False):
        counts.clear()
        doubts = cache.doubts
        call_each(fill, listed, workers=workers, progress=shown, stop_when=lambda: cache.store.full)
        if cache.doubts == doubts:
            break
    cached = min(cache.count(), len(listed)) if cache.store.full else int(counts["cached"])
    return Stats(len(listed), cached, int(counts["failed"]), cache.store.nbytes)
