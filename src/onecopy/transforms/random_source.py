"""Where fused steps get their random numbers.

A step asks a source for the generator that its library would use: `source.torch`, `.python` or `.numpy`.
`GLOBAL_GENERATORS` hands out the real ones, so a fused step draws exactly what the original would. A
`RandomSource` answers for all three with numbers that depend on a key and a sample's position alone. Where
the user has fixed only some of the three, its key is theirs joined, and each has a sequence of its own.
"""

from __future__ import annotations

import math
import random
import threading
from array import array
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_128_digest, xxh64_intdigest

from onecopy.transforms.elementwise import Numbers, math_for, truncated
from onecopy.transforms.imaging import splitmix
from onecopy.transforms.imaging.patches import ONE, ZERO, Values

_STEP, _FIRST_FACTOR, _SECOND_FACTOR = splitmix.CONSTANTS
_MASK = 2**64 - 1
_SAMPLE_STEP = (_STEP << 20) & _MASK  # Each sample has a million draws of its own.
_KEY_BYTES, _JOINED_BYTES = 16, 48

Attempt = Callable[["Generator"], tuple[Numbers, ...]]  # Its first result says whether it succeeded.


class Generator:
    """Every kind of draw, made from `random()`. A library's generator overrides those it makes otherwise."""

    __slots__ = ()

    def random(self) -> Numbers:
        raise NotImplementedError

    def chance(self, probability: float) -> Numbers:
        return self.random() < probability

    def uniform(self, low: float, high: float) -> Numbers:
        return low + (high - low) * self.random()

    def log_uniform(self, low: float, high: float) -> Numbers:
        power = self.uniform(math.log(low), math.log(high))
        return math_for(power).exp(power)

    def below(self, count: Numbers, *, needed: Numbers = True) -> Numbers:
        """Draw an integer from 0 to `count - 1`. A library does not draw it unless it is `needed`."""
        return truncated(self.random() * count) * needed

    def gauss(self, mean: float, deviation: float) -> Numbers:
        module = math_for(first := self.random())
        radius = module.sqrt(-2 * module.log(1 - first))
        return mean + deviation * radius * module.cos(math.tau * self.random())

    def noise(self, channels: int, height: Numbers, width: Numbers) -> tuple[Any, ...]:
        """Draw from the normal distribution for each value. Returns the fields of a `Patch` after its box."""
        return ZERO, ONE, self.below(2**53)

    def color(self, channels: int) -> Values:
        """Draw from the normal distribution for each channel, as the colour of a `Patch`."""
        return np.array([self.gauss(0, 1) for _ in range(channels)], np.float32).reshape(channels, 1, -1)

    def permutation(self, count: int) -> list[int]:
        left = list(range(count))
        return [left.pop(self.below(len(left))) for _ in range(count)]

    def weighted(self, count: int, weights: Sequence[float] | None) -> Numbers:
        if weights is None:
            return self.below(count)
        totals = list(accumulate(weights))
        return bisect(totals, self.random() * totals[-1], 0, count - 1)

    def several(self, count: int, size: int, weights: Sequence[float] | None) -> list[int]:
        """Draw `size` integers below `count`: with replacement, or by weights and then without."""
        if weights is None:
            return [self.below(count) for _ in range(size)]
        left, chosen = list(weights), []
        for _ in range(size):
            chosen.append(self.weighted(count, left))
            left[chosen[-1]] = 0
        return chosen

    def retry(self, attempt: Attempt, *, times: int, draws: int) -> tuple[Numbers, ...]:
        """Return the first attempt that succeeds, or else the last. Each makes `draws` draws."""
        for _ in range(times):
            results = attempt(self)
            if results[0]:
                break
        return results


class Generators(Protocol):
    @property
    def torch(self) -> Generator: ...
    @property
    def python(self) -> Generator: ...
    @property
    def numpy(self) -> Generator: ...


