"""The ranks of a process group, agreeing on small things through the group's store.

1. No collective of the group is used, so its backend and its timeout do not matter.
2. Every rank has a heartbeat, and watches the next rank's. So a live rank may take hours over a step,
   and a dead one is named within the timeout.
3. The first failure is posted in the store, and every rank raises it.
4. No call here blocks in the store, whose one connection the heartbeat needs too.
"""

from __future__ import annotations

import math
import os
import pickle
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from onecopy.errors import ArgumentError, ClusterError
from onecopy.fill.cluster.timed_store import TimedStore
from onecopy.system.threads import ThreadPool
from onecopy.system.torch_internals import process_group_store

T = TypeVar("T")

_DEFAULT_TIMEOUT_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 0.1
_LEAVING_SECONDS = 5.0
_MOST_NAMED = 8


@contextmanager
def join_rendezvous(
    group: dist.ProcessGroup | None, purpose: str, stop: threading.Event | None = None
) -> Iterator[Rendezvous]:
    """Wait for every rank of `group` to come for the same `purpose`. `stop` is set when one fails."""
    if not (dist.is_available() and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
        raise ArgumentError(
            f"group is {group!r}, not a process group that this rank belongs to. After init_process_group, "
            "pass torch.distributed.group.WORLD, or what new_group returned to one of its ranks."
        )
    rendezvous = Rendezvous(group, purpose, stop or threading.Event())
    try:
        rendezvous.wait_for_all()
        yield rendezvous
        rendezvous.gather(None)
    except BaseException as error:
        rendezvous.report_failure(
            f"rank {rendezvous.ranks[rendezvous.rank]} has failed: {type(error).__name__}: {error}"
        )
        raise
    finally:
        rendezvous.leave()


class Rendezvous:
    def __init__(self, group: dist.ProcessGroup, purpose: str, stop: threading.Event) -> None:
        self.timeout_seconds = _timeout_seconds()
        self.ranks: list[int] = dist.get_process_group_ranks(group)  # as the user knows them
        self.rank = self.ranks.index(dist.get_rank())
        self._purpose = purpose
        self._stop = stop
        self._failure: str | None = None
        self._step = 0
        self._present = len(self.ranks)
        self._over = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="onecopy-heartbeat", daemon=True)
        # torchrun's store outlives its workers, with what they left in it.
        prefix = f"onecopy/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{purpose}"
        rounds = PrefixStore(prefix, process_group_store(group))
        # Twice the timeout, since gloo may occupy the connection for one while it waits for its peers.
        self._thread, limit_seconds = ThreadPool(1), 2 * self.timeout_seconds
        self._rounds = TimedStore(rounds, self._thread, limit_seconds)
        # The store numbers the calls, not each rank, so a rank that missed one is in step for the next.
        with self._using_store():
            self._round = int(self._rounds.compare_set("round", "", "0"))
        self.store = TimedStore(PrefixStore(str(self._round), rounds), self._thread, limit_seconds)

    def wait_for_all(self) -> None:
        keys, deadline = self._keys("here"), time.monotonic() + self.timeout_seconds
        with self._using_store():
            self.store.set(keys[self.rank], "")
            for _ in _polls():
                if self.store.check(keys):
                    break
                if time.monotonic() > deadline or self.store.check(["failure"]):
                    absent = [rank for rank, key in zip(self.ranks, keys) if not self.store.check([key])]
                    self._present -= len(absent)
                    self.report_failure(
                        f"{name_ranks(absent)} did not call it within {self.timeout_seconds:g} s. Every rank "
                        "of the group must. If some are just slow to get there, raise ONECOPY_TIMEOUT."
                    )
                    break
            self._rounds.compare_set("round", str(self._round), str(self._round + 1))
        self.check()
        self._heartbeat.start()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, however long the others take, as long as they live."""
        self._step += 1
        keys = self._keys(self._step)
        with self._using_store():
            self.store.set(keys[self.rank], zlib.compress(pickle.dumps(value), 1))
            for _ in _polls():
                if self.store.check(keys):
                    break
                self.check()
            if self._step > 1:  # Whoever has come to this step has read the last.
                self.store.delete_key(self._keys(self._step - 1)[self.rank])
            return [pickle.loads(zlib.decompress(item)) for item in self.store.multi_get(keys)]

    def check(self) -> None:
        if self._failure is not None:
            raise ClusterError(f"{self._purpose} cannot go on: {self._failure}")

    def wait_for_failure(self) -> None:
        """After a broken connection: raise the failure behind it, if one turns up within the timeout."""
        self._stop.wait(self.timeout_seconds + 2 * self._beat_seconds)
        self.check()

    def report_failure(self, failure: str) -> None:
        """Tell all ranks of a failure, unless another came first."""
        if self._failure is None:
            with suppress(RuntimeError):
                failure = self.store.compare_set("failure", "", failure.encode(errors="replace")).decode()
            self._failure = failure
        self._stop.set()

    def leave(self) -> None:
        self._over.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join(_LEAVING_SECONDS)
        with suppress(RuntimeError):
            self.store.add("left", 1)
            # The store may live in rank 0, and end with it before the others have read the outcome.
            deadline = time.monotonic() + min(_LEAVING_SECONDS, self.timeout_seconds / 2)
            for _ in _polls() if self.ranks[self.rank] == 0 else ():
                if self.store.add("left", 0) >= self._present or time.monotonic() > deadline:
                    break
        self._thread.close()

    @property
    def _beat_seconds(self) -> float:
        return min(0.5, self.timeout_seconds / 10)

    def _beat(self) -> None:
        watched = (self.rank + 1) % len(self.ranks)
        beats, heard = 0, time.monotonic()
        with suppress(ClusterError), self._using_store():
            while not self._over.wait(self._beat_seconds):
                self.store.add(f"beats/{self.rank}", 1)
                if self.store.check(["failure"]):
                    self.report_failure(self.store.get("failure").decode())
                if (now := self.store.add(f"beats/{watched}", 0)) != beats:
                    beats, heard = now, time.monotonic()
                elif time.monotonic() - heard > self.timeout_seconds:
                    self.report_failure(
                        f"rank {self.ranks[watched]} has given no sign of life for "
                        f"{self.timeout_seconds:g} s (ONECOPY_TIMEOUT), so it has died or is cut off. "
                        "See its log. What is cached stays valid."
                    )

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except ClusterError:
            raise
        except RuntimeError as error:
            self._failure = self._failure or (
                "the connection to the group's store is lost, so rank 0 or its launcher, which holds the "
                f"store, has died, is frozen or is cut off. See its log. ({str(error).splitlines()[0]})"
            )
            self._stop.set()
            self.check()

    def _keys(self, step: object) -> list[str]:
        return [f"step/{step}/{rank}" for rank in range(len(self.ranks))]


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{'rank' if len(names) == 1 else 'ranks'} {', '.join(names[:_MOST_NAMED])}{more}"


def _polls() -> Iterator[None]:
    """Yield for ever, pausing for a tenth of the time that has passed."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(0.0005 + (time.monotonic() - started) / 10, _LONGEST_PAUSE_SECONDS))


def _timeout_seconds() -> float:
    text = os.environ.get("ONECOPY_TIMEOUT")
    with suppress(ValueError):
        if 0 < (seconds := float(text or _DEFAULT_TIMEOUT_SECONDS)) < math.inf:
            return seconds
    raise ArgumentError(f"ONECOPY_TIMEOUT is {text!r}. Give a number of seconds above 0.")
