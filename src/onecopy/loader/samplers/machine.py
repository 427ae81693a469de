"""`MachineSampler`: each machine keeps a fixed share of the dataset, so that the cluster's RAM adds up."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch.distributed as dist

from onecopy.datasets.leaf import Indices
from onecopy.datasets.shards.shards import list_sparingly
from onecopy.errors import ArgumentError, ClusterError
from onecopy.fill.cluster.machines import machine_id, number_machines
from onecopy.fill.cluster.rendezvous import join_rendezvous
from onecopy.loader.samplers.checks import State
from onecopy.loader.samplers.distributed import DistributedSampler
from onecopy.loader.samplers.permutation import Permutation
from onecopy.loader.samplers.ranks import has_group
from onecopy.loader.samplers.shares import order_of_shares
from onecopy.stored_names import public
from onecopy.system.launchers import number


@public
class MachineSampler(DistributedSampler):
    """Gives each machine a fixed random share of the samples, which its ranks reshuffle every epoch.

    Each machine then caches only its share, so the RAM of a cluster adds up. Of `Shards`, a share is whole
    shards, and parts of at most two.

    Args:
        dataset: Anything with a length.
        num_replicas: The number of ranks. The default is the process group's, even if that is made later.
            Until then it is the launcher's, or 1.
        rank: This process's rank. The default is found in the same way.
        ranks_per_machine: How many consecutive ranks are one machine. Without it, the ranks of the process
            group find out which of them share the dataset's cache, so all must construct the sampler,
            or use it if the group is made later.
        seed: Decides the shares and, together with the epoch, the order. All ranks must pass the same.

    Example:
        >>> sampler = onecopy.MachineSampler(train)
        >>> onecopy.warm(train, sampler=sampler)
        >>> loader = onecopy.Loader(train, batch_size=256, sampler=sampler)
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        ranks_per_machine: int | None = None,
        seed: int = 0,
    ) -> None:
        list_sparingly(dataset)
        super().__init__(dataset, num_replicas, rank, seed=seed)
        if ranks_per_machine is not None and (
            not isinstance(ranks_per_machine, int) or ranks_per_machine < 1
        ):
            raise ArgumentError(
                f"ranks_per_machine is {ranks_per_machine!r}.", remedy="Give a whole number from 1 up."
            )
        self._ranks_per_machine = ranks_per_machine
        self._find_machines()

    def machine_indices(self) -> Indices:
        """Return the indices of this machine's share."""
        self._ranks.check_sure()
        start, size = self._machine_share()
        return order_of_shares(self.dataset, self._length, int(self.seed))(np.arange(start, start + size))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last index that was given out, and each rank's machine."""
        return {**super().state_dict(), "machines": list(self._layout())}

    def load_state_dict(self, state: State) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` returned on any rank. The machines may change between epochs, but not
                within one.
        """
        self._check_state(state, "MachineSampler", "machines")
        theirs = list(state["machines"])
        if theirs != self._layout() and 0 < state["steps"] * len(theirs) < self._length:
            raise self._other_shares(f"{len(theirs)} ranks on {max(theirs) + 1} machines")
        super().load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["machines"] = state.pop("_machines")
        rules = {name: state.pop(f"_{name}") for name in ("ranks_per_machine", "awaits_group")}
        state.get("asked", {}).update(rules)  # Where the ranks were given, the layout stays as it is.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_machines" if name == "machines" else name: state[name] for name in state})
        asked = state.get("asked", {})
        self._ranks_per_machine = asked.get("ranks_per_machine")
        self._awaits_group = asked.get("awaits_group", False)

    def _layout(self) -> list[int]:
        """Return the number of each rank's machine."""
        if len(self._machines) != self.num_replicas or (self._awaits_group and has_group()):
            self._find_machines()
        return self._machines

    def _find_machines(self) -> None:
        ranks, given = self.num_replicas, self._ranks_per_machine
        if given is None and ranks > 1 and has_group():
            self._machines = self._discover()
        else:
            each = given or number("LOCAL_WORLD_SIZE") or ranks
            self._machines = [rank // each for rank in range(ranks)]
        # Without a group the layout is a guess, which a group that comes later replaces.
        self._awaits_group = given is None and not (has_group() or self._ranks.are_given)

    def _other_shares(self, saved_by: str) -> ArgumentError:
        return ArgumentError(
            f"the state was saved in mid-epoch by {saved_by}. These {self.num_replicas} ranks on "
            f"{max(self._layout()) + 1} have other shares.",
            remedy="Resume with the same layout, or leave the state out and start the epoch anew with "
            "set_epoch.",
        )

    def _discover(self) -> list[int]:
        """Ask all ranks, and return the number of each one's machine."""
        if self.num_replicas != dist.get_world_size():
            raise ArgumentError(
                f"num_replicas is {self.num_replicas}, and the process group has {dist.get_world_size()} "
                "ranks, so it cannot tell which replicas share a machine.",
                remedy="Pass ranks_per_machine.",
            )
        with join_rendezvous(dist.group.WORLD, "MachineSampler()") as rendezvous:
            everyone = rendezvous.gather(
                (self.rank, (self._length, int(self.seed)), machine_id(self.dataset))
            )
        ranks, settings, ids = zip(*sorted(everyone, key=lambda answer: answer[0]))
        if ranks != tuple(range(self.num_replicas)):
            raise ClusterError(f"the processes passed the ranks {list(ranks)}. Each needs one of its own.")
        for rank, (length, seed) in enumerate(settings):
            if (length, seed) != settings[0]:
                raise ClusterError(
                    f"rank {rank} has {length:,} samples and seed {seed}, and rank 0 has "
                    f"{settings[0][0]:,} and {settings[0][1]}, so their shares would overlap.",
                    remedy="Give all the same dataset and seed.",
                )
        return number_machines(ids)

    def _machine_share(self) -> tuple[int, int]:
        """Return where this machine's share starts in the fixed order, and its size."""
        machines = self._layout()
        own, ranks = machines[self.rank], len(machines)
        sizes = [len(range(rank, self._length, ranks)) for rank in range(ranks)]
        start = sum(size for size, machine in zip(sizes, machines) if machine < own)
        size = sum(size for size, machine in zip(sizes, machines) if machine == own)
        return (start, size) if size else (0, min(1, self._length))  # With no share, it pads.

    def _epoch_order(self) -> Callable[[Indices], Indices]:
        if 0 < self._base < self._length:  # The number of ranks has changed since the position was loaded.
            raise self._other_shares(f"{self._loaded[0]} ranks")
        machines, place = self._layout(), self.rank
        own = machines[place]
        peers = [rank for rank, machine in enumerate(machines) if machine == own]
        start, size = self._machine_share()
        fixed = order_of_shares(self.dataset, self._length, int(self.seed))
        shuffle = Permutation(size, int(self.seed), int(self.epoch), own)
        return lambda steps: fixed(start + shuffle((steps * len(peers) + peers.index(place)) % size))