class _Scratch(threading.local):
    """Tensors that a thread draws into. A new one for each draw would cost more than the draw."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.floats = {dtype: _cell(dtype) for dtype in _DEFAULT_DTYPES}
            self.integer = _cell(torch.int64)


def _cell(dtype: torch.dtype) -> tuple[torch.Tensor, Callable[[], Any]]:
    """Return a tensor of one number, and what reads it. NumPy does that far quicker than torch."""
    tensor = torch.empty(1, dtype=dtype, device="cpu")
    return tensor, tensor.item if dtype is torch.bfloat16 else tensor.numpy().item


_DEFAULT_DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16
_scratch = _Scratch()


class _TorchGenerator(Generator):
    def random(self) -> float:
        return self.uniform(0, 1)

    def chance(self, probability: float) -> bool:
        return self.random() < _as_float32(probability)

    def uniform(self, low: float, high: float) -> float:
        tensor, read = _scratch.floats[torch.get_default_dtype()]
        tensor.uniform_(low, high)
        return read()  # type: ignore[no-any-return]

    def log_uniform(self, low: float, high: float) -> float:
        tensor, read = _scratch.floats[torch.get_default_dtype()]
        tensor.uniform_(*_torch_logs(low, high)).exp_()
        return read()  # type: ignore[no-any-return]

    def below(self, count: int, *, needed: bool = True) -> int:
        if not needed:
            return 0
        tensor, read = _scratch.integer
        tensor.random_(count)
        return read()  # type: ignore[no-any-return]

    def noise(self, channels: int, height: int, width: int) -> tuple[Values]:
        return (torch.empty((channels, height, width), dtype=torch.float32).normal_().numpy(),)

    def color(self, channels: int) -> Values:
        return self.noise(channels, 1, 1)[0]

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()

    def weighted(self, count: int, weights: Sequence[float] | None) -> int:
        return int(torch.multinomial(torch.tensor(weights), 1))


def _as_float32(value: float) -> float:
    return array("f", (value,))[0]


@lru_cache(maxsize=256)
def _torch_logs(low: float, high: float) -> list[float]:
    return torch.tensor([low, high]).log().tolist()


class _PythonGenerator(Generator):
    def random(self) -> float:
        return random.random()

    def below(self, count: int, *, needed: bool = True) -> int:
        return random.randrange(count) if needed else 0

    def gauss(self, mean: float, deviation: float) -> float:
        return random.gauss(mean, deviation)

    def permutation(self, count: int) -> list[int]:
        order = list(range(count))
        random.shuffle(order)
        return order

    def weighted(self, count: int, weights: Sequence[float] | None) -> int:
        return random.choices(range(count), weights)[0]


class _NumpyGenerator(Generator):
    def several(self, count: int, size: int, weights: Sequence[float] | None) -> list[int]:
        return list(np.random.choice(count, size, replace=weights is None, p=weights).tolist())


class _GlobalGenerators(NamedTuple):
    torch: Generator
    python: Generator
    numpy: Generator


GLOBAL_GENERATORS = _GlobalGenerators(_TorchGenerator(), _PythonGenerator(), _NumpyGenerator())


def pass_key(seed: int, epoch: int, rank: int) -> bytes:
    return xxh3_128_digest(b"%d %d %d" % (seed, epoch, rank))


def uniform_at(positions: NDArray[np.int64], start: np.uint64) -> NDArray[np.float64]:
    """Return the numbers in [0, 1) at some positions of a splitmix64 sequence."""
    return splitmix.uniform(positions.astype(np.uint64) * splitmix.STEP + start)


class _CounterGenerator(Generator):
    """It stands for torch's generator, and for Python's and NumPy's unless those have keys of their own."""

    __slots__ = ("_others",)
    _others: Sequence[Any]

    @property
    def torch(self) -> Generator:
        return self

    @property
    def python(self) -> Generator:
        return self._others[0] if self._others else self

    @property
    def numpy(self) -> Generator:
        return self._others[1] if self._others else self


def _libraries_keys(key: bytes) -> tuple[bytes, bytes, bytes]:
    """Take a joined key apart. Two libraries whose keys are equal must still draw different numbers."""
    return key[:_KEY_BYTES], key[_KEY_BYTES:-_KEY_BYTES] + b"python", key[-_KEY_BYTES:] + b"numpy"


