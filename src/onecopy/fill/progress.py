"""One progress display per machine for a fill: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta

from onecopy.datasets.statistics import Stats, nbytes_of
from onecopy.datasets.tree import Selection
from onecopy.fill.plan import count_quickly
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.memory.segments.segment import REPORT_BYTE
from onecopy.memory.sizes import format_size
from onecopy.text import printable

with GeneratorWatch():  # Importing rich draws from Python's generator.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0


@contextmanager
def showing_progress(parts: list[Selection], wanted: bool | None, *, bar: bool = True) -> Iterator[None]:
    """Show how full some caches are, unless another process on the machine already does."""
    if wanted is False or not parts:
        yield
        return
    segment = parts[0].cache.store.segment
    with closing(segment.lock(REPORT_BYTE)) as lock:
        meter = _Meter(lambda: _so_far(parts), str)
        if meter.now.cached == meter.now.total or not lock.acquire(wait=False):
            yield
            return
        with _showing(segment.identity.name, meter, bar):
            yield


@contextmanager
def showing_count(
    name: str,
    total: int,
    finished: Callable[[], int],
    wanted: bool | None,
    *,
    bar: bool = True,
    unit: str = "samples",
) -> Iterator[None]:
    """Show how many of this process's own loads have finished."""
    meter = _Meter(
        lambda: Stats(total, finished(), 0, 0), lambda now: f"{now.cached:,} of {total:,} read", unit
    )
    with _showing(name, meter, bar) if total and wanted is not False else nullcontext():
        yield


def _so_far(parts: list[Selection]) -> Stats:
    rows = [(part.total, *count_quickly(part)) for part in parts]
    total, cached, failed = map(sum, zip(*rows))
    return Stats(total, cached, failed, nbytes_of(parts))


@contextmanager
def _showing(name: str, meter: _Meter, bar: bool) -> Iterator[None]:
    show, done = _show_bar if bar and sys.stderr.isatty() else _show_lines, threading.Event()
    thread = threading.Thread(target=show, args=(f"onecopy: {printable(name)}", meter, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _Meter:
    def __init__(
        self, measure: Callable[[], Stats], describe: Callable[[Stats], str], unit: str = "samples"
    ) -> None:
        self.now = self._first = measure()
        self._measure = measure
        self._describe = describe
        self._unit = unit
        self._started = time.monotonic()

    def read(self, *, last: bool) -> str:
        now = self.now = self._measure()
        seconds = time.monotonic() - self._started
        rate = (now.cached - self._first.cached) / seconds
        text = f"{self._describe(now)}, {rate:,.{1 if rate < 10 else 0}f} {self._unit}/s"
        if now.nbytes:
            text += f", {format_size((now.nbytes - self._first.nbytes) / seconds)}/s"
        if last:
            return f"{text}, took {timedelta(seconds=round(seconds))}"
        left = timedelta(seconds=round((now.total - now.cached - now.failed) / rate)) if rate > 0 else "?"
        return f"{text}, {left} left"


def _show_lines(label: str, meter: _Meter, done: threading.Event) -> None:
    last, pause = False, 1.0
    while not last:
        last, pause = done.wait(pause), _LINE_SECONDS
        print(f"{label}: {meter.read(last=last)}", file=sys.stderr, flush=True)


def _show_bar(label: str, meter: _Meter, done: threading.Event) -> None:
    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    console.print(label, markup=False, highlight=False, emoji=False)
    with Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task, last = bar.add_task("", total=meter.now.total), False
        while not last:
            last = done.wait(_BAR_SECONDS + meter.now.total / 1e8)  # Counting takes a nanosecond a sample.
            text = meter.read(last=last)
            bar.update(task, description=text, completed=meter.now.cached + meter.now.failed, refresh=True)
