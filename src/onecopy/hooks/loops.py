"""What is noted about each of the user's loops over a loader."""

from __future__ import annotations

import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType

import torch.distributed

from onecopy.attributes import instance_dict, package_of
from onecopy.identity.definitions import is_users
from onecopy.identity.draws.generators import is_users_file
from onecopy.identity.job import of_spawn
from onecopy.identity.passes import datasets_within
from onecopy.system.launchers import current_launch

_PLUMBING = ("__init__", "__iter__", "__next__")  # of a loader's subclass, or of what wraps a loader
_LEAST_ROWS = 200_000  # Such a list takes tens of megabytes in each process.


@dataclass
class Loop:
    """The passes that one line makes over datasets of one class and length."""

    dataset: str
    place: str
    long_list: tuple[str, int] | None  # the name and length of the longest that the dataset holds
    workers: int = 0
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # as in a `Tally`
    waited_seconds: float = 0.0
    earlier_seconds: float = 0.0  # what the passes before this one took
    began: float = 0.0
    latest: float = 0.0  # when this pass last gave a batch

    def begin_pass(self, now: float) -> None:
        self.earlier_seconds, self.began, self.latest = self.seconds, now, now

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + self.latest - self.began


def dataset_name(dataset: object) -> str:
    """Name the user's class, or else the one inside `Subset` and its like."""
    kinds = [type(each) for each in datasets_within(dataset)]
    inner = (kind for kind in kinds if package_of(kind) not in ("torch", "accelerate"))
    return (next(filter(is_users, kinds), None) or next(inner, kinds[-1])).__name__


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
    best = min(frames, key=lambda each: (not _is_users(each), each.f_code.co_name in _PLUMBING))
    return f"{os.path.basename(best.f_code.co_filename)}:{best.f_lineno}"


def _is_users(frame: FrameType) -> bool:
    """A command such as `yolo` is a script too, but one that pip has written."""
    path = frame.f_code.co_filename
    return is_users_file(path) and os.path.dirname(path) != os.path.dirname(sys.executable)


def longest_list(dataset: object) -> tuple[str, int] | None:
    """Find the list or dict that `share` would save most on, by the lengths alone."""
    found = [
        (f"{type(each).__name__}.{name}", len(value))
        for each in datasets_within(dataset)
        if package_of(type(each)) != "onecopy"
        for name, value in instance_dict(each).items()
        if type(value) in (list, dict) and len(value) >= _LEAST_ROWS
    ]
    return max(found, key=lambda entry: entry[1], default=None)


def is_first_rank() -> bool:
    """Tell the process that speaks for its job. One that may be a job of its own does."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    if job := of_spawn():
        return not job.rank
    launch = current_launch()
    return launch is None or not launch.rank or bool(launch.doubt)
