"""What is noted about each of the user's loops over a loader."""

from __future__ import annotations

import math
import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any

import torch

from onecopy.attributes import instance_dict, package_of
from onecopy.identity.definitions import is_users, is_users_file
from onecopy.identity.job import of_spawn
from onecopy.identity.passes import datasets_within
from onecopy.samples import leaves_of
from onecopy.system.launchers import current_launch

_PLUMBING = ("__init__", "__iter__", "__next__")  # of a loader's subclass, or of what wraps a loader
_LEAST_ROWS, _LEAST_LIST_BYTES = 10_000, 8_000_000
_WEIGHED_ROWS = 8
_TRIAL_BATCHES = 16


@dataclass
class Loop:
    """The passes that one line makes over datasets of one class and length."""

    dataset: str
    place: str
    samples: int | None
    large_list: tuple[int, str] | None  # the bytes and name of the largest that the dataset holds
    workers: int = 0
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # as in a `Tally`
    idle_batches: int = 0  # made in this process since the last slow one
    explains_itself: bool = False  # Our own `Loader` and datasets do.
    waited_seconds: float = 0.0
    earlier_seconds: float = 0.0  # what the passes before this one took
    began: float = 0.0
    latest: float = 0.0  # when this pass last gave a batch
    untimed = 0  # of its next batches. Only a `Fetching`, which times in its place, leaves any out.

    def begin_pass(self, now: float) -> None:
        self.earlier_seconds, self.began, self.latest = self.seconds, now, now

    def note(self, start: float, end: float) -> None:
        """Count a wait for a batch."""
        self.waited_seconds += end - start
        self.latest = end

    @property
    def is_resting(self) -> bool:
        """Tell a loop whose own process has made a run of quick batches, and never had anything to serve."""
        return self.idle_batches >= _TRIAL_BATCHES and not self.counts

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + self.latest - self.began


def dataset_name(dataset: object) -> str:
    """Name the user's class, or else the one inside `Subset` and its like."""
    kinds = [type(each) for each in datasets_within(dataset)]
    inner = (kind for kind in kinds if package_of(kind) not in ("torch", "accelerate"))
    return (next(filter(is_users, kinds), None) or next(inner, kinds[-1])).__name__


def has_cache(dataset: object) -> bool:
    """Tell a dataset that is, or holds, one of ours."""
    return any(package_of(type(each)) == "onecopy" for each in datasets_within(dataset))


def callers_place() -> str:
    """Name the user's nearest line, or a framework's where the program has none of its own."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("onecopy", "torch") and not frame.f_code.co_filename.startswith("<frozen"):
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        return ""
    best = min(
        frames, key=lambda each: (not _is_users(each.f_code.co_filename), each.f_code.co_name in _PLUMBING)
    )
    return f"{os.path.basename(best.f_code.co_filename)}:{best.f_lineno}"


@lru_cache
def _is_users(path: str) -> bool:
    """Pip has written the script of a command such as `yolo`, and multiprocessing that of a spawned rank."""
    is_written_for_user = path == "<string>" or os.path.dirname(path) == os.path.dirname(sys.executable)
    return is_users_file(path) and not is_written_for_user


def largest_list(dataset: object) -> tuple[int, str] | None:
    """Find the list or dict that `share` would save most on. Unlike `audit`, it takes no time."""
    found = [
        (_weight(value), f"{type(each).__name__}.{name}")
        for each in datasets_within(dataset)
        if package_of(type(each)) not in ("onecopy", "torch")
        for name, value in instance_dict(each).items()
        if type(value) in (list, dict) and len(value) >= _LEAST_ROWS
    ]
    return max((entry for entry in found if entry[0] >= _LEAST_LIST_BYTES), default=None)


def _weight(value: Any, depth: int = 3) -> int:
    """Estimate the bytes of Python's own objects, which a worker copies by reading them, from a few rows."""
    if type(value) not in (list, tuple, dict):
        return sys.getsizeof(value) if type(value) in (str, bytes, int, float) else 100
    rows = list(islice(value.values() if type(value) is dict else value, _WEIGHED_ROWS if depth else 0))
    weighed = sum(_weight(row, depth - 1) for row in rows)
    return sys.getsizeof(value) + weighed * len(value) // (len(rows) or 1)


def side_of_images(batch: object) -> int:
    """Return the side of a square as large as a batch's largest images, or 0 if it has none."""
    images = [leaf for leaf in leaves_of(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim >= 3]
    return max((math.isqrt(math.prod(sorted(each.shape[-3:])[1:])) for each in images), default=0)


def is_first_rank() -> bool:
    """Tell the process that speaks for its job. One that may be a job of its own does."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    if job := of_spawn():
        return not job.rank
    launch = current_launch()
    return launch is None or not launch.rank or bool(launch.doubt)
