"""What a generator's state tells: whether the user has seeded it, and whether it has drawn since."""

from __future__ import annotations

import random
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from onecopy.identity.draws.generators import Generator, bit_generator_of, get_state, set_state
from onecopy.identity.draws.watching import mark

Words = NDArray[np.uint32]

# What the system hands out in place of a seed is all but certain to be larger than these.
_MOST_NUMPY_SEED, _MOST_TORCH_SEED = 2**96, 2**48
_TORCHS_DEFAULT_SEED = torch.Generator().initial_seed()

# The Mersenne Twister, behind `random.Random` and `RandomState`. It renews all its words in one *twist*.
_WORDS, _SHIFT, _TOP_BIT, _MATRIX = 624, 397, 0x80000000, 0x9908B0DF
_MOST_TWISTS = 128  # That is 40,000 floats, and takes some milliseconds to undo.


def digest(generators: Iterable[Generator]) -> int:
    """Return a number for the states of some generators, in whichever order they were found."""
    states = sorted({repr(mark(generator)) for generator in generators})
    return xxh3_64_intdigest("".join(states).encode()) >> 1


def is_seeded(generator: Generator) -> bool:
    """Tell a generator that was given a seed from one that took the system's entropy, or torch's default."""
    if isinstance(generator, random.Random):
        return _has_short_seed(np.array(generator.getstate()[1][:_WORDS], np.uint32).tobytes())
    if isinstance(generator, torch.Generator):
        return _TORCHS_DEFAULT_SEED != generator.initial_seed() < _MOST_TORCH_SEED
    entropy = getattr(bit_generator_of(generator).seed_seq, "entropy", None)  # A plain seed leaves none.
    return not isinstance(entropy, int) or entropy < _MOST_NUMPY_SEED


def is_fresh(generator: Generator) -> bool:
    """Tell whether a generator has drawn nothing since it was seeded."""
    if isinstance(generator, torch.Generator):
        twin = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return twin.get_state().equal(generator.get_state())
    if isinstance(generator, random.Random):
        return _is_untwisted(generator.getstate()[1])
    bits: Any = bit_generator_of(generator)
    if isinstance(bits, np.random.MT19937):
        state = bits.state["state"]
        return state["pos"] == _WORDS and _is_untwisted(state["key"])
    return bits.seed_seq is not None and repr(type(bits)(bits.seed_seq).state) == repr(bits.state)


def draw(generator: Generator) -> int:
    """Move a generator on. For torch's, this is how `DataLoader` draws the seed of a pass."""
    if isinstance(generator, torch.Generator):
        return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))
    return int(generator.random() * 2**53)


def mark_as_used(generator: Generator) -> None:
    """Make a fresh generator look used, so that the next seeding shows.

    A twister still gives the same numbers: its first twist is only done sooner.
    """
    draw(generator)
    after: Any = get_state(generator)
    if isinstance(generator, random.Random):
        set_state(generator, (after[0], (*after[1][:_WORDS], 0), after[2]))
    elif isinstance(generator, np.random.RandomState) and "key" in after["state"]:
        set_state(generator, {**after, "state": {**after["state"], "pos": 0}})


def _is_untwisted(words: Any) -> bool:
    """Each of the two ways to seed a twister leaves its sign in the first words."""
    first, second = int(words[0]), int(words[1])
    return first == _TOP_BIT or second == (1812433253 * (first ^ first >> 30) + 1) % 2**32


@lru_cache(maxsize=256)
def _has_short_seed(state: bytes) -> bool:
    """`random.Random` keeps no note of its seed, but seeding and twisting can both be undone.

    Seeding repeats the seed's words over the whole state, so a short one leaves few distinct values. The
    system's entropy fills the state with different ones.
    """
    start = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]  # type: ignore[call-overload,unused-ignore]
    words, places = np.frombuffer(state, np.uint32), np.arange(_WORDS, dtype=np.uint32)
    for _ in range(_MOST_TWISTS):
        mixed = (words + places)[1:] ^ _spread(words[:-1], 1566083941)
        seed = mixed[1:] - (start[2:] ^ _spread(mixed[:-1], 1664525))
        if len(np.unique(seed)) < _WORDS // 2:
            return True
        if words[0] == _TOP_BIT:
            break
        words = _before_twist(words)
    return False


def _spread(words: Words, factor: int) -> Words:
    return (words ^ words >> 30) * np.uint32(factor)  # type: ignore[return-value,unused-ignore]


def _before_twist(words: Words) -> Words:
    """Return the words as they were before the last twist. If that was the first, the first word is wrong."""

    def pairs(mixed: Any) -> Any:  # the top bit of a word, and the rest of the next
        is_odd = mixed >> 31
        return (mixed ^ is_odd * np.uint32(_MATRIX)) << 1 | is_odd

    def joined(pairs: Any) -> Any:
        return pairs[1:] & np.uint32(_TOP_BIT) | pairs[:-1] & np.uint32(_TOP_BIT - 1)

    cut = _WORDS - _SHIFT
    late = pairs(words[cut:] ^ words[:_SHIFT])
    early = pairs(words[:cut] ^ joined(late)[-cut:])
    rest = joined(np.concatenate([early, late]))
    # This twist has not used the rest of the first word, but the one before it has.
    first = joined(np.concatenate([pairs(rest[-1:] ^ rest[_SHIFT - 2]), early[:1]]))
    return np.concatenate([first, rest])
