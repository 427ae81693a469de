"""Which environment variables some code reads."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from onecopy.identity.bytecode import Call, Use
from onecopy.identity.places import LOOK_UPS, Path, Place

ENTRANCES = (os.environ, os.getenv, os.path.expandvars)


def variables_read(entrance: object, path: Path, value_of: Callable[[Use], object]) -> list[Place]:
    """Return the variables that a use of one of `ENTRANCES` names. If it computes a name, return all."""
    if entrance is os.environ:
        path = path[1:] if path and path[0] in (*LOOK_UPS, "setdefault") else ()
    argument = path[0].first if path and type(path[0]) is Call else None
    text = argument and value_of(argument)
    if type(text) is not str:
        return [Place.fixed("os", os.environ).derived("environ", lambda held: repr(sorted(held.items())))]
    names = re.findall(r"\$\{?(\w+)", text) if entrance is os.path.expandvars else [text]
    return [Place.of_item(f"os.environ[{name!r}]", os.environ, name) for name in names]
