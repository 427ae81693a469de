"""A chart of a job's memory over time."""

import os
from importlib.util import find_spec
from pathlib import Path

from onecopy.cli.diagnostics.top.readings import Reading
from onecopy.errors import ArgumentError, OnecopyError

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_LINES = {
    "True total": {"color": "#0072b2", "linewidth": 2.5},
    "Private in workers": {"color": "#d55e00"},
    "onecopy caches": {"color": "#009e73"},
    "Sum of RSS (counts shared pages again)": {"color": "#888888", "linestyle": ":"},
}


class Chart:
    def __init__(self, path: Path) -> None:
        """Check now all that could go wrong when the recording ends, hours later."""
        if find_spec("matplotlib") is None:
            raise OnecopyError("--plot needs matplotlib. Install it with: pip install 'onecopy[plot]'")
        if path.suffix.lower() not in _FORMATS:
            raise ArgumentError(
                f"cannot draw a chart as {str(path)!r}.", remedy="End its name in .png, .svg or .pdf."
            )
        try:
            is_new = not os.path.lexists(path)
            path.open("ab").close()
            if is_new:
                path.unlink()
        except OSError as error:
            raise ArgumentError(
                f"cannot write {str(path)!r}: {error.strerror}.", remedy="Name a file that you may write to."
            ) from error
        self.path = path
        self._points: list[tuple[float, int, int, int, int]] = []
        self._limit_bytes: int | None = None

    def add(self, reading: Reading) -> None:
        workers = sum(row.usage.own_bytes for row in reading.rows if row.process.role == "worker")
        caches = sum(cache.nbytes for cache in reading.caches if cache.in_ram)
        resident = sum(row.usage.private_bytes + row.usage.shared_bytes for row in reading.rows)
        self._points.append((reading.seconds, reading.total_bytes, workers, caches, resident))
        self._limit_bytes = reading.limit_bytes

    def save(self) -> None:
        from matplotlib.figure import Figure

        seconds, *series = zip(*self._points)
        time_unit, per_unit = ("minutes", 60) if seconds[-1] > 300 else ("seconds", 1)
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for (label, style), values in zip(_LINES.items(), series):
            if any(values):
                points = [second / per_unit for second in seconds], [value / 1e9 for value in values]
                axes.plot(*points, label=label, marker="o" if len(values) == 1 else "", **style)  # type: ignore[arg-type]
        if self._limit_bytes and self._limit_bytes < 2 * max(series[0]):
            axes.axhline(self._limit_bytes / 1e9, color="black", linestyle="--", label="cgroup limit")
        axes.set(xlabel=f"Time ({time_unit})", ylabel="Memory (GB)", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        try:
            figure.savefig(self.path, dpi=120)
        except OSError as error:
            raise OnecopyError(f"cannot write {str(self.path)!r}: {error.strerror}.") from error
