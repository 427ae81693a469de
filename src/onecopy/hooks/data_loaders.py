"""The hooks on torch's `DataLoader`. It imports no library.

Subclasses of `DataLoader` differ in how they start passes and workers, but all build on one iterator and one
maker of fetchers. So those are hooked, and the loader and its dataset are left as they are.
"""

from __future__ import annotations

import sys
from inspect import signature
from time import perf_counter
from typing import TYPE_CHECKING, Any

from onecopy.hooks import session
from onecopy.readers import reading
from onecopy.system.patches import Function, Patches

if TYPE_CHECKING:
    from onecopy.hooks.feed import Feed

PATCHES = Patches()

_FETCHER_ARGUMENTS = ["kind", "dataset", "auto_collation", "collate_fn", "drop_last"]


def new_feed(loader: Any) -> Feed | None:
    """Return the feed for a pass that begins, or None if the pass is to be left alone."""
    owner = session.current
    if owner is None or owner.has_failed:
        return None
    try:
        from onecopy.hooks import fetchers  # noqa: F401 (here, where a fault is caught)
        from onecopy.hooks.feed import Feed
        from onecopy.system.processes import is_worker

        # A loader inside a dataset is served along with the one around it.
        return None if reading.current.get() or is_worker() else Feed(owner, loader)
    except Exception as error:
        session.fault("cannot serve a loader", error)
        return None


def _start(original: Function) -> Function:
    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, loader, *args, **kwargs)
        if session.current is None or hasattr(iterator, "_onecopy"):
            return
        if not (hasattr(iterator, "_collate_fn") and sys.modules["torch"].__version__.startswith("2.")):
            _unknown_torch()
        elif (feed := new_feed(loader)) is not None:
            from onecopy.hooks.fetchers import Fetching

            iterator._onecopy = iterator._collate_fn = Fetching(iterator._collate_fn, feed)

    return _unseen_by_warnings(__init__)


def _restart(original: Function) -> Function:
    def _reset(iterator: Any, loader: Any, first_iter: bool = False, *args: Any, **kwargs: Any) -> Any:
        if (timer := getattr(iterator, "_onecopy", None)) is not None:
            if first_iter:  # The workers have just been started.
                timer.note(timer.loop.latest, perf_counter())
            else:
                timer.loop.begin_pass(perf_counter())
        return original(iterator, loader, first_iter, *args, **kwargs)

    return _reset


def timed(original: Function) -> Function:
    """This alone runs for each batch of a loop that has nothing to serve, so it does the least it can."""

    def __next__(iterator: Any) -> Any:
        if (timer := getattr(iterator, "_onecopy", None)) is None:
            return original(iterator)
        if timer.untimed:
            timer.untimed -= 1
            return original(iterator)
        start = perf_counter()
        try:
            return original(iterator)
        finally:
            timer.note(start, perf_counter())

    return _unseen_by_warnings(__next__)


def _create(original: Function) -> Function:
    def create_fetcher(kind: Any, dataset: Any, auto_collation: Any, collate_fn: Any, drop_last: Any) -> Any:
        if type(collate_fn).__module__ == "onecopy.hooks.fetchers":
            return collate_fn.create(original, kind, dataset, auto_collation, drop_last)
        return original(kind, dataset, auto_collation, collate_fn, drop_last)

    return create_fetcher


def _unseen_by_warnings(hook: Function) -> Function:
    """Torch warns at its caller's line. `warnings` passes over a frame only if its file has these words."""
    hook.__code__ = hook.__code__.replace(co_filename="<onecopy's hook, skipped like importlib._bootstrap>")
    return hook


def _unknown_torch() -> None:
    session.say(
        f"onecopy does not know the DataLoader of torch {sys.modules['torch'].__version__}, so data is "
        "loaded as it would be without it. Upgrading onecopy may help."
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
        ]
        has_all = all(name in vars(owner) for owner, name, _ in hooks)
        is_known = has_all and list(signature(kinds.create_fetcher).parameters) == _FETCHER_ARGUMENTS
    except (AttributeError, TypeError, ValueError):
        is_known = False
    if not is_known:
        _unknown_torch()
        return
    for owner, name, make in hooks:
        PATCHES.hook(owner, name, make)
