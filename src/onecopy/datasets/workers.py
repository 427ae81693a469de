"""`DataLoader` as a pool of worker processes: it already notices deaths, and passes errors and tensors."""

import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from onecopy.errors import SampleError


class Workers(DataLoader[Any]):
    """Calls `tasks[task]` in worker processes for each task of `feed`, and yields the results in order."""

    def __init__(
        self, tasks: Dataset[Any], feed: Any, num_workers: int, *, seed: int, **options: Any
    ) -> None:
        super().__init__(
            tasks,
            batch_size=None,
            sampler=feed,
            num_workers=num_workers,
            collate_fn=_as_is,
            generator=torch.Generator().manual_seed(seed),  # The global one stays as it is.
            **options,
        )

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is right when they wait for storage."""

    @contextmanager
    def started(self) -> Iterator[Iterator[Any]]:
        method = (self.multiprocessing_context or multiprocessing).get_start_method()
        results: Any = None
        try:
            with _holding_back_ctrl_c() if method == "fork" else nullcontext():
                results = iter(self)
            yield results
        except RuntimeError as error:
            self._end(results)
            if "DataLoader worker (pid" in str(error):
                raise SampleError(
                    f"{str(error).strip().rstrip('.')}. A worker is most often killed for lack of memory or "
                    "of room in /dev/shm. Use fewer workers, or run `onecopy doctor`."
                ) from error
            raise
        except BaseException:
            self._end(results)
            raise
        if not self.persistent_workers:
            results._shutdown_workers()

    def _end(self, results: Any) -> None:
        """End the workers now. Left to itself, DataLoader gives each busy one five seconds."""
        self._iterator = None
        if results is None:
            return
        if results._worker_pids_set:  # Or torch would report one that has barely started as killed.
            results._worker_pids_set = False
            signal_handling._remove_worker_pids(id(results))  # type: ignore[attr-defined]
        for worker in results._workers:
            worker.terminate()
        results._shutdown_workers()


@contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """Python swallows a KeyboardInterrupt that arrives during a fork, so deliver it afterwards.

    The workers inherit a handler that does nothing, and are ended by their parent.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived.pop())


def _as_is(value: Any) -> Any:
    return value
