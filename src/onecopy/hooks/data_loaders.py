"""The hooks on torch's `DataLoader`. It imports no library.

Subclasses differ in how they start passes and workers, but all build on one iterator and two fetchers. An
iterator gives its `collate_fn` to each fetcher, in whichever process, so that is what carries its feed.
The loader and its dataset are left as they are.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from operator import length_hint
from time import perf_counter
from typing import TYPE_CHECKING, Any

from onecopy.hooks import session
from onecopy.readers import reading
from onecopy.system.patches import Function, Patches

if TYPE_CHECKING:
    from onecopy.hooks.feed import Feed

PATCHES = Patches()

_FETCHERS = ("_MapDatasetFetcher", "_IterableDatasetFetcher")
_FETCHER_ARGUMENTS = ["kind", "dataset", "auto_collation", "collate_fn", "drop_last"]
_FEED = "_onecopy_feed"  # an attribute of iterators and fetchers


class _Carrier:
    def __init__(self, collate_fn: Callable[[Any], Any], feed: Feed) -> None:
        self.collate_fn, self.feed = collate_fn, feed

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)


def new_feed(loader: Any) -> Feed | None:
    """Return the feed for a pass that begins, or None if the pass is to be left alone."""
    from onecopy.system.processes import is_worker

    owner = session.current
    # A loader inside a dataset is served along with the one around it.
    if owner is None or owner.has_failed or reading.current.get() is not None or is_worker():
        return None
    try:
        from onecopy.hooks.feed import Feed

        return Feed(owner, loader)
    except Exception as error:
        session.fault("cannot serve a loader", error)
        return None


def _start(original: Function) -> Function:
    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, loader, *args, **kwargs)
        held = vars(iterator)
        if "_collate_fn" not in held or not sys.modules["torch"].__version__.startswith("2."):
            _unknown_torch()
        elif _FEED not in held and (feed := new_feed(loader)) is not None:
            held[_FEED], held["_collate_fn"] = feed, _Carrier(held["_collate_fn"], feed)

    return _unseen_by_warnings(__init__)


def _restart(original: Function) -> Function:
    def _reset(iterator: Any, loader: Any, first_iter: bool = False, *args: Any, **kwargs: Any) -> Any:
        if (feed := getattr(iterator, _FEED, None)) is not None:
            now = perf_counter()
            if first_iter:  # The workers have just been started.
                feed.loop.waited_seconds += now - feed.loop.latest
                feed.loop.latest = now
            else:
                feed.loop.begin_pass(now)
        return original(iterator, loader, first_iter, *args, **kwargs)

    return _reset


def timed(original: Function) -> Function:
    def __next__(iterator: Any) -> Any:
        if (feed := getattr(iterator, _FEED, None)) is None:
            return original(iterator)
        loop, start = feed.loop, perf_counter()
        try:
            return original(iterator)
        finally:
            loop.latest = end = perf_counter()
            loop.waited_seconds += end - start

    return _unseen_by_warnings(__next__)


def _create(original: Function) -> Function:
    def create_fetcher(kind: Any, dataset: Any, auto_collation: Any, collate_fn: Any, drop_last: Any) -> Any:
        if type(collate_fn) is not _Carrier:
            return original(kind, dataset, auto_collation, collate_fn, drop_last)
        feed = collate_fn.feed
        feed.begin_pass()
        # It calls an iterable dataset's `__iter__`.
        fetcher = feed.call(original, kind, dataset, auto_collation, collate_fn.collate_fn, drop_last)
        if hasattr(fetcher, "__dict__"):
            vars(fetcher)[_FEED] = feed
        return fetcher

    return create_fetcher


def _serve(original: Function) -> Function:
    def served(fetcher: Any, feed: Feed, indices: Any) -> Any:
        try:
            return feed.call(original, fetcher, indices)
        finally:
            feed.count(length_hint(indices, 1) if fetcher.auto_collation else 1)

    def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
        if (feed := getattr(fetcher, _FEED, None)) is None:
            return original(fetcher, possibly_batched_index)
        # Any other caller might look at the batch, and so must get it as it is.
        if feed.is_in_worker and sys._getframe(1).f_code.co_name == "_worker_loop":
            return feed.send(partial(served, fetcher, feed), possibly_batched_index)
        return served(fetcher, feed, possibly_batched_index)

    return fetch


def _unseen_by_warnings(hook: Function) -> Function:
    """Torch warns at its caller's line. `warnings` passes over a frame only if its file has these words."""
    hook.__code__ = hook.__code__.replace(co_filename="<onecopy's hook, skipped like importlib._bootstrap>")
    return hook


def _unknown_torch() -> None:
    session.say(
        f"onecopy does not know the DataLoader of torch {sys.modules['torch'].__version__}, so data is "
        "loaded as it would be without it. Upgrade onecopy."
    )


@PATCHES.on_import("torch.utils.data.dataloader")
def _hook_data_loader(module: Any) -> None:
    try:
        iterator, kinds = module._BaseDataLoaderIter, module._DatasetKind
        hooks = [
            (iterator, "__init__", _start),
            (iterator, "_reset", _restart),
            (iterator, "__next__", timed),
            (kinds, "create_fetcher", _create),
            *((getattr(module._utils.fetch, name), "fetch", _serve) for name in _FETCHERS),
        ]
        is_known = (
            all(name in vars(owner) for owner, name, _ in hooks)
            and list(signature(kinds.create_fetcher).parameters) == _FETCHER_ARGUMENTS
            and all(len(signature(owner.fetch).parameters) == 2 for owner, _, _ in hooks[-2:])
        )
    except (AttributeError, TypeError, ValueError):
        is_known = False
    if not is_known:
        return _unknown_torch()
    for owner, name, make in hooks:
        PATCHES.hook(owner, name, make)
    return None
