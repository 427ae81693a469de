"""Which epoch a pass of `Loader` is, its seed, and the loader's saved state.

The rule: a pass has the epoch that was last named, on the loader or on one of its samplers. If none has been
named since the last pass began, it has that one's epoch plus one. Each sampler that was not told is told.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader

from onecopy.datasets.tree import cached_branches, leaves
from onecopy.errors import ArgumentError, warn
from onecopy.identity.hashing import fingerprint
from onecopy.loader.order import ComputedOrder, Order, ReplayedOrder
from onecopy.loader.randomness.origins import SHUFFLE, Origin, Origins
from onecopy.loader.randomness.seeds import Seeds, Sightings
from onecopy.loader.samplers.checks import State, check_state
from onecopy.loader.samplers.default import InOrder, Shuffled
from onecopy.loader.samplers.distributed import DistributedSampler
from onecopy.loader.samplers.ranks import has_group
from onecopy.loader.set_epoch_watch import SetEpochWatch, as_epoch

_THE_LOADER = 0  # In place of a sampler's id.
# How torch's samplers and Accelerate's tell the number of shares, and which one they give.
_SHARES = {"num_replicas": "rank", "num_processes": "process_index"}
_SPLIT_PROBES = 8  # Saved states depend on this number.


class Epochs:
    """Every method takes the loader, so that no cycle keeps a dropped loader's cache open."""

    def __init__(self, loader: DataLoader[object], seed: int | None) -> None:
        self._seeds = Seeds(seed)
        self._last: int | None = None  # the epoch of the latest pass
        self._order: Order | None = None  # of that pass, unless it has been read to its end
        self._saved: State | None = None  # a loaded state that lies inside an epoch
        self._shown: dict[int, int] = {}  # what `_shown_epochs` gave when that pass began
        self._watch = SetEpochWatch()
        self._watch.follow(_with_epochs(loader))

    def set_epoch(self, loader: DataLoader[object], epoch: int) -> None:
        self._watch.calls.clear()
        self._tell(loader, int(epoch), except_for={})
        self._watch.note(_THE_LOADER, int(epoch))
        self._seeds.is_named = True

    def look(self, loader: DataLoader[object]) -> Sightings:
        """Look at the generators when `DataLoader` would: as the iterator is made, before its first batch."""
        return self._seeds.look(loader, resumes=self._next(loader)[1] is not None)

    def calls(self) -> object:
        """Return something that differs once `set_epoch` has named another epoch for the next pass."""
        return dict(self._watch.calls)

    def next_epoch(self, loader: DataLoader[object]) -> int:
        return self._next(loader)[0]

    def begin(
        self, loader: DataLoader[object], seen: Sightings, agree: Callable[[Origin, int], Origin]
    ) -> tuple[Order, Origins]:
        """Start the next pass, and return its order and the origins of its randomness.

        `agree` gets this rank's origin of the shuffle and the epoch, and returns the origin to use.
        """
        (epoch, saved), named = self._next(loader), self._named(loader)
        if self._saved and epoch < self._saved["epoch"]:
            warn(
                f"the loaded position in epoch {self._saved['epoch']} is dropped, because set_epoch({epoch}) "
                "followed. Start the loop at the saved epoch. With Fabric, whose setup_dataloaders counts "
                "from 0, follow docs/recipes.md."
            )
        # Before the first pass, a sampler may have been given an epoch before we could notice.
        if self._last is not None or self._watch.calls:
            self._tell(loader, epoch, except_for=named)
        origins = self._seeds.begin(loader, seen, epoch, _rank(loader), resumes=saved is not None)
        origins.share = _share(loader) or 0
        sampler = self._resumable(loader, agree(origins.of(SHUFFLE), epoch))
        shuffles_across_ranks = sampler is not None and sampler.shuffle and sampler.num_replicas > 1
        if shuffles_across_ranks and self._order is not None and not named:
            warn(
                f"the last pass was left unfinished, and this one starts epoch {epoch} by itself. Unless "
                "every rank has done the same, their samples now overlap. Call set_epoch before each pass."
            )
        self._saved = self._order = None
        try:
            if sampler is None:
                self._order = _replayed_order(loader, saved)
            else:
                self._order = _computed_order(loader, sampler, saved)
        finally:
            self._last, self._shown = epoch, _shown_epochs(loader)
            self._watch.calls.clear()
        if saved:  # The sampler's generator has been restored, and may be the loader's too.
            self._seeds.note_generator(loader)
        return self._order, origins

    def end(self, order: Order) -> None:
        if self._order is order:
            self._order = None

    def state_dict(self, loader: DataLoader[object]) -> dict[str, Any]:
        epoch, saved = self._next(loader)
        state = {**_settings(loader), "seed": self._seeds.drawn(loader), "split": _split(loader.dataset)}
        state["randomness"] = self._seeds.state()
        if saved:
            return {**saved, **state}
        if self._order is not None and not self._named(loader):
            return {**state, "epoch": self._last, **self._order.state()}
        return {**state, "epoch": epoch}

    def load_state_dict(self, loader: DataLoader[object], state: State) -> None:
        check_state(state, _settings(loader), "Loader", also=("seed", "epoch"))
        if ("replay" if _can_start_anywhere(loader) else "sampler") in state:
            raise ArgumentError(
                "the state was saved with another kind of sampler.", remedy="Resume with the same kind."
            )
        if state.get("split") not in (None, _split(loader.dataset)):
            warn(
                "the state was saved over a Subset with other indices, so samples may repeat, or cross from "
                "validation into training. Give random_split a generator with a fixed seed."
            )
        self._order = None
        self.set_epoch(loader, state["epoch"])
        self._seeds.load(state["seed"], state.get("randomness"))
        self._saved = dict(state) if "sampler" in state or "replay" in state else None
        if "sampler" in state and (sampler := self._resumable(loader, (state["seed"], 0))) is not None:
            sampler.load_state_dict(state["sampler"])

    def for_pickle(self, loader: DataLoader[object]) -> dict[str, Any]:
        """Return what a copy of the loader needs to make the same next pass."""
        epoch, saved = self._next(loader)
        is_new = self._last is None and not self._watch.calls
        state = {"seed": self._seeds.seed, "epoch": None if is_new else epoch, "saved": saved}
        # Only where it matters, since the key of a kept cache may hold this pickle.
        randomness = None if self._seeds.seed is None and is_new else self._seeds.state()
        return state if randomness is None else {**state, "randomness": randomness}

    def restore(
        self, seed: int | None, epoch: int | None, saved: State | None, randomness: State | None = None
    ) -> None:
        """Take what `for_pickle` returned. The samplers may not be whole yet, so they are told later."""
        self._seeds.load(seed, randomness)
        self._saved = saved
        if epoch is not None:
            self._watch.note(_THE_LOADER, epoch)

    def _next(self, loader: DataLoader[object]) -> tuple[int, State | None]:
        """Return the next pass's epoch, and the loaded position in it, if there is one."""
        named = [epoch for epoch in self._named(loader).values() if epoch is not None]
        epoch = named[-1] if named else 0 if self._last is None else self._last + 1
        return epoch, self._saved if self._saved and self._saved["epoch"] == epoch else None

    def _named(self, loader: DataLoader[object]) -> dict[int, int | None]:
        """Return the epochs that have been named since the last pass began, by sampler, the latest last."""
        calls = self._watch.calls
        # Assigning `sampler.epoch` names an epoch too, and so does loading a sampler's own state.
        shown = sorted(_shown_epochs(loader).items(), key=lambda pair: pair[1])
        assigned = {key: epoch for key, epoch in shown if key not in calls and epoch != self._shown.get(key)}
        loaded = {
            id(s): s.epoch for s in samplers_of(loader) if isinstance(s, DistributedSampler) and s._resuming
        }
        return {**({} if self._last is None and calls else assigned), **calls, **loaded}

    def _tell(self, loader: DataLoader[object], epoch: int, except_for: Mapping[int, object]) -> None:
        samplers = _with_epochs(loader)
        self._watch.follow(samplers)
        for sampler in reversed(samplers):  # What a wrapper passes on to its sampler comes last, and holds.
            if id(sampler) not in except_for:
                sampler.set_epoch(epoch)

    def _resumable(self, loader: DataLoader[object], shuffle: Origin) -> DistributedSampler | None:
        """Return a sampler of ours that gives the order of the next pass, if there is one."""
        for sampler in samplers_of(loader):
            if isinstance(sampler, Shuffled):
                sampler.seed, first_epoch = shuffle
                if sampler.first_epoch != first_epoch:  # An attribute more would change keys that hold it.
                    sampler.first_epoch = first_epoch
        given: Any = loader.sampler
        if not _can_start_anywhere(loader):
            return None
        if isinstance(given, Shuffled | InOrder):
            return given.resumable()
        return given if isinstance(given, DistributedSampler) else _like_torchs(given)


