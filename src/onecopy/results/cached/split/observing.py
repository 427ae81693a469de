"""Watching a source call its transform, to learn which steps are random and which make floats of bytes."""

from __future__ import annotations

import copy
import gc
from collections.abc import Sequence
from typing import Any

import numpy as np

from onecopy.attributes import attributes
from onecopy.identity.draws.watching import DrawWatch
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import forget_step_addresses
from onecopy.memory import codec
from onecopy.results.cached.split.placeholders import common_outline, outline_of, signature_of
from onecopy.results.cached.split.splitting import Outlines
from onecopy.results.cached.split.stand_ins import StandIn
from onecopy.results.cached.split.step_lists import (
    Arguments,
    Step,
    StepList,
    holds_generator,
    looks_random,
    without_idle_draws,
)
from onecopy.results.cached.summaries import is_array, is_bulk
from onecopy.results.images import is_storable_image
from onecopy.samples import SCALARS, leaves_of


class Observer:
    """Runs a source's transform as written, and tries its steps one by one on the side."""

    def __init__(self, name: str, transform: Step, draws: DrawWatch) -> None:
        self.name = name
        self.pipeline = StepList(transform)
        self.stand_in = StandIn(transform, self._on_call, self._on_change)
        self.was_called = False
        self.is_steered = False  # whether the source changes it or its steps
        self.arguments: list[str] = []  # digests, of the calls in the current load
        self.outlines: Outlines = {}
        self.with_image: set[int] = set()  # the cuts at which the arguments hold an image
        steps = self.pipeline.steps
        self._first_random = next((n for n, step in enumerate(steps) if looks_random(step)), len(steps))
        self._first_unfit = len(steps)  # It makes floats of bytes, or the next step cannot start from it.
        self._transform = without_idle_draws(transform)
        self._draws = draws
        self._settings = _settings_of(steps)  # when the current load began

    @property
    def is_random(self) -> bool:
        return self._first_random < len(self.pipeline.steps)

    @property
    def cut(self) -> int:
        """How many steps can run before the cache."""
        return min(self._first_random, self._first_unfit)

    def begin_load(self) -> None:
        self.arguments = []
        self._settings = _settings_of(self.pipeline.steps)

    def reads(self, *sources: object) -> bool:
        """Tell whether a step is a method of a source, or a closure over it."""
        functions = [getattr(step, "lambd", step) for step in self.pipeline.steps]
        cells = [cell for function in functions for cell in getattr(function, "__closure__", None) or ()]
        held = [getattr(function, "__self__", None) for function in functions] + gc.get_referents(*cells)
        return any(each is source for each in held for source in sources)

    def _on_change(self) -> None:
        self.is_steered = True

    def _on_call(self, arguments: Arguments) -> Any:
        if not self.arguments and self._settings != _settings_of(self.pipeline.steps):
            self.is_steered = True
        self.arguments.append(fingerprint(tuple(arguments)))
        if not (self.was_called and self.pipeline.is_monai):  # Its steps read whole volumes.
            self._try_steps(arguments)
        self.was_called = True
        watched = self._draws.call(arguments.pass_to, self._transform)
        if watched.drew and not self.is_random:
            self._first_random = min(self._first_unfit, len(self.pipeline.steps) - 1)
        signature, outline = signature_of(arguments), outline_of(watched.result)
        self.outlines[signature] = common_outline(self.outlines.get(signature, outline), outline)
        return watched.result

    def _try_steps(self, arguments: Arguments) -> None:
        for position in range(self._first_random + 1):
            if any(map(is_storable_image, leaves_of(arguments))):
                self.with_image.add(position)
            if position == self._first_random:
                return
            try:
                following, is_random = self._try_step(position, arguments)
            except Exception:  # The call as written will show whether the step itself is at fault.
                self._first_unfit = min(self._first_unfit, max(position - 1, 0))
                return
            if is_random:
                self._first_random = position
                return
            if not self.pipeline.is_monai and _makes_floats_of_bytes(arguments, following):
                self._first_unfit = min(self._first_unfit, position)
            arguments = following

    def _try_step(self, position: int, arguments: Arguments) -> tuple[Arguments, bool]:
        step = self.pipeline.part(position, position + 1)

        def run() -> Arguments:
            return self.pipeline.advance(step, copy.deepcopy(arguments))

        first = fingerprint(forget_step_addresses(run()))  # It may import a module that draws.
        watched = self._draws.call(run)
        second = watched.result
        differs = first != fingerprint(forget_step_addresses(second))
        may_draw = holds_generator(self.pipeline.steps[position]) and any(map(is_bulk, leaves_of(arguments)))
        return second, bool(watched.drew or differs or may_draw)


def _settings_of(steps: Sequence[Step]) -> list[tuple[str, object]]:
    """List the numbers, flags and texts that some steps hold, alone or in tuples."""
    return [
        (name, value)
        for step in steps
        for name, value in attributes(step).items()
        if SCALARS.issuperset(map(type, value if type(value) is tuple else [value]))
    ]


def _makes_floats_of_bytes(before: Arguments, after: Arguments) -> bool:
    (integers, floats), (integers_after, floats_after) = _count_elements(before), _count_elements(after)
    return integers_after < integers and floats_after > floats


def _count_elements(arguments: Arguments) -> tuple[int, int]:
    """Count the integers and the floats in images and arrays."""
    counts = [0, 0]
    for leaf in leaves_of(arguments):
        if codec.is_image(leaf):
            counts[0] += leaf.width * leaf.height * len(leaf.getbands())
        elif is_array(leaf):
            counts["float" in str(leaf.dtype)] += int(np.prod(leaf.shape))
    return counts[0], counts[1]
