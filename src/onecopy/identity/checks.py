"""Loading a hit again, since no analysis sees a clock, a Manager, OpenCV's generator or a database.

1. The first hit of each process and pass is checked. Then at most 1 in 1,000 is, within 1% of the time.
2. A difference drops all that is stored. After a second one, nothing is stored any more.
3. A check runs in a forked child, so that nothing which it opens reaches a later worker. Where loads have
   been seen to leave nothing behind, a thread is quicker. Either can be given up if it hangs. A load that
   only indexes tensors needs neither: see `accept`.
"""

from __future__ import annotations

import contextvars
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from onecopy.errors import warn
from onecopy.identity import passes
from onecopy.identity.draws.generators import get_state, global_generators, set_state
from onecopy.identity.hashing import fingerprint
from onecopy.identity.rounding import or_stored
from onecopy.memory.segments.header import FORMAT_VERSION, MOST_DROPS, Identity, State, is_first
from onecopy.system import forking
from onecopy.system.processes import is_worker

HITS_PER_CHECK = 1000
PATIENCE_SECONDS = 10.0  # or so many times a first load, if that is longer
_TIME_SHARE = 0.01
_MOST_FIRST_HITS = 16  # in a pass, where one call has made many caches
_FEW_SAMPLES, _VOLUME_BYTES = 16, 16 << 20

Load = Callable[[], object]  # It returns what a hit would give, and raises if it cannot tell.


class _Answer(NamedTuple):
    digest: str = ""
    fault: str = ""  # why there is none
    is_untidy: bool = False


class Checks:
    """Decides which hits of one call's caches this process checks, and checks them."""

    def __init__(self, *, are_on: bool = True) -> None:
        self._are_on = are_on
        self._turn = object()
        self._checked: set[Hashable] = set()  # the caches that have had a first hit in this turn
        self._repeats: Counter[Hashable] = Counter()
        self._hits = 0
        self._not_before = 0.0
        self._has_differed = False
        self._loader_pid = 0  # this process's, once it has had a miss
        passes.notice_data_loaders()

    def __reduce__(self) -> tuple[object, ...]:
        return partial(Checks, are_on=self._are_on), ()

    def is_due(self, cache: Hashable, hits: int = 1) -> bool:
        """Count hits of a cache, and tell whether to `confirm` one."""
        self._hits += hits
        if self._turn is not passes.turn:
            self._turn, self._checked, self._hits = passes.turn, set(), 0
        if cache not in self._checked:
            self._checked.add(cache)
            if len(self._checked) <= _MOST_FIRST_HITS or self._has_differed:
                return True
        return self._hits >= HITS_PER_CHECK and time.monotonic() >= self._not_before

    def repeat(self, cache: Hashable, state: memoryview, samples: int, nbytes: int) -> None:
        """Take a cache's next hit for the first of a pass by hand, unless that would fork again too soon.

        Over a few volumes, nearly every patch would begin a pass, and a check costs as much as a hundred
        patches. Beyond the share of time, only the first, second, fourth, eighth... of such passes have one.
        """
        is_large = samples < _FEW_SAMPLES and nbytes >= samples * _VOLUME_BYTES
        self._repeats[cache] += 1
        is_cheap = not state[State.UNTIDY] and (not is_large or self._repeats[cache].bit_count() == 1)
        if is_cheap or time.monotonic() >= self._not_before:
            self._checked.discard(cache)

    def loading(self, state: memoryview) -> AbstractContextManager[None]:
        """Enter this for each miss. The first of a process shows whether loads leave anything behind."""
        if self._loader_pid == os.getpid() or not self._are_on:
            return nullcontext()
        self._loader_pid = os.getpid()
        return _noting_traces(state)

    def accept(self, is_same: Callable[[], bool], state: memoryview) -> bool:
        """Check a hit in the caller's own way, which cannot hang or draw. If that says no, `confirm` it."""
        started = time.monotonic()
        if self._are_on and not is_same():
            return False
        state[State.HIT], self._hits = 1, 0
        self._rest_after(started)
        return True

    def confirm(
        self,
        what: str,
        read: Load,
        load: Load,
        state: memoryview,
        drop: Callable[[int], bool],
        held: Identity,
    ) -> bool:
        """Tell whether a hit may be served. `read` gives it, and raises `LookupError` if it is gone."""
        state[State.HIT], self._hits = 1, 0
        if not self._are_on or forking.is_child:
            return True
        started, drops = time.monotonic(), state[State.DROPS]  # First, or one difference could count twice.
        passes.notice_data_loaders()
        try:
            stored = fingerprint(value := read())
        except LookupError:
            return False
        if held.format_version < FORMAT_VERSION:
            load = partial(or_stored, load, value)
        del value
        answers = []
        for answer in self._answers(load, state):
            answers.append(answer)
            if answer.digest == stored:
                break
        self._rest_after(started)
        if answers[-1].digest == stored:
            return True
        if not any(answer.digest for answer in answers):
            if is_first(state, State.UNCHECKED):
                warn(f"{what} is served unchecked, since loading it again {answers[0].fault}.")
            return True
        self._checked, self._has_differed = set(), True
        if drop(drops + 1):
            _warn_of_difference(what, is_last=drops + 1 >= MOST_DROPS)
        return False

    def _rest_after(self, started: float) -> None:
        self._not_before = time.monotonic() + (time.monotonic() - started) / _TIME_SHARE

    def _answers(self, load: Load, state: memoryview) -> Iterator[_Answer]:
        """Load in one way and then, if asked, in the other.

        A thread lacks its caller's modes, such as autocast. A child lacks the GPU and the connections, and
        adds floats on one thread.
        """
        seconds = PATIENCE_SECONDS * max(1.0, state[State.LOAD_MS] / 1000)
        is_tidy = state[State.LOAD_MS] and not state[State.UNTIDY]
        may_load_here = self._loader_pid == os.getpid() or is_worker()
        for way in [_on_thread, _in_child] if is_tidy else [_in_child, _on_thread]:
            answer = way(load, seconds)
            if answer.is_untidy:
                state[State.UNTIDY] = 1
            elif answer.digest and not state[State.LOAD_MS]:
                state[State.LOAD_MS] = 1
            yield answer
            # After a difference the caller would load here in any case.
            if answer.fault.startswith("hung") or not (answer.digest or is_tidy or may_load_here):
                return