def _can_start_anywhere(loader: DataLoader[object]) -> bool:
    """Tell whether the batches are plain runs of an order that we can compute."""
    sampler, grouping = loader.sampler, loader.batch_sampler
    if grouping is not None and not (type(grouping) is data.BatchSampler and grouping.sampler is sampler):
        return False
    if type(sampler) is data.DistributedSampler:  # Lightning puts it in. It keeps its dataset's first length.
        return len(sampler) == len(_like_torchs(sampler))
    is_known = type(sampler) in (Shuffled, InOrder)
    return is_known or getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__


def _like_torchs(given: Any) -> DistributedSampler:
    options = given.num_replicas, given.rank, given.shuffle, given.seed, given.drop_last
    sampler = DistributedSampler(range(len(given.dataset)), *options, order="torch")
    sampler.set_epoch(given.epoch)
    return sampler


def _computed_order(loader: DataLoader[object], sampler: DistributedSampler, saved: State | None) -> Order:
    if saved:
        sampler.load_state_dict(saved["sampler"])
    grouping = loader.batch_sampler
    return ComputedOrder(sampler, getattr(grouping, "batch_size", 1), getattr(grouping, "drop_last", False))


def _replayed_order(loader: DataLoader[object], saved: State | None) -> Order:
    batches = loader.batch_sampler if loader.batch_sampler is not None else ([i] for i in loader.sampler)
    # Lightning gives rank 0's state to all. A distributed sampler repeats, but with other indices.
    sharded = any(hasattr(each, name) for each in samplers_of(loader) for name in _SHARES)
    replay = saved["replay"] if saved else None
    return ReplayedOrder(batches, samplers_of(loader), replay, _rank(loader) if sharded else 0)


