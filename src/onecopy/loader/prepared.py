"""The `Loader` that Accelerate's `prepare` returns. It stands in for Accelerate's own loaders."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.epochs import samplers_of
from onecopy.loader.jobs import Jobs, PassSetup
from onecopy.loader.loader import Loader
from onecopy.loader.order import Order
from onecopy.loader.passes import Pass
from onecopy.loader.randomness.origins import Origin
from onecopy.loader.samplers.checks import State
from onecopy.loader.samplers.default import InOrder, Shuffled
from onecopy.loader.samplers.padding import padding_last, real_samples
from onecopy.stored_names import pickled_by_stored_name

_POSITION = "sampler", "replay"  # the entries of a state that lies inside an epoch
_OF_EPOCH = "seed", "epoch", "randomness"


@pickled_by_stored_name
class PreparedLoader(Loader):
    """A `Loader` that gives this rank its share of the batches, and tells Accelerate where it ends."""

    end_of_dataloader = False  # whether the loop holds the last batch
    remainder = -1  # how many samples of all ranks' last batches are no padding; 0 or -1 for all
    total_batch_size: int | None  # over all ranks
    use_stateful_dataloader: bool
    rng_types: list[str]  # what takes rank 0's state at each pass; "generator" stands for the samplers'
    _ranks: int
    _data_seed: int | None  # With one, the ranks agree without asking.
    _skipped = 0
    _passes = 0  # that have begun

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return max(0, super().__len__() - self._skipped)

    def __iter__(self) -> Pass:  # type: ignore[override]
        self._tell_dataset(self._epochs.next_epoch(self))
        return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._tell_dataset(epoch)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dealt": [self._ranks, self.total_batch_size]}

    def load_state_dict(self, state: State) -> None:
        ours = [self._ranks, self.total_batch_size]
        if isinstance(state, Mapping) and "replay" in state and (theirs := state.get("dealt", ours)) != ours:
            raise ArgumentError(
                f"the state was saved in mid-epoch by {theirs[0]} ranks with {theirs[1]} samples a step, and "
                f"there are {ours[0]} with {ours[1]} now.",
                remedy="Resume with the same numbers, or start the epoch anew with set_epoch.",
            )
        super().load_state_dict(state)

    def _for_checkpoint(self) -> dict[str, Any]:
        """Unless they ask for a stateful loader, scripts skip batches themselves or repeat the epoch."""
        state = self.state_dict()
        return state if self.use_stateful_dataloader else {name: state[name] for name in _OF_EPOCH}

    def _from_checkpoint(self, state: State) -> None:
        if state.keys() == set(_OF_EPOCH):  # It fits any dataset and batch size, as a stock loader would.
            state = {**{k: v for k, v in self.state_dict().items() if k not in _POSITION}, **state}
        self.load_state_dict(state)

    def _skipping(self, batches: int) -> PreparedLoader:
        """Return a loader that leaves out an epoch's first batches, and counts epochs with this one."""
        if operator.index(batches) < 0:
            raise ArgumentError(f"num_batches is {batches}.", remedy="Give a whole number from 0 up.")
        rest = object.__new__(type(self))
        vars(rest).update(vars(self), _skipped=self._skipped + batches)
        return rest

    def _tell_dataset(self, epoch: int) -> None:
        if callable(set_epoch := getattr(self.dataset, "set_epoch", None)):
            set_epoch(epoch)

    def _agreed_shuffle(self, shuffle: Origin, epoch: int) -> Origin:
        """Make all ranks deal the same order. This is a collective only where a stock loader has one."""
        utils = import_module("accelerate.utils")
        utils.synchronize_rng_states([kind for kind in self.rng_types if kind != "generator"])
        shuffling = [each for each in samplers_of(self) if hasattr(each, "generator")]
        generators = [each.generator for each in shuffling if isinstance(each.generator, torch.Generator)]
        if self._data_seed is not None:
            for generator in generators:
                generator.manual_seed((self._data_seed + epoch) % 2**64)
        elif shuffling and "generator" in self.rng_types:
            ours = [shuffle[0], epoch - shuffle[1], *(each.get_state() for each in generators)]
            seed, count, *states = utils.broadcast_object_list(ours)
            for generator, state in zip(generators, states):
                generator.set_state(state)
            return seed, epoch - count
        return shuffle

    def _run_pass(
        self, order: Order, tasks: Iterator[BatchTask], setup: PassSetup
    ) -> Generator[object, None, None]:
        gradients, progress = import_module("accelerate.state").GradientState, _Progress()
        self.end_of_dataloader, self.remainder = False, self._remainder()
        number = self._passes = self._passes + 1
        gradients()._add_dataloader(self)
        try:
            with closing(super()._run_pass(order, self._tasks(order, tasks, progress), setup)) as batches:
                for batch in batches:
                    progress.under_way -= 1
                    if progress.has_last and not progress.under_way:
                        self.end_of_dataloader = True
                        self._epochs.end(order)  # A state that is saved now leads to the next epoch.
                    yield batch
                    del batch
        finally:
            if number == self._passes:  # An older pass may be dropped while a newer one runs.
                gradients()._remove_dataloader(self)
            # Accelerate holds each loader for good, and `Trainer` prepares a new one for each evaluation.
            if self._passes == 1 and not self.persistent_workers:
                self._jobs = Jobs(self._jobs.destination)

    def _tasks(self, order: Order, tasks: Iterator[BatchTask], progress: _Progress) -> Iterator[BatchTask]:
        """Look one task ahead to know the last. Skipped ones count, so the rest draws as it would have."""
        task = next(tasks, None)
        while task is not None and order.count < self._skipped:
            order.advance(task)
            task = next(tasks, None)
        while task is not None:
            following = next(tasks, None)
            progress.under_way, progress.has_last = progress.under_way + 1, following is None
            if following is None and self.remainder > 0 and type(self.batch_sampler) is BatchSampler:
                task = task._replace(indices=padding_last(self.batch_sampler.sampler, list(task.indices)))
            yield task
            task = following

    def _remainder(self) -> int:
        grouping = _grouping(self)
        if _is_dealt(grouping):
            grouping = grouping.batch_sampler
        if self.total_batch_size is None or getattr(grouping, "drop_last", False):
            return -1
        if _distributed(self) and self._ranks == 1:
            return -1
        samples = real_samples(grouping.sampler) if type(grouping) is BatchSampler else None
        if samples is None and not _distributed(self):
            samples = self.total_dataset_length
        return -1 if samples is None else samples % self.total_batch_size


