"""The generators that a dataset, its transforms and a `collate_fn` hold, sorted by who has seeded them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from onecopy.attributes import attributes, walk
from onecopy.identity.draws.generators import Generator, PrivateGenerators, global_generators
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.loader.randomness.generator_states import digest, is_seeded
from onecopy.transforms.random_source import RandomSource

LIBRARIES = "torch", "python", "numpy"  # in the order in which a `RandomSource` takes their keys
Verdicts = dict[int, bool]  # whether a generator is seeded, by the digest of its state

_MOST_STEPS = 256  # A longer list is data.


def libraries_generators() -> dict[str, Generator]:
    python, numpy, torch = list(global_generators().values())[:3]
    return {"torch": torch, "python": python, "numpy": numpy}


class HeldGenerators:
    """Seeds them for each batch, so that its draws do not depend on which worker makes it, or on a resume.

    A copy in a spawned worker may no longer show how it was seeded. So a worker is given the `verdicts` that
    the training process has come to.
    """

    def __init__(self, *holders: object, verdicts: Verdicts | None = None) -> None:
        self._holders = holders
        self._known = verdicts or {}
        self.all = PrivateGenerators(*holders)
        self._initialized: list[Generator] = []

    def after(self, initialize: Callable[[], object]) -> tuple[HeldGenerators, dict[str, int]]:
        """Call a `worker_init_fn`, and return the generators that are held then.

        The second result has a digest for each library whose generator it has set, and one for the "held".
        """
        shared = libraries_generators()
        before = {digest([each]) for each in (*shared.values(), *self._found)}
        initialize()
        now = HeldGenerators(*self._holders, verdicts=self._known)
        now._initialized = [each for each in now._found if digest([each]) not in before]
        states = {name: digest([each]) for name, each in shared.items()}
        changed = {name: state for name, state in states.items() if state not in before}
        return now, changed | ({"held": digest(now._initialized)} if now._initialized else {})

    def verdicts(self) -> Verdicts:
        seeded = set(map(id, self.seeded))
        return {digest([each]): id(each) in seeded for each in self._found}

    @cached_property
    def seeded(self) -> list[Generator]:
        """Those that the user has seeded."""
        known = [(each, self._known.get(digest([each]))) for each in self._found]
        likely = [each for each, verdict in known if verdict is None and is_seeded(each)]
        derived = self._seeded_by_unseeded_steps() if likely else set()
        return [each for each, verdict in known if verdict] + [g for g in likely if id(g) not in derived]

    def seed(self, key: bytes, held_keys: Sequence[bytes], position: int) -> None:
        """Seed the global generators and the held ones.

        Those have one key for all, or one each for the unseeded, the seeded and `worker_init_fn`'s.
        """
        RandomSource(key, position).seed_globals()
        for own, group in zip(held_keys, self._groups if len(held_keys) > 1 else [self.all]):
            if group:
                group.seed(RandomSource(own, position).below(2**53))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put both kinds back afterwards: in the training process, the user's own sequences must go on."""
        with GeneratorWatch(), self.all.restored():
            yield

    @cached_property
    def _found(self) -> list[Generator]:
        return [each for each in self.all.current().values() if not isinstance(each, random.SystemRandom)]

    @cached_property
    def _groups(self) -> list[PrivateGenerators]:
        numbers = dict.fromkeys(map(id, self.seeded), 1) | dict.fromkeys(map(id, self._initialized), 2)
        return [
            PrivateGenerators(*(each for each in self._found if numbers.get(id(each), 0) == number))
            for number in range(3)
        ]

    def _seeded_by_unseeded_steps(self) -> set[int]:
        """MONAI's `Compose` seeds its steps with draws from its own generator, even if that has no seed."""
        unseeded = {id(each) for each in self._found if not is_seeded(each)}
        derived: set[int] = set()
        for step in self.all.owners if unseeded else ():
            own = set(map(id, attributes(step).values()))
            if callable(step) and not unseeded.isdisjoint(own):
                derived |= {id(inner) for _, inner in walk(step, max_items=_MOST_STEPS)} - own
        return derived
