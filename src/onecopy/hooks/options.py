"""The options of `run` and `install`, and the variables that carry them to other processes."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

_VARIABLE = "ONECOPY_RUN"
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


@dataclass(frozen=True)
class Options:
    max_bytes: int | None = None
    keep: bool = False
    directory: str | None = None
    quiet: bool = False

    @classmethod
    def inherited(cls) -> Options | None:
        """Return what `export` has left, in this process or one above it."""
        try:
            return cls(**json.loads(os.environ[_VARIABLE]))
        except (KeyError, TypeError, ValueError):
            return None

    @classmethod
    def of(cls, *, quiet: bool | None = None, **placement: Any) -> Options:
        """Check a user's options. Those that are left out, or None, are inherited."""
        from onecopy.memory.segments.placement import Placement

        given = {name: value for name, value in placement.items() if value is not None}
        options = asdict(cls.inherited() or cls()) | given
        was_quiet = options.pop("quiet")
        return cls(**asdict(Placement.of(**options)), quiet=was_quiet if quiet is None else bool(quiet))

    def export(self) -> None:
        """Have each Python that starts below this process install the hooks."""
        os.environ[_VARIABLE] = json.dumps(asdict(self))
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *_python_path()])


def withdraw() -> None:
    """Undo `export`, and keep what else has been added to the path."""
    os.environ.pop(_VARIABLE, None)
    if path := _python_path():
        os.environ["PYTHONPATH"] = os.pathsep.join(path)
    else:
        os.environ.pop("PYTHONPATH", None)


def _python_path() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _STARTUP_FOLDER] if path else []