@dataclass
class _Progress:
    under_way: int = 0  # tasks whose batches the loop has not been given
    has_last: bool = False  # whether the pass's last task has been taken


def prepare(loader: Loader, options: Mapping[str, Any], prepare_stock: Callable[..., Any]) -> PreparedLoader:
    """Return a prepared copy of a loader. `options` are the arguments of `prepare_data_loader`."""
    process = import_module("accelerate").PartialState()
    _check_options(options, process)
    # Only Accelerate knows which ranks read the same data, as under tensor parallelism.
    plain = dict.fromkeys({"split_batches", "use_stateful_dataloader"} & options.keys(), False)
    stock = prepare_stock(DataLoader(range(1)), **{**options, **plain, "rng_types": None})  # type: ignore[arg-type]
    ranks = getattr(stock.batch_sampler, "num_processes", 1)
    rank = getattr(stock.batch_sampler, "process_index", 0)

    state = Loader.__getstate__(loader)
    arguments, position, attributes = state["arguments"], state["position"], state["attributes"]
    if stock.device is not None:
        arguments["device"] = stock.device
    grouping = _grouping(loader)
    if type(loader.sampler) in (Shuffled, InOrder):  # They hold the epoch of the loader that has them.
        arguments["sampler"] = copy.copy(loader.sampler)
        if type(grouping) is BatchSampler:
            grouping = BatchSampler(arguments["sampler"], grouping.batch_size, grouping.drop_last)

    is_shared, distributed = ranks > 1 or process.num_processes > 1, _distributed(loader)
    batch_size, is_split = getattr(grouping, "batch_size", None), options["split_batches"]
    if is_shared and distributed:
        _check_distributed(distributed, ranks, options)
    elif is_shared and not any(map(_is_dealt, samplers_of(loader))):
        dealt = _dealt(grouping, ranks, rank, options, position)
        attributes.pop("batch_sampler", None)
        if loader.batch_sampler is None:
            arguments["sampler"] = dealt
        else:
            arguments.update(batch_sampler=dealt, batch_size=1, sampler=None, drop_last=False)

    data_seed, deals = None, is_shared and not distributed
    if options.get("use_seedable_sampler"):
        seeds = loader.seed, options.get("data_seed"), torch.initial_seed()
        data_seed = next(seed for seed in seeds if seed is not None)
        if not position["saved"]:
            position.update(seed=data_seed, randomness=None)
    attributes.update(
        total_batch_size=batch_size and batch_size * (1 if is_split else ranks),
        use_stateful_dataloader=bool(options.get("use_stateful_dataloader")),
        rng_types=[kind for kind in options["rng_types"] or () if deals or kind != "generator"],
        _ranks=ranks,
        _data_seed=None if distributed else data_seed,
    )
    prepared = object.__new__(PreparedLoader)
    prepared.__setstate__(state)
    for sampler in samplers_of(prepared):
        is_steered = deals or (data_seed is not None and isinstance(sampler, RandomSampler))
        if is_steered and getattr(sampler, "generator", ...) is None and type(sampler) is not Shuffled:
            sampler.generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
    return prepared


