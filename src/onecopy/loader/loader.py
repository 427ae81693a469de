"""`Loader`: `DataLoader`'s batches, made by fusing the dataset's own transforms."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from multiprocessing import current_process
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from onecopy.datasets.tree import check_depth
from onecopy.errors import ArgumentError, ReadOnlyError, UnsupportedError
from onecopy.loader.batching.device import Destination, Device
from onecopy.loader.batching.swaps import PassTransforms
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.epochs import Epochs
from onecopy.loader.jobs import Jobs, PassSetup
from onecopy.loader.order import Order
from onecopy.loader.passes import Backlog, Failure, Pass
from onecopy.loader.pickling import loader_state, restore_loader
from onecopy.loader.randomness.origins import Origin
from onecopy.loader.randomness.seeds import DefaultWorkers, Sightings, has_workers
from onecopy.loader.samplers.checks import State
from onecopy.loader.samplers.default import InOrder, Shuffled
from onecopy.stored_names import public
from onecopy.system.cpus import cpus_for_rank
from onecopy.text import Explanation

_MOST_DEFAULT_WORKERS = 32


@public
class Loader(DataLoader[Any]):
    """Takes `DataLoader`'s arguments and yields its batches, many times faster.

    Where it knows every step of the dataset's transform, threads write samples straight into their batches.
    Otherwise it uses worker processes, and still fuses the steps that it knows. `explain` says which. Each
    pass is a new epoch, and `state_dict` resumes in the middle of one.

    Args:
        dataset: Any map-style dataset. Those of onecopy gain most.
        batch_size: Samples in a batch, or None to yield single samples.
        shuffle: Give each epoch a random order of its own.
        sampler: The indices to read, in place of `shuffle`.
        num_workers: Threads or processes. The default is this rank's share of the CPUs, up to 32. With 0,
            the loop's own thread does the work.
        collate_fn: Makes a batch from a list of samples. The default is torch's.
        drop_last: Leave out a last batch that is not full.
        device: Where batches arrive. The default is the CPU.
        memory_format: `torch.contiguous_format` or `torch.channels_last`, for batches of images.
        seed: Decides the shuffle and every random step. By default it is drawn at the first pass, and
            passes repeat wherever seeding would make those of `DataLoader` repeat.
        batch_sampler: The indices of each batch, in place of `batch_size`, `shuffle`, `sampler` and
            `drop_last`.
        pin_memory: Yield pinned batches, if there is an accelerator. `device="cuda"` needs no pinning.
        timeout: The most seconds to wait for a batch, or 0 for no limit.
        worker_init_fn: Called in each worker process with its number. A pass on threads calls it in one
            short-lived process, to see what it seeds.
        multiprocessing_context: How worker processes start: "fork", "spawn", "forkserver" or a context.
        generator: Where each pass draws a number. The default is torch's global generator.
        prefetch_factor: Batches under way for each worker process, or the least for all threads together.
            The default is 2. There are fewer where memory is short.
        persistent_workers: Keep worker processes from one pass to the next.
        pin_memory_device: Accepted and ignored, as by today's `DataLoader`.
        in_order: Accepted, but batches always come in order.

    Example:
        >>> loader = onecopy.Loader(train, batch_size=256, shuffle=True, device="cuda")
        >>> for images, labels in loader:
        ...     loss = cross_entropy(model(images), labels)
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        *,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        device: Device = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        seed: int | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise UnsupportedError(
                f"{type(dataset).__name__} is an iterable dataset, which has no indices.",
                remedy="Use DataLoader.",
            )
        check_depth(dataset)
        if shuffle and sampler is not None:
            raise ArgumentError(
                "shuffle=True and sampler= exclude each other.", remedy="Leave the shuffling to the sampler."
            )
        if isinstance(sampler, type):
            raise UnsupportedError(
                "sampler is a class.", remedy=f"Pass an instance: {sampler.__name__}(dataset)."
            )
        if num_workers is None:  # A daemon, such as a worker of a `Pool`, may start no processes.
            most = 0 if current_process().daemon else _MOST_DEFAULT_WORKERS
            num_workers = DefaultWorkers(min(cpus_for_rank(), most))
        own_order = sampler is None and batch_sampler is None
        try:
            if own_order:
                sampler = Shuffled(dataset, generator=generator) if shuffle else InOrder(dataset)
            super().__init__(
                dataset,
                batch_size,
                shuffle and not own_order,
                sampler,
                batch_sampler,  # type: ignore[arg-type]
                num_workers,
                collate_fn,
                pin_memory,
                drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
            )
        except ValueError as error:
            raise ArgumentError(str(error)) from None
        self.in_order = in_order  # Batches always come in order, which either value allows.
        self.device = device
        self.memory_format = memory_format
        self.seed = seed
        self._jobs = Jobs(Destination(device, memory_format, pin_memory))
        self._epochs = Epochs(self, seed)
        _meet_accelerate()
        # Lightning notes the arguments of loaders made in its hooks, to build them again. If this class was
        # imported only inside the hook, it has noted DataLoader's. With no notes, it reads our attributes.
        if not vars(self).get("__pl_inside_init"):
            for note in [name for name in vars(self) if name.startswith("__pl_")]:
                del vars(self)[note]

    def __iter__(self) -> Pass:  # type: ignore[override]
        # `DataLoader`'s workers would take their copies now. Without any, it reads the dataset at each batch.
        transforms = PassTransforms(self.dataset, with_settings=True) if has_workers(self) else None
        return Pass(self, self._batches(self._epochs.look(self), self._epochs.calls(), transforms))

    # Subclasses that keep one endless iterator call this to start it again.
    _get_iterator = __iter__  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        return loader_state(self, self._epochs.for_pickle(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        position = restore_loader(self, Loader.__init__, state)
        self._epochs.restore(**position)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "_is_accelerate_prepared":  # The first thing that Accelerate's `prepare` asks.
                _meet_accelerate()
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("device", "memory_format", "seed") and name in vars(self):
            raise ReadOnlyError(
                f"{name} cannot be changed on a Loader.", remedy="Make another: they cost nothing."
            )
        super().__setattr__(name, value)

    def check_worker_number_rationality(self) -> None:
        """Workers are mostly threads here, and a few too many cost nothing."""

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch, here and on the sampler. Otherwise it is one more than the last.

        Args:
            epoch: The same number on all ranks. The same number gives the same order and random steps.
        """
        self._epochs.set_epoch(self, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loop was given, in numbers and text."""
        return self._epochs.state_dict(self)

    def load_state_dict(self, state: State) -> None:
        """Make the next pass go on from a saved position, with the batches that it would have had.

        Args:
            state: What `state_dict` returned, for the same dataset and batch size.
        """
        self._epochs.load_state_dict(self, state)

    def explain(self) -> str:
        """Say which steps are fused, where each runs, and why."""
        return Explanation(self._jobs.explain(self))

    def _batches(
        self, seen: Sightings, calls: object, transforms: PassTransforms | None
    ) -> Generator[object, None, None]:
        if calls != self._epochs.calls():  # Lightning makes its first iterator, and then sets the epoch up.
            transforms = None
        order, origins = self._epochs.begin(self, seen, self._agreed_shuffle)
        yield from self._run_pass(order, order.tasks(), PassSetup(self, origins, transforms))

    def _agreed_shuffle(self, shuffle: Origin, epoch: int) -> Origin:
        return shuffle

    def _run_pass(
        self, order: Order, tasks: Iterator[BatchTask], setup: PassSetup
    ) -> Generator[object, None, None]:
        """Yield batches. If one fails, end the pass's threads and workers before the caller hears of it."""
        backlog = Backlog(tasks)
        while True:
            try:
                with ExitStack() as stack:
                    for batch in self._jobs.batches(setup, iter(backlog), stack):
                        order.advance(backlog.done())
                        yield batch
                        del batch
                return self._epochs.end(order)
            except Exception as error:
                if not backlog:
                    raise
                failure = Failure([error])
            yield failure
            order.advance(backlog.done())  # The caller has asked for more: DataLoader, too, goes on.


def _meet_accelerate() -> None:
    if "accelerate" in sys.modules:
        from onecopy.loader.accelerate_hooks import hook_accelerate

        hook_accelerate()
