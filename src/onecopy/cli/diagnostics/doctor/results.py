"""What `onecopy doctor` reports. It imports no library, so it also serves to report a broken one."""

from typing import Literal, NamedTuple

Status = Literal["ok", "warning", "failed"]  # Only "failed" stops onecopy from working.

REPORT_IT = "Try a fresh virtual environment. If that does not help, report this output as a bug."


class Verdict(NamedTuple):
    status: Status
    detail: str
    remedy: str | None = None
