"""What some code reads of its process: environment variables, and torch's seed."""

from __future__ import annotations

import os
import re
import sys

from onecopy.identity.places import LOOK_UPS, Path, Place

ENTRANCES = (os.environ, os.getenv, os.path.expandvars)


def variables_read(entrance: object, path: Path, text: str | None) -> list[Place]:
    """Return the variables that `text` names in a use of one of `ENTRANCES`. Without one, return all."""
    is_look_up = entrance is not os.environ or (path and path[0] in (*LOOK_UPS, "setdefault"))
    if text is None or not is_look_up:
        return [Place.fixed("os", os.environ).derived("environ", lambda held: repr(sorted(held.items())))]
    names = re.findall(r"\$\{?(\w+)", text) if entrance is os.path.expandvars else [text]
    return [Place.of_item(f"os.environ[{name!r}]", os.environ, name) for name in names]


def seed_read(value: object, path: Path) -> Place | None:
    """Return the place of torch's seed, if a use asks for it. Each worker and epoch has another."""
    torch = sys.modules.get("torch")
    if torch and (value is torch.initial_seed or (value is torch and "initial_seed" in path[:2])):
        return Place.fixed("torch", torch).derived("initial_seed()", lambda held: held.initial_seed())
    return None
