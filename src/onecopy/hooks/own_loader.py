"""The hooks on our own `Loader`, whose passes are timed, and whose users' datasets get served readers.

It fuses and sends its batches itself. Its layer knows nothing of this one, and is not imported for it.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from onecopy.hooks.data_loaders import new_feed, timed
from onecopy.system.patches import Function, Patches

if TYPE_CHECKING:
    from onecopy.hooks.feed import Feed

PATCHES = Patches()

_latest: weakref.WeakValueDictionary[int, Feed] = weakref.WeakValueDictionary()  # by the id of its loader


def _start(original: Function) -> Function:
    def __init__(iterator: Any, loader: Any, *args: Any) -> None:
        original(iterator, loader, *args)
        if (feed := new_feed(loader)) is not None:
            feed.loop.explains_itself = True
            iterator._onecopy = feed.loop
            iterator._onecopy_feed = _latest[id(loader)] = feed

    return __init__


def _equip(original: Function) -> Function:
    def _maker(jobs: object, setup: Any, **kwargs: Any) -> Any:
        maker = original(jobs, setup, **kwargs)
        maker._onecopy = _latest.get(id(setup.loader))
        return maker

    return _maker


def _serve(original: Function) -> Function:
    def __call__(maker: Any, task: Any) -> Any:
        if task is None or (feed := getattr(maker, "_onecopy", None)) is None:
            return original(maker, task)
        service = feed.service()
        batch = service.call(original, maker, task, samples=len(task.indices))
        service.note_size(batch)
        service.count(len(task.indices))
        return service.with_news(batch)

    return __call__


@PATCHES.on_import("onecopy.loader.jobs")
def _hook_jobs(module: Any) -> None:
    PATCHES.hook(module.Jobs, "_maker", _equip)
    PATCHES.hook(module.BatchMaker, "__call__", _serve)


@PATCHES.on_import("onecopy.loader.passes")
def _hook_passes(module: Any) -> None:
    PATCHES.hook(module.Pass, "__init__", _start)
    PATCHES.hook(module.Pass, "__next__", timed)
