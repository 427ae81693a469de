"""The *origin* of each source of randomness in one pass: a seed, and the epoch from which it counts.

The sources are the shuffle, each library's global generator, and the generators that the dataset holds. One
that has no origin of its own counts from epoch 0 with the loader's seed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onecopy.loader.randomness.held import LIBRARIES, Verdicts
from onecopy.transforms.random_source import pass_key

SHUFFLE, UNSEEDED, SEEDED = "shuffle", "unseeded", "seeded"
SOURCES = frozenset({SHUFFLE, UNSEEDED, SEEDED, *LIBRARIES})
INITIALIZED = "initialized "  # in front of the name of a generator that `worker_init_fn` has set

Origin = tuple[int, int]


class Sighting(NamedTuple):
    """A generator as a pass has found it."""

    state: int  # a draw from it, or a digest
    is_new: bool  # whether it has been seeded since the last pass


@dataclass
class Origins:
    """They start as those of the pass before, and change where a generator shows that the user fixed it."""

    seed: int
    epoch: int
    rank: int
    is_given: bool = False  # whether `seed` decides everything
    is_named: bool = False  # whether the epoch was named on the loader
    share: int = 0  # the sampler's rank, which is 0 where all ranks read the same samples
    is_borrowed: bool = False  # whether the pass before was another rank's, whose state has been loaded
    by_source: dict[str, Origin] = field(default_factory=dict)
    # For each state in which any pass has found a source: its seed then, and how many epochs it had counted.
    by_state: dict[tuple[str, int], tuple[int, int]] = field(default_factory=dict)
    restarted: dict[str, int] = field(default_factory=dict)  # the sources that were seeded, with their states
    ignored: Collection[str] = ()  # the sources whose seeding does not count in this pass
    settled: set[str] = field(default_factory=set)  # those that keep their origin, as the pass is made again
    verdicts: Verdicts | None = None

    def of(self, source: str) -> Origin:
        return self.by_source.get(source, (self.seed, 0))

    def follow(self, source: str, seen: Sighting) -> None:
        """Repeat the pass that found the same state, or else start anew if the generator has been seeded."""
        earlier = self.by_state.get((source, seen.state))
        if source not in self.ignored and (earlier or seen.is_new):
            seed, count = earlier or (seen.state, 0)
            self.by_source[source], self.restarted[source] = (seed, self.epoch - count), seen.state
        seed, first = self.of(source)
        self.by_state[source, seen.state] = seed, self.epoch - first

    def start_from(self, source: str, state: int, *, goes_on: bool) -> None:
        """Take the state in which workers start: for each pass, or once if it `goes_on`."""
        if source not in self.settled:
            self.by_source[source] = state, 0 if goes_on or self.is_named else self.epoch
            self.settled.add(source)

    def follow_initializer(self, states: Mapping[str, int], *, goes_on: bool) -> None:
        """Take the states in which `worker_init_fn` has left some generators of the first worker."""
        for name, state in states.items():
            self.start_from(INITIALIZED + name, state, goes_on=goes_on)

    def seed_of_workers(self, *, is_persistent: bool) -> int:
        key = pass_key(self.seed, 0, self.rank) if is_persistent else self._key("torch")
        return int.from_bytes(key[:7], "little")

    def keys(self) -> tuple[bytes, tuple[bytes, ...]]:
        """Return the key of a task's `RandomSource`, and those for `HeldGenerators.seed`."""
        keys = [self._users_key(INITIALIZED + name) or self._key(name) for name in LIBRARIES]
        unseeded = self._key(UNSEEDED)
        seeded, initialized = self._users_key(SEEDED), self._users_key(INITIALIZED + "held")
        held = unseeded, (seeded or unseeded) + b"seeded", (initialized or unseeded) + b"initialized"
        return keys[0] if len(set(keys)) == 1 else b"".join(keys), held[:1] if self.is_given else held

    def _key(self, source: str) -> bytes:
        seed, first = self.of(source)
        return pass_key(seed, self.epoch - first, self.rank)

    def _users_key(self, source: str) -> bytes | None:
        """Ranks whose generators the user has seeded alike draw alike, unless they read different shares."""
        origin = self.by_source.get(source)
        return None if origin is None else pass_key(origin[0], self.epoch - origin[1], self.share)
