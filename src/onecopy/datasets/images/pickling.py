"""What a pickle holds of an image dataset: the user's attributes, and the arguments that open it again.

Only built-in types and public classes may enter it, and a key that is written once stays readable.
"""

from __future__ import annotations

import copyreg
from abc import ABC
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.opening import open_cache
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.own_loader.cache import CustomLoaderCache
from onecopy.datasets.images.rows import EditableList, is_edited, share_rows
from onecopy.identity.scope import Scope
from onecopy.memory.segments.header import Identity
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.stored_names import pickled_by_stored_name

if TYPE_CHECKING:
    from onecopy.datasets.images.base import ImageDataset

State = dict[str, Any]
Arguments = tuple[State, State, Any]  # those of the root and of the options, and the rows

_ARGUMENTS = "_onecopy_arguments"
_CALL = "call"  # among the options: whose results a user's loader had
_PRIVATE = {"_machine_cache", "_listed_rows", "_listed_labels", "_current_rows"}


class OpenCache:
    """Takes an open cache to a worker process or a deep copy. Any other pickle gets what opens it again."""

    def __init__(self, cache: ImageCache) -> None:
        self.cache = cache

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, (list(arguments_of(self.cache)),)

    def __deepcopy__(self, memo: dict[int, object]) -> OpenCache:
        return OpenCache(self.cache.__deepcopy__(memo))


@pickled_by_stored_name
class SavedCache(ABC):  # noqa: B024 (`__class__` changes only between classes with the same base)
    """A cache that was pickled as it is: as `dataset.loader`, or by a subclass that chooses its own state.

    It turns into the open cache. With a user's loader that waits until its first use, since the loader may
    be a method of a dataset that is still being unpickled.
    """

    def __setstate__(self, state: Any) -> None:
        self._saved = state
        if state[1]["loader"] is None:
            self.open()

    def __reduce__(self) -> tuple[object, ...]:
        return SavedCache, (), self._saved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_saved":
            raise AttributeError(name)
        self.open()
        return getattr(self, name)

    def __call__(self, path: str) -> object:
        self.open()
        return self(path)

    def open(self, owner: ImageDataset | None = None) -> None:
        cache = self._reopen(owner)
        self.__dict__, self.__class__ = vars(cache), type(cache)  # type: ignore[assignment]

    def _reopen(self, owner: ImageDataset | None) -> ImageCache:
        return _reopen(*self._saved)


def arguments_of(cache: ImageCache) -> Arguments:
    call = {_CALL: (cache.scope.call, cache.scope.job)} if isinstance(cache, CustomLoaderCache) else {}
    return cache.files.root.arguments(), cache.options.arguments() | call, cache.files.shared_rows


def _reduce(cache: ImageCache) -> Any:
    return SavedCache, (), arguments_of(cache)


ForkingPickler.register(OpenCache, lambda handle: (OpenCache, (handle.cache,)))
for _kind in ImageCache, CustomLoaderCache:
    copyreg.pickle(_kind, _reduce)
    ForkingPickler.register(_kind, lambda cache: cache.__reduce_ex__(2))


def state_of(dataset: ImageDataset) -> State:
    cache, listed = dataset._machine_cache, dataset._listed_rows

    def role_of(value: object) -> str | None:
        if isinstance(value, EditableList) and value.rows is dataset._listed_labels:
            return "targets"
        return "loader" if value is cache else "samples" if value is listed else None

    attributes = {name: value for name, value in vars(dataset).items() if name not in _PRIVATE}
    roles = {name: role for name, value in attributes.items() if (role := role_of(value))}
    arguments = {
        "cache": OpenCache(cache),
        "roles": roles,
        "edited_rows": list(listed) if is_edited(listed) else None,
        "assigned_rows": None if dataset.samples is listed else dataset.samples,
    }
    return {name: value for name, value in attributes.items() if name not in roles} | {_ARGUMENTS: arguments}


def restore(dataset: ImageDataset, state: State) -> None:
    state = dict(state)
    arguments = state.pop(_ARGUMENTS, None)
    vars(dataset).update(state)  # First, since the loader may be one of its methods.
    if arguments is None:  # A subclass has chosen its own state.
        if isinstance(saved := state.get("_machine_cache"), SavedCache):
            saved.open(dataset)
        return
    held = arguments["cache"]
    cache = held.cache if isinstance(held, OpenCache) else _reopen(*held)
    dataset._use_cache(cache)
    own = {"loader": cache, "samples": dataset._listed_rows, "targets": dataset.targets}
    vars(dataset).update(state | {name: own[role] for name, role in arguments["roles"].items()})
    if arguments["edited_rows"] is not None:
        dataset._listed_rows[:] = arguments["edited_rows"]
    if arguments["assigned_rows"] is not None:
        dataset._assign_rows(arguments["assigned_rows"])


def _reopen(root_arguments: State, option_arguments: State, rows: Any) -> ImageCache:
    option_arguments, scope = dict(option_arguments), Scope(is_shared=False)
    call, job = option_arguments.pop(_CALL, ("", ""))
    scope.resume(Identity("images", "", "", call=call, job=job))
    options = ImageOptions.from_arguments(option_arguments)
    root = Root.from_arguments(root_arguments, options.placement)
    rows = rows if isinstance(rows, SharedList) else share_rows(rows, options.transient)
    return open_cache(FileTable(root, rows, options), options, scope=scope)