def _settings(loader: DataLoader[object]) -> dict[str, Any]:
    """What a state must have in common with the loader that loads it."""
    return {
        "length": len(loader.dataset),  # type: ignore[arg-type]
        "dataset": ", ".join(sorted({leaf._title() for leaf in leaves(loader.dataset)})),
        "batch_size": loader.batch_size,
        "shuffle": {Shuffled: True, InOrder: False}.get(type(loader.sampler)),
    }


def _split(dataset: Any) -> str:
    """Return a digest of which samples of the caches a few indices lead to."""
    last = len(dataset) - 1
    probes = sorted({last * step // (_SPLIT_PROBES - 1) for step in range(_SPLIT_PROBES) if last >= 0})
    return fingerprint([branch.indices for branch in cached_branches(dataset, np.array(probes, np.int64))])


def samplers_of(loader: DataLoader[object]) -> list[Any]:
    """Return the loader's samplers and those that they wrap, the outer ones first."""
    found: dict[int, object] = {}
    chain = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    for sampler in chain:
        if sampler is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            chain += [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
    return list(found.values())


def _with_epochs(loader: DataLoader[object]) -> list[Any]:
    return [sampler for sampler in samplers_of(loader) if callable(getattr(sampler, "set_epoch", None))]


def _shown_epochs(loader: DataLoader[object]) -> dict[int, int]:
    """Return the epochs of the samplers that show theirs as torch's does, by the sampler's id."""
    shown = {id(sampler): as_epoch(getattr(sampler, "epoch", None)) for sampler in _with_epochs(loader)}
    return {key: epoch for key, epoch in shown.items() if epoch is not None}


def _share(loader: DataLoader[object]) -> int | None:
    ranks = (getattr(each, name, None) for each in samplers_of(loader) for name in _SHARES.values())
    return next((rank for rank in ranks if isinstance(rank, int)), None)


def _rank(loader: DataLoader[object]) -> int:
    if (share := _share(loader)) is not None:
        return share
    if has_group():
        return dist.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdigit() else 0
