"""Which of how many shares a sampler gives: the one that it was told, else the group's, else the launcher's.

A sampler may be made before the process group, or in another process, so this is asked anew at each use.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch.distributed as dist

from onecopy.errors import ArgumentError
from onecopy.system.launchers import Launch, current_launch

_REMEDY = "Call torch.distributed.init_process_group first, or pass num_replicas and rank."


def has_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


@dataclass
class Ranks:
    """A sampler's two arguments. None leaves one to be found out."""

    num_replicas: int | None
    rank: int | None
    _of_group: tuple[int, int] | None = None  # It outlasts the group, as for an evaluation after training.

    @property
    def are_given(self) -> bool:
        return self.num_replicas == 1 or (self.num_replicas is not None and self.rank is not None)

    def current(self) -> tuple[int, int]:
        """Return the number of ranks, and this one's."""
        size, rank = (1, 0) if self.are_given else self._found()
        size = size if self.num_replicas is None else self.num_replicas
        rank = rank if self.rank is None else self.rank
        if not 0 <= rank < size:
            raise ArgumentError(
                f"rank is {rank}, and num_replicas {size}. Ranks count from 0 to num_replicas - 1."
            )
        return size, rank

    def check_sure(self) -> None:
        """Refuse to give out samples by a guess. Until then, a process group may still come."""
        if self.are_given or self._of_group or has_group():
            return
        if (launch := current_launch()) and (doubt := launch.why_unsure()):
            raise _unknown_share(launch, doubt)

    def _found(self) -> tuple[int, int]:
        if has_group():
            self._of_group = dist.get_world_size(), dist.get_rank()
        if self._of_group:
            return self._of_group
        if launch := current_launch():
            rank = launch.rank if self.rank is None else self.rank
            if rank is None:
                raise _unknown_share(launch, launch.doubt)
            return launch.size, rank
        if self.num_replicas is not None and self.num_replicas > 1:
            raise ArgumentError(
                f"num_replicas is {self.num_replicas}, but there is no process group, so every rank would "
                "read the same samples.",
                remedy=_REMEDY,
            )
        return 1, 0


def _unknown_share(launch: Launch, doubt: str) -> ArgumentError:
    return ArgumentError(
        f"{launch.told_by[0]} is {launch.size}, but there is no process group, and {doubt}. So the sampler "
        "cannot tell its share.",
        remedy=f"{_REMEDY} For a run on its own, pass num_replicas=1 or set WORLD_SIZE=1.",
    )
