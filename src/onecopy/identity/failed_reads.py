"""Noticing that a read failed inside a load which went on, as with `except OSError: return zeros`.

Only code that catches errors is traced, so other loads lose no time.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from onecopy.identity.bytecode import names_in, with_inner
from onecopy.identity.definitions import is_well_known
from onecopy.system.io_counters import bytes_moved

_FLOW_OF_CONTROL = (LookupError, StopIteration, ImportError)


class FailedReads:
    """What may hide a failed read in some functions."""

    def __init__(self, functions: Iterable[FunctionType]) -> None:
        codes = [
            each.__code__ for each in functions if not is_well_known(each) or each.__name__ == "__getitem__"
        ]
        self.catching = {inner for code in codes for inner in with_inner(code) if _catches(inner)}
        # OpenCV's reader raises nothing, so its failure shows only in that no bytes arrive.
        self.must_read = any("imread" in names_in(code) for code in codes)


class FailureWatch:
    """A context for one load, on one thread."""

    def __init__(self, reads: FailedReads) -> None:
        self.failure: str | None = None
        self._reads = reads

    def __enter__(self) -> FailureWatch:
        self._bytes = bytes_moved().read if self._reads.must_read else 0
        self._outer = sys.gettrace()
        if self._reads.catching:
            sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        if sys.gettrace() == self._on_call:  # Unless a debugger has started meanwhile.
            sys.settrace(self._outer)
        if self._bytes and bytes_moved().read == self._bytes:
            self.failure = self.failure or "imread read nothing"

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code not in self._reads.catching:
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and not self.failure and _may_be_failed_read(*argument[1:]):
            self.failure = f"{type(argument[1]).__name__}: {argument[1]!s:.200}"
        return self._on_event


def _may_be_failed_read(error: BaseException, traceback: TracebackType | None) -> bool:
    """Readers raise all kinds of errors, but code raises few of them in its own lines."""
    if not isinstance(error, Exception) or isinstance(error, _FLOW_OF_CONTROL):
        return False
    callee = traceback and traceback.tb_next
    if isinstance(error, AttributeError | TypeError):
        return "NoneType" in str(error)
    if isinstance(error, EOFError):  # It is also how Pillow tells the last frame.
        return callee is None or callee.tb_frame.f_code.co_name != "seek"
    return callee is not None or type(error) not in (ValueError, ZeroDivisionError)


@lru_cache(maxsize=4096)
def _catches(code: CodeType) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    handlers = (
        first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" for first, second in pairwise(names)
    )
    return any(handlers) or "SETUP_FINALLY" in names or "suppress" in code.co_names
