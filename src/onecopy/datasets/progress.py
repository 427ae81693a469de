"""One progress display per machine for a fill: a bar on a terminal, plain lines anywhere else."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from onecopy.datasets.statistics import Stats, stats_of
from onecopy.datasets.tree import Reach
from onecopy.memory.segment import REPORT_BYTE
from onecopy.memory.sizes import format_size
from onecopy.text import printable

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0


@contextmanager
def showing_progress(parts: list[Reach], *, bar: bool) -> Iterator[None]:
    """Show how the fill goes, unless another process on the machine already does."""
    segment = parts[0].cache.store.segment
    with closing(segment.lock(REPORT_BYTE)) as lock:
        first = stats_of(parts)
        if first.cached == first.total or not lock.acquire(wait=False):
            yield
            return
        done = threading.Event()
        label = f"onecopy: {printable(segment.identity.name)}"
        show = _show_bar if bar and sys.stderr.isatty() else _show_lines
        thread = threading.Thread(target=show, args=(label, _Meter(parts, first), done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


class _Meter:
    def __init__(self, parts: list[Reach], first: Stats) -> None:
        self.now = self._first = first
        self._parts = parts
        self._started = time.monotonic()

    def read(self, *, last: bool) -> str:
        now = self.now = stats_of(self._parts)
        seconds = time.monotonic() - self._started
        rate = (now.cached - self._first.cached) / seconds
        speed = f"{rate:,.0f} samples/s, {format_size((now.nbytes - self._first.nbytes) / seconds)}/s"
        if last:
            return f"{now}, {speed}, took {timedelta(seconds=round(seconds))}"
        left = timedelta(seconds=round((now.total - now.cached - now.failed) / rate)) if rate > 0 else "?"
        return f"{now}, {speed}, {left} left"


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
