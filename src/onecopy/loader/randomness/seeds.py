"""Following the user's generators from one pass of a loader to the next.

A loader draws one seed, and counts epochs from it. So a saved state tells all later passes, whatever else
draws from torch's generator meanwhile. Yet where the user fixes a generator, passes repeat as `DataLoader`'s:

1. A generator in the state that it had at an earlier pass gives that pass's numbers again.
2. One that has been seeded since the last pass starts anew.
3. Workers start each pass from the same held generators and the same `worker_init_fn`. Persistent ones start
   once, and later seeding reaches only their shuffle. With no workers, every generator just goes on.
4. An epoch that is named on the loader is what it was before, or else counts on.
5. `seed=` decides everything.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from onecopy.identity.draws.generators import Generator
from onecopy.loader.randomness.generator_states import digest, draw, is_fresh, is_seeded, mark_as_used
from onecopy.loader.randomness.held import LIBRARIES, HeldGenerators, libraries_generators
from onecopy.loader.randomness.origins import (
    INITIALIZED,
    SEEDED,
    SHUFFLE,
    SOURCES,
    UNSEEDED,
    Origin,
    Origins,
    Sighting,
)

Sightings = dict[str, Sighting]

_latest_origins: dict[str, Origin] = {}  # by library, of whichever loader has last asked `_going_on`


class DefaultWorkers(int):
    """A `num_workers` that the user has not chosen. `DataLoader` would have none, so generators go on."""


class Seeds:
    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.is_named = False  # whether the next pass's epoch has been named on the loader
        self._is_given = seed is not None
        self._latest: Origins | None = None
        self._by_epoch: dict[int, dict[str, Origin]] = {}
        self._first: dict[str, Origin] = {}  # the origins that came with the seed
        self._initial_seed: int | None = None  # of the loader's generator, at the last look
        self._is_loaded = False

    def drawn(self, loader: DataLoader[Any]) -> int:
        return self._draw_seed(loader) if self.seed is None else self.seed

    def look(self, loader: DataLoader[Any], *, resumes: bool) -> Sightings:
        """Look at the generators as an iterator is made. Like `DataLoader`, this draws one number.

        A pass that `resumes` has drawn its number before, and the user may have restored the generator since.
        """
        if self._is_given:
            return {}
        own, seen, latest = _generator_of(loader), {}, self._latest
        fresh = is_fresh(own)
        is_new = fresh or own.initial_seed() != self._initial_seed
        if latest is None and is_new:
            seen[SHUFFLE] = Sighting(self._draw_seed(loader), is_new)
        elif fresh or not resumes or (latest and SHUFFLE in latest.restarted):
            seen[SHUFFLE] = Sighting(draw(own), is_new)
        self._initial_seed = own.initial_seed()
        for name, generator in () if has_workers(loader) else libraries_generators().items():
            if generator is not own and is_fresh(generator) and is_seeded(generator):
                seen[name] = Sighting(digest([generator]), True)
                mark_as_used(generator)
        return seen

    def begin(
        self, loader: DataLoader[Any], seen: Sightings, epoch: int, rank: int, *, resumes: bool
    ) -> Origins:
        latest = self._latest
        origins = self._latest = Origins(self.drawn(loader), epoch, rank, self._is_given, self.is_named)
        origins.ignored = SOURCES
        if latest is None:
            origins.by_source = dict(self._first)
        else:
            self._go_on(latest, origins, resumes=resumes)
        self.is_named = self._is_loaded = False
        if not self._is_given:
            self._by_epoch[epoch] = origins.by_source
            _follow_globals(loader, seen, origins)
        return origins

    def note_generator(self, loader: DataLoader[Any]) -> None:
        """Take the seed that the loader's generator has now for an old one."""
        self._initial_seed = _generator_of(loader).initial_seed()

    def state(self) -> dict[str, Any] | None:
        """Return what a resumed loader needs beside the seed, or None if the seed decides everything."""
        if self._is_given:
            return None
        latest = self._latest or Origins(0, 0, 0, by_source=self._first)
        return {
            "epoch": latest.epoch,
            "rank": latest.rank,
            "is_named": self.is_named,
            "origins": {name: list(origin) for name, origin in latest.by_source.items()},
            "restarted": dict(latest.restarted),
        }

    def load(self, seed: int | None, state: Mapping[str, Any] | None) -> None:
        self.seed, self._is_given = seed, seed is not None and state is None
        self._latest, self._by_epoch, self._is_loaded = None, {}, True
        self.is_named = bool(state and state["is_named"])
        if seed is None or state is None:
            return
        latest = self._latest = Origins(seed, state["epoch"], state["rank"])
        latest.by_source = {name: (origin[0], origin[1]) for name, origin in state["origins"].items()}
        latest.restarted = dict(state["restarted"])
        for name, seen in latest.restarted.items():
            latest.by_state[name, seen] = latest.of(name)[0], latest.epoch - latest.of(name)[1]

    def _draw_seed(self, loader: DataLoader[Any]) -> int:
        own = _generator_of(loader)
        self.seed, self._initial_seed, self._first = draw(own), own.initial_seed(), {}
        # What is seeded instead still repeats in each run.
        if not has_workers(loader) and not is_seeded(own):
            generators = libraries_generators().items()
            self._first = {name: _going_on(name, each) for name, each in generators if is_seeded(each)}
        return self.seed

    def _go_on(self, latest: Origins, origins: Origins, *, resumes: bool) -> None:
        earlier = self._by_epoch.get(origins.epoch) if origins.is_named else None
        earlier = latest.by_source if resumes else earlier
        origins.by_state = latest.by_state
        if earlier is not None and latest.rank == origins.rank:  # Another rank's generators were its own.
            origins.by_source, origins.settled = dict(earlier), set(earlier)
        else:
            kept = (earlier or latest.by_source).items()
            origins.by_source = {name: each for name, each in kept if not name.startswith(INITIALIZED)}
        origins.is_borrowed = latest.rank != origins.rank
        if resumes:
            origins.restarted = latest.restarted
        elif not origins.is_named:
            # A script that resumes has seeded at its start. That counts only if it seeded before each pass.
            origins.ignored = SOURCES - latest.restarted.keys() if self._is_loaded else ()


