"""The samplers of a `Loader` that was given none.

They are torch's `RandomSampler` and `SequentialSampler`, which frameworks look for, with the `set_epoch` by
which frameworks name an epoch.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.utils import data

from onecopy.loader.samplers.distributed import DistributedSampler
from onecopy.stored_names import pickled_by_stored_name


@pickled_by_stored_name
class InOrder(data.SequentialSampler):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def resumable(self) -> DistributedSampler:
        """Return a sampler of the same order that can start anywhere."""
        return DistributedSampler(self.data_source, 1, 0, shuffle=False, seed=0)


@pickled_by_stored_name
class Shuffled(data.RandomSampler):
    """Gives its loader's order for the epoch. Like torch's, it shuffles anew each further time it is read."""

    epoch = 0
    seed: int | None = None  # the loader's, once it has one
    first_epoch = 0  # of that seed
    _times_read = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._times_read = epoch, 0

    def resumable(self) -> DistributedSampler:
        """Return a sampler of the same order that can start anywhere."""
        sampler = DistributedSampler(self.data_source, 1, 0, shuffle=True, seed=self.seed or 0)
        sampler.set_epoch(self.epoch - self.first_epoch)
        return sampler

    def __iter__(self) -> Iterator[int]:
        if self.seed is None:
            return super().__iter__()
        sampler = self.resumable()
        sampler.seed += self._times_read << 64
        self._times_read += 1
        return iter(sampler)
