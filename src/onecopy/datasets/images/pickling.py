"""What a pickle holds of an image dataset: the user's attributes, and the arguments that open it again.

Only built-in types and public classes may enter it, and a key that is written once stays readable.
"""

from __future__ import annotations

import os
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.files.listing import listing_of
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.format_1 import Format1Cache
from onecopy.datasets.images.image_store import ImageStore
from onecopy.datasets.images.opening import open_cache
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.rows import EditableList, share_rows
from onecopy.migrations.old_names import Retired
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.storage.base import FileInfo

if TYPE_CHECKING:
    from onecopy.datasets.images.base import ImageDataset

State = dict[str, Any]

_ARGUMENTS = "_onecopy_arguments"
_PRIVATE = {"_machine_cache", "_listed_rows", "_listed_labels", "_current_rows", "_portable_digest"}


class OpenCache:
    """Takes an open cache to a worker process or a deep copy. Any other pickle gets what opens it again."""

    def __init__(self, cache: ImageCache) -> None:
        self.cache = cache

    def __reduce__(self) -> tuple[object, ...]:
        files, options = self.cache.files, self.cache.options
        return tuple, ([files.root.arguments(), options.arguments(), files.shared_rows],)

    def __deepcopy__(self, memo: object) -> OpenCache:
        return OpenCache(self.cache.duplicate())


ForkingPickler.register(OpenCache, lambda handle: (OpenCache, (handle.cache,)))


def state_of(dataset: ImageDataset) -> State:
    cache, listed = dataset._machine_cache, dataset._listed_rows

    def role_of(value: object) -> str | None:
        if isinstance(value, EditableList) and value.rows is dataset._listed_labels:
            return "targets"
        return "loader" if value is cache else "samples" if value is listed else None

    return _state(
        vars(dataset),
        {name: role for name, value in vars(dataset).items() if (role := role_of(value))},
        OpenCache(cache),
        edited_rows=listed.rows if listed.edited else None,
        assigned_rows=None if dataset.samples is listed else dataset.samples,
    )


def restore(dataset: ImageDataset, state: State) -> None:
    state = _upgraded(state) if isinstance(state.get("_machine_cache"), Retired) else dict(state)
    arguments = state.pop(_ARGUMENTS, None)
    vars(dataset).update(state)  # First, since the loader may be one of its methods.
    if arguments is None:  # A subclass has chosen its own state.
        return
    held = arguments["cache"]
    cache = held.cache if isinstance(held, OpenCache) else _reopen(*held)
    dataset._use_cache(cache)
    own = {"loader": cache, "samples": dataset._listed_rows, "targets": dataset.targets}
    vars(dataset).update(state | {name: own[role] for name, role in arguments["roles"].items()})
    if arguments["edited_rows"] is not None:
        dataset._listed_rows.replace(arguments["edited_rows"])
    if arguments["assigned_rows"] is not None:
        dataset._assign_rows(arguments["assigned_rows"])


def _state(attributes: State, roles: dict[str, str], cache: object, **rows: object) -> State:
    """`roles` names the attributes that are the dataset's own "loader", "samples" or "targets"."""
    roles = {name: role for name, role in roles.items() if name not in _PRIVATE}
    others = {name: value for name, value in attributes.items() if name not in {*roles, *_PRIVATE}}
    return others | {_ARGUMENTS: {"cache": cache, "roles": roles, **rows}}


def _reopen(
    root_arguments: State,
    option_arguments: State,
    rows: Any,
    stamps: list[int] | None = None,
    old: Format1Cache | None = None,
) -> ImageCache:
    options = ImageOptions.from_arguments(option_arguments)
    root = Root.from_arguments(root_arguments, options.placement)
    if stamps is not None:
        listing = listing_of(root, zip(rows, (FileInfo(-1, stamp) for stamp in stamps)), options.transient)
        return open_cache(FileTable(root, listing.rows, options, listing), options, old)
    rows = rows if isinstance(rows, SharedList) else share_rows(rows, options.transient)
    return open_cache(FileTable(root, rows, options), options, old)


def _upgraded(state: State) -> State:
    """Translate a state of the first release, which held the dataset's private objects as they were."""
    cache, listed = state["_machine_cache"], state["_listed_rows"]
    segment, files, form = cache.store.segment, cache.files, cache.form
    cache.store.close()  # Its records can only move while nobody has it open.
    is_folder, given = "_portable_digest" in state, os.path.expanduser(os.fsdecode(state["root"] or ""))
    path = given if is_folder else given and files.base
    root = Root(path, files.base, local=True, rows_are_relative=not is_folder, name="")
    options = ImageOptions(
        ImageStore(form.store, form.size, form.interpolation),
        getattr(cache, "_loader", None),
        segment.identity.version,
        state["_on_error"],
        segment.placement,
    )
    rows = list(zip(files.paths, state["_listed_labels"])) if listed.edited else listed.rows
    old = Format1Cache(segment.identity, segment.placement, is_probed=True)

    def plain(value: object) -> Any:
        return value.rows if isinstance(value, Retired) and hasattr(value, "rows") else value

    roles = {name: "loader" for name, value in state.items() if value is cache}
    roles |= {name: "samples" for name, value in state.items() if value is listed}
    if isinstance(targets := state.get("targets"), Retired) and not vars(targets)["edited"]:
        roles["targets"] = "targets"
    return _state(
        {name: plain(value) for name, value in state.items()},
        roles,
        (root.arguments(), options.arguments(), rows, files.stamps, old),
        edited_rows=listed.rows if listed.edited else None,
        assigned_rows=None if state["_current_rows"] is listed else plain(state["_current_rows"]),
    )
