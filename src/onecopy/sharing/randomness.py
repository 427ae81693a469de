"""Noticing that code draws random numbers, without disturbing the user's own sequence of them."""

import random
import sys
from typing import Any

import numpy as np


class GeneratorWatch:
    """A context that notes which global generators moved inside it, and then puts them back."""

    def __init__(self) -> None:
        self.moved: list[str] = []

    def __enter__(self) -> "GeneratorWatch":
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        self._torch = sys.modules["torch"].get_rng_state() if "torch" in sys.modules else None
        return self

    def __exit__(self, *_: object) -> None:
        if random.getstate() != self._python:
            self.moved.append("Python's random")
            random.setstate(self._python)
        if not _same(np.random.get_state(legacy=False), self._numpy):
            self.moved.append("numpy.random")
            np.random.set_state(self._numpy)
        if torch := sys.modules.get("torch"):
            before = self._torch
            if before is None:  # Imported inside the context.
                before = torch.Generator().manual_seed(torch.initial_seed()).get_state()
            if not torch.equal(torch.get_rng_state(), before):
                self.moved.append("torch's generator")
                torch.set_rng_state(before)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)
    return bool(np.array_equal(first, second))