def _grouping(loader: Loader) -> Any:
    """Return what gives the indices of each batch. With `batch_size=None`, a sampler may do that."""
    if loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler):
        return loader.sampler
    return loader.batch_sampler


def _is_dealt(sampler: object) -> bool:
    return isinstance(sampler, import_module("accelerate.data_loader").BatchSamplerShard)


def _distributed(loader: Loader) -> list[Any]:
    """Return the samplers that give one rank's share by themselves, and say so as torch's does."""
    return [each for each in samplers_of(loader) if (getattr(each, "num_replicas", 1) or 1) > 1]


def _dealt(grouping: Any, ranks: int, rank: int, options: Mapping[str, Any], position: State) -> Any:
    if grouping is None:
        raise UnsupportedError(
            "Accelerate deals batches to the ranks, and batch_size is None.",
            remedy="Pass a batch_size, or sampler=onecopy.DistributedSampler(dataset).",
        )
    if position["saved"]:
        raise ArgumentError(
            "this Loader has a position in mid-epoch, which does not tell each rank's.",
            remedy="Save and load the state of the loader that prepare returns.",
        )
    shard = import_module("accelerate.data_loader").BatchSamplerShard
    try:
        return shard(grouping, ranks, rank, options["split_batches"], options["even_batches"])
    except ValueError as error:
        raise ArgumentError(str(error)) from None


def _check_options(options: Mapping[str, Any], process: Any) -> None:
    if options["dispatch_batches"]:
        raise UnsupportedError(
            "dispatch_batches=True has rank 0 read for all, and each rank's Loader reads for itself.",
            remedy="Leave dispatch_batches out: the ranks of a machine share one cache anyway.",
        )
    if process.distributed_type == "XLA":
        raise UnsupportedError(
            "a Loader cannot be prepared for XLA.", remedy="Prepare a DataLoader, which reads the same cache."
        )


def _check_distributed(samplers: list[Any], ranks: int, options: Mapping[str, Any]) -> None:
    sampler, name = samplers[0], type(samplers[0]).__name__
    instead = "Give the Loader shuffle= in place of that sampler"
    if sampler.num_replicas != ranks:
        raise ArgumentError(
            f"{name} makes {sampler.num_replicas} shares, and Accelerate has {ranks} ranks that read "
            "different data.",
            remedy=f"{instead}, or pass the sampler num_replicas={ranks} and its rank among those.",
        )
    if options["split_batches"]:
        raise ArgumentError(
            f"split_batches=True splits each batch between the ranks, but {name} gives each its own batches.",
            remedy=f"{instead}, or leave split_batches out.",
        )
    is_unpadded = getattr(sampler, "pad", True) is False and not getattr(sampler, "drop_last", False)
    if options["even_batches"] and is_unpadded and (real_samples(sampler) or 0) % ranks:
        raise ArgumentError(
            f"even_batches=True promises all ranks equally many samples, but {name} has pad=False.",
            remedy="Leave pad out, since gather_for_metrics drops the padding, or set even_batches=False.",
        )