def follow_held(loader: DataLoader[Any], origins: Origins) -> None:
    """Look at the generators that the dataset holds, once in a pass that runs the user's code."""
    if origins.is_given or origins.verdicts is not None:
        return
    held = HeldGenerators(loader.dataset, loader.collate_fn)
    if seeded := held.seeded:
        state, earlier = digest(seeded), origins.by_source.get(SEEDED)
        if earlier and origins.is_borrowed:
            earlier = origins.by_source[SEEDED] = state, earlier[1]
        if earlier is None or (has_workers(loader) and not loader.persistent_workers):
            origins.start_from(SEEDED, state, goes_on=loader.persistent_workers)
        if not has_workers(loader) and not loader.persistent_workers:
            origins.follow(SEEDED, Sighting(state, earlier is not None and any(map(is_fresh, seeded))))
            for generator in seeded:  # Or a second loader, or seeding it again, would find the same state.
                draw(generator)
    origins.verdicts = held.verdicts()


def _follow_globals(loader: DataLoader[Any], seen: Sightings, origins: Origins) -> None:
    if SHUFFLE in seen:
        origins.follow(SHUFFLE, seen[SHUFFLE])
    if loader.persistent_workers:
        return
    is_restarted = SHUFFLE in origins.restarted and SHUFFLE not in origins.ignored
    if is_restarted:  # Workers are seeded from the same draw. Without them, each generator is on its own.
        alike = seen.keys() | ({"torch"} if _generator_of(loader) is torch.default_generator else set())
        sources = (*LIBRARIES, UNSEEDED) if loader.num_workers else alike
        origins.by_source |= dict.fromkeys(sources, origins.of(SHUFFLE))
    for name in LIBRARIES:
        if name in seen:
            origins.follow(name, seen[name]._replace(is_new=not is_restarted))


def _going_on(name: str, generator: Generator) -> Origin:
    """Passes leave a global generator as it was, so count the loaders that have found it in one state.

    Otherwise a script that makes a loader for each epoch would get the same draws from all of them.
    """
    state = digest([generator])
    earlier_state, first = _latest_origins.get(name, (None, 0))
    _latest_origins[name] = state, first - 1 if state == earlier_state and not is_fresh(generator) else 0
    return _latest_origins[name]


def _generator_of(loader: DataLoader[Any]) -> torch.Generator:
    return loader.generator or torch.default_generator


def has_workers(loader: DataLoader[Any]) -> bool:
    """Tell whether a `DataLoader` with these arguments would read in other processes."""
    return bool(loader.num_workers) and not isinstance(loader.num_workers, DefaultWorkers)
