"""`onecopy top`: follow a job's memory."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.live import Live

from onecopy.cli.output import make_console, print_json
from onecopy.cli.signals import termination_as_interrupt
from onecopy.errors import ArgumentError

if TYPE_CHECKING:
    from onecopy.cli.diagnostics.top.chart import Chart
    from onecopy.cli.diagnostics.top.readings import Watch

_NO_JOB = "No PyTorch job of yours is running. Start one, or name any process: onecopy top PID"


def top(
    pid: Annotated[
        int | None,
        typer.Argument(metavar="PID", help="The job's first process. Default: your PyTorch jobs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one reading as JSON, and exit.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record a chart until the job ends, or Ctrl-C.")
    ] = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The time between readings.")] = 1.0,
    duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Stop after this long.")] = None,
) -> None:
    """Show what a training job's processes share, what they copy, and the true total."""
    from onecopy.cli.diagnostics.top.advice import advise
    from onecopy.cli.diagnostics.top.chart import Chart
    from onecopy.cli.diagnostics.top.readings import Watch

    if not 0 < interval <= 86400:
        raise ArgumentError(
            f"--interval is {interval:g}.", remedy="Give a number of seconds above 0, up to 86400."
        )
    if duration is not None and not duration >= 0:
        raise ArgumentError(f"--duration is {duration:g}.", remedy="Give a number of seconds from 0 up.")
    if as_json and plot:
        raise ArgumentError("--json prints one reading, and --plot records many.", remedy="Choose one.")
    watch = Watch(pid)
    if as_json:
        reading = watch.read()
        print_json(reading.to_json() | {"advice": advise(reading)})
    else:
        _follow(watch, Chart(plot) if plot else None, interval, duration)


def _follow(watch: "Watch", chart: "Chart | None", interval: float, duration: float | None) -> None:

    from onecopy.cli.top_view import render

    console, reading = make_console(), watch.read()
    if not reading.rows:
        console.print(_NO_JOB if watch.pid is None else f"Process {watch.pid} has ended.")
        return
    on_screen = sys.stdout.isatty() and not console.is_dumb_terminal
    if duration is None:  # A pipe gets one view, which takes two readings to show growth.
        duration = math.inf if on_screen or chart else interval
    ended = False
    live = Live(console=console, screen=True, auto_refresh=False)
    with termination_as_interrupt(), suppress(KeyboardInterrupt):
        try:
            if on_screen:
                live.start()
            for first in _ticks(interval, duration):
                latest = reading if first else watch.read()
                if ended := not latest.rows:
                    break
                reading = latest
                if chart:
                    chart.add(reading)
                if on_screen:
                    live.update(render(reading, console, fit_height=True), refresh=True)
        finally:
            with suppress(OSError):  # The terminal may have hung up.
                live.stop()
    if chart:
        chart.save()
    console.print(render(reading, console))
    if ended:
        console.print("\nThe job has ended. This was the last reading.")
    if chart:
        console.print(f"\nThe chart is in {str(chart.path)!r}.", soft_wrap=True)


def _ticks(interval: float, duration: float) -> Iterator[bool]:
    """Yield now and after each interval, saying whether it is the first time."""
    end = time.monotonic() + duration
    yield True
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(interval, left))
        yield False
