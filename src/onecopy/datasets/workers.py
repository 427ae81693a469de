"""`DataLoader` as a pool of worker processes: it already notices deaths, and passes errors and tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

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
        results: Any = iter(self)
        try:
            yield results
        except RuntimeError as error:
            self._end(results)
            if "DataLoader worker (pid" in str(error):
                raise SampleError(
                    f"{str(error).strip().rstrip('.')}. A worker is most often killed for lack of memory or of "
                    "room in /dev/shm. Use fewer workers, or run `onecopy doctor`."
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
        for worker in results._workers:
            worker.terminate()
        results._shutdown_workers()


def _as_is(value: Any) -> Any:
    return value
