"""Every error derives from `OnecopyError`, and from the built-in that callers would catch anyway.

Each can be built from one string, because that is how `DataLoader` rebuilds a worker's error.
"""

import contextlib
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from onecopy.stored_names import former_names


@dataclass(frozen=True)
class PassOption:
    """A remedy that is one argument, which Python and the command line spell differently."""

    name: str
    value: object
    purpose: str

    def __str__(self) -> str:
        return f"Pass {self.name}={self.value!r} {self.purpose}."

    def as_flag(self) -> str:
        flag = f"--{self.name.replace('_', '-')}"
        return f"Pass {flag if self.value is True else f'{flag} {self.value}'} {self.purpose}."


class OnecopyError(Exception):
    """The base of every error that onecopy raises. Its message is `problem`, followed by `remedy`.

    Args:
        args: What went wrong, in whole sentences.
        remedy: The way out, where it is given apart from the problem.

    Example:
        >>> try:
        ...     dataset[7]
        ... except onecopy.OnecopyError as error:
        ...     log.warning(error.problem)
    """

    def __init__(self, *args: object, remedy: str | PassOption | None = None) -> None:
        super().__init__(*args)
        self.problem = super().__str__()
        self.remedy = remedy
        if remedy is not None:
            self.args = (f"{self.problem} {remedy}",)


class SampleError(OnecopyError, RuntimeError):
    """A sample could not be loaded, decoded, stored or put into a batch."""


class RandomSourceError(OnecopyError, ValueError):
    """The source draws random numbers, so caching it would freeze one draw."""


class ArgumentError(OnecopyError, ValueError):
    """An argument has a value that cannot be used."""


class UnsupportedError(OnecopyError, TypeError):
    """An object is of a kind that cannot be used."""


class MissingError(OnecopyError, FileNotFoundError):
    """A file or folder is missing, or holds nothing to use."""


class OutOfRangeError(OnecopyError, IndexError):
    """An index lies outside a dataset or list."""


class ReadOnlyError(OnecopyError, TypeError, ValueError, AttributeError):
    """A write to something shared. Tuples, arrays and attributes each refuse with another built-in."""


class StorageError(OnecopyError, RuntimeError):
    """Shared memory or a cache's directory cannot be used."""


class ClusterError(OnecopyError, RuntimeError):
    """Ranks that must work together disagree, or one of them is missing, dead or has failed."""


class OnecopyWarning(UserWarning):
    """The category of every warning that onecopy gives."""


may_warnings_raise = True  # Not under `run`, whose program must go on even under `-W error`.


def warn(message: str) -> None:
    """Warn at the nearest line outside this package."""
    package, frame, level = (f"{Path(__file__).parent}/", contextlib.__file__), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, OnecopyWarning, stacklevel=level)
    except OnecopyWarning:
        if may_warnings_raise:
            raise
        with contextlib.suppress(OSError, ValueError):
            print(f"OnecopyWarning: {message}", file=sys.stderr)


def require_linux() -> None:
    platform: str = sys.platform
    if platform != "linux":
        raise OnecopyError(
            f"onecopy needs Linux, and this platform is {platform!r}. Run it in WSL 2 or a Linux container."
        )


if not TYPE_CHECKING:
    __getattr__ = former_names(__name__)
