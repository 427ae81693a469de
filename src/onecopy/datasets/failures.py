"""Samples that fail to load: the messages, and substituting another."""

from collections.abc import Callable
from typing import TypeVar

from onecopy.errors import ArgumentError, PassOption, SampleError, UnsupportedError, warn

T = TypeVar("T")

FAILURES_IN_A_ROW = 5
_SUBSTITUTE = PassOption("on_error", "substitute", "to go on without it")


def check_on_error(on_error: str) -> str:
    if on_error not in ("raise", "substitute"):
        raise ArgumentError(f"on_error is {on_error!r}. It must be 'raise' or 'substitute'.")
    return on_error


def load_error(what: str, cause: BaseException) -> SampleError:
    if isinstance(cause, UnsupportedError):  # It names its own way out, and is likely to hit every sample.
        return SampleError(f"cannot store {what}: {cause.problem}", remedy=cause.remedy)
    return SampleError(
        f"cannot load {what}: {type(cause).__name__}: {str(cause).rstrip('.')}.", remedy=_SUBSTITUTE
    )


def broken_source_error(failures: int, first_index: int, last: SampleError) -> SampleError:
    return SampleError(
        f"{failures} samples in a row have failed from index {first_index} on, so the source itself seems "
        f"broken. Check its storage. The last error: {last.problem}"
    )


def warn_of_failure(error: SampleError, consequence: str) -> None:
    warn(f"{error.problem} {consequence}")


def warn_of_substitute(error: SampleError) -> None:
    warn_of_failure(error, "The next sample takes its place.")


def read_or_substitute(read: Callable[[int], T], index: int, length: int) -> T:
    """Read a sample or, failing that, the next that loads: in a sorted dataset, one of the same class."""
    attempts = min(FAILURES_IN_A_ROW, length)
    for step in range(attempts - 1):
        try:
            return read((index + step) % length)
        except SampleError as error:
            warn_of_substitute(error)
    try:
        return read((index + attempts - 1) % length)
    except SampleError as error:
        raise broken_source_error(attempts, index, error) from error