def _traces() -> set[str]:
    """Name this process's open files and threads."""
    return {kind + name for kind in ("fd", "task") for name in os.listdir(f"/proc/self/{kind}")}


@contextmanager
def _noting_traces(state: memoryview) -> Iterator[None]:
    before, started = _traces(), time.monotonic()
    try:
        yield
    finally:
        if _traces() - before:
            state[State.UNTIDY] = 1
    state[State.LOAD_MS] = max(state[State.LOAD_MS], math.ceil(1000 * (time.monotonic() - started)))


def _answer(load: Load) -> _Answer:
    """Call this on a new thread or in a child."""
    if opencv := sys.modules.get("cv2"):  # Each thread's generator starts alike, and would repeat a draw.
        opencv.setRNGSeed(int.from_bytes(os.urandom(3), "little"))
    try:
        return _Answer(fingerprint(load()))
    except BaseException as error:
        return _Answer(fault=f"failed ({type(error).__name__}: {error!s:.200})")


def _on_thread(load: Load, seconds: float) -> _Answer:
    answers: list[_Answer] = []
    run = contextvars.copy_context().run
    thread = threading.Thread(target=lambda: answers.append(run(_answer, load)), name="onecopy-check")
    thread.daemon = True
    # Beside another thread the main one may be drawing, and must not get the same numbers twice.
    is_main = threading.current_thread() is threading.main_thread()
    generators = [(each, get_state(each)) for each in global_generators().values() if is_main]
    try:
        thread.start()
    except RuntimeError as error:  # Python is shutting down, or no thread is left.
        return _Answer(fault=f"could not start ({error})")
    thread.join(seconds)
    for generator, state in generators:
        set_state(generator, state)
    return answers[0] if answers else _Answer(fault=f"hung for {seconds:.0f} s", is_untidy=True)


def _in_child(load: Load, seconds: float) -> _Answer:
    def run(_: None) -> _Answer:
        before = _traces()
        return _answer(load)._replace(is_untidy=bool(_traces() - before))

    (answer,) = forking.map_in_child(run, [None], most_seconds=seconds)
    if isinstance(answer, forking.NeedsParent):
        return _Answer(fault="does not work in a forked child")
    return answer if isinstance(answer, _Answer) else _Answer(fault=answer.reason)


def _warn_of_difference(what: str, *, is_last: bool) -> None:
    if is_last:
        warn(
            f"{what} differs from what was stored, for the second time, so that code now runs as written at "
            "every read. cache() goes on with the files of known readers. Elsewhere, memoize only what reads."
        )
    else:
        warn(
            f"{what} was loaded again and differs from what was stored, so all stored results are dropped. A "
            "file has changed, or the code reads a clock, a seed, a database or another hidden state."
        )