class RandomSource(_CounterGenerator):
    """Each draw is the hash of a counter, so moving to a sample costs nothing and shares no state."""

    __slots__ = ("_counter",)

    def __init__(self, key: bytes, position: int) -> None:
        self._others = ()
        if len(key) == _JOINED_BYTES:
            key, *others = _libraries_keys(key)
            self._others = [RandomSource(each, position) for each in others]
        self._counter = (xxh64_intdigest(key) + int(position) * _SAMPLE_STEP) & _MASK

    def random(self) -> float:
        self._counter = bits = (self._counter + _STEP) & _MASK
        bits = (bits ^ bits >> 30) * _FIRST_FACTOR & _MASK
        bits = (bits ^ bits >> 27) * _SECOND_FACTOR & _MASK
        return ((bits ^ bits >> 31) >> 11) * 2**-53

    def seed_globals(self) -> None:
        """Make the steps that run as written as repeatable as the fused ones."""
        own, python, numpy = (
            xxh64_intdigest(b"", each._counter) for each in (self, *(self._others or (self, self)))
        )
        random.seed(python)
        np.random.seed([numpy >> 32, numpy & 0xFFFFFFFF])
        torch.default_generator.manual_seed(own >> 1)


class BatchRandomSource(_CounterGenerator):
    """The `RandomSource`s of many samples. Each draw is an array, with the number that each would give."""

    __slots__ = ("_counters",)

    def __init__(self, counters: NDArray[np.uint64], others: Sequence[BatchRandomSource] = ()) -> None:
        self._counters, self._others = counters, others

    @classmethod
    def at(cls, key: bytes, positions: ArrayLike) -> BatchRandomSource:
        others = []
        if len(key) == _JOINED_BYTES:
            key, *keys = _libraries_keys(key)
            others = [cls.at(each, positions) for each in keys]
        offsets = np.asarray(positions).astype(np.uint64) * np.uint64(_SAMPLE_STEP)
        return cls(offsets + np.uint64(xxh64_intdigest(key)), others)

    def among(self, places: NDArray[np.intp]) -> BatchRandomSource:
        """Return the sources of some samples. `go_on_from` takes them back after their draws."""
        return BatchRandomSource(self._counters[places], [each.among(places) for each in self._others])

    def go_on_from(self, part: BatchRandomSource, places: NDArray[np.intp]) -> None:
        self._counters[places] = part._counters
        for own, other in zip(self._others, part._others):
            own.go_on_from(other, places)

    def random(self) -> Numbers:
        self._counters += splitmix.STEP
        return splitmix.uniform(self._counters)

    def permutation(self, count: int) -> list[Numbers]:
        # At first, each is a rank among those that are left.
        order = [self.below(left) for left in range(count, 0, -1)]
        for taken in reversed(range(count)):
            for later in order[taken + 1 :]:
                later += later >= order[taken]
        return order

    def weighted(self, count: int, weights: Any) -> Numbers:
        """`weights` may have a row for each sample."""
        if weights is None:
            return self.below(count)
        totals = np.cumsum(np.asarray(weights, np.float64), -1)
        return (totals[..., :-1] <= (self.random() * totals[..., -1])[:, None]).sum(1)

    def several(self, count: int, size: int, weights: Sequence[float] | None) -> list[Numbers]:
        if weights is None:
            return super().several(count, size, None)
        left, chosen = np.tile(np.asarray(weights, np.float64), (len(self._counters), 1)), []
        for _ in range(size):
            chosen.append(self.weighted(count, left))
            left[np.arange(len(left)), chosen[-1]] = 0
        return chosen

    def retry(self, attempt: Attempt, *, times: int, draws: int) -> tuple[Numbers, ...]:
        """Make all attempts at once, one in each row, and keep for each sample its first that succeeded."""
        starts = np.arange(0, times * draws, draws, dtype=np.uint64) * np.uint64(_STEP)
        attempts = BatchRandomSource(self._counters + starts[:, None])
        results = attempt(attempts)
        last_made = results[0].copy()
        last_made[-1] = True
        kept = last_made.argmax(0) * len(self._counters) + np.arange(len(self._counters))
        self._counters = attempts._counters.take(kept)
        return tuple(result.take(kept) for result in results)
