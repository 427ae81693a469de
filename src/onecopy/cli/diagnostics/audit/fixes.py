"""The line that keeps one copy of a value. `share` is advised only where its own plan shows that it helps."""

from __future__ import annotations

from keyword import iskeyword
from typing import Any

import numpy as np

from onecopy.attributes import is_a, library_types
from onecopy.identity.definitions import is_users
from onecopy.sharing.containers.key_hashes import key_hash
from onecopy.sharing.containers.pickled_rows import encode_row
from onecopy.sharing.part_finder import PartFinder
from onecopy.sharing.parts import Part
from onecopy.sharing.survey import footprint
from onecopy.sharing.survey.places import Holding, Place, is_dataset, survey
from onecopy.sharing.survey.private import remedy, shareable_form

_TRIED_ROWS = 16


class Fixes:
    def __init__(self) -> None:
        self._left: dict[int, set[int] | None] = {}

    def of(self, holding: Holding) -> str:
        place = holding.place
        if is_a(place.value, np.memmap):  # It may be larger than the RAM, so sharing it is no cure.
            return f"# {place.path}: keep the path, and open the file in __getitem__, once in each worker"
        # Sharing one name of two would leave the copy alive under the other.
        line = (None if holding.is_aliased else self._own_line(place)) or self._outer_line(place)
        return line or f"# {place.path or 'the dataset'}: {remedy(place.value)}, and share that"

    def _own_line(self, place: Place) -> str | None:
        """Return the line that shares one attribute of the user's own dataset."""
        name, owner = place.attribute, place.holder and place.holder.value
        if not (name and name.isidentifier() and not iskeyword(name) and _can_assign(owner)):
            return None
        if (form := shareable_form(place.value)) is None and self._left_by_share(place.value) != set():
            return None
        if form and is_a(place.value, footprint.CONTAINERS) and not _can_store(place.value):
            return None
        shared = (form or "{}").format(f"self.{name}")
        return f"self.{name} = onecopy.share({shared})  # in {type(owner).__name__}.__init__"

    def _outer_line(self, place: Place) -> str | None:
        """Return the line that shares it along with all around it, up to the nearest dataset of ours."""
        outer, line = place, "dataset = onecopy.share(dataset)"
        while holder := outer.holder:
            if is_a(holder.value, library_types("onecopy.results.cached.dataset", "CachedDataset")):
                line = "source = onecopy.share(source)  # before onecopy.cache(source, ...)"
                break
            if is_a(holder.value, library_types("onecopy.datasets.images.base", "ImageDataset")):
                name = f"dataset.{outer.path}"
                is_edited = is_a(outer.value, library_types("onecopy.datasets.images.rows", "EditableList"))
                if is_edited and outer.attribute in ("samples", "targets"):  # The dataset keeps that list.
                    return f"edited = {name}; {name} = onecopy.share(list(edited)); edited.clear()"
                line = f"{name} = onecopy.share({name})"
                break
            outer = holder
        left = self._left_by_share(outer.value)
        return None if left is None or id(place.value) in left else line

    def _left_by_share(self, value: object) -> set[int] | None:
        """Return the ids of the large values that `share(value)` leaves private, or None if it would fail."""
        if id(value) not in self._left:
            try:
                parts = PartFinder(value, whole=False).parts.values()
                moved = [part.value for part in parts if _moves_whole(part)]
                left = {id(holding.place.value) for holding in survey(value, without=moved)}
                self._left[id(value)] = left if all(_can_store(part.value) for part in parts) else None
            except Exception:  # `share` would raise it too.
                self._left[id(value)] = None
        return self._left[id(value)]


def _can_assign(owner: object) -> bool:
    is_frozen = getattr(vars(type(owner)).get("__dataclass_params__"), "frozen", False)
    return is_users(type(owner)) and is_dataset(owner) and not is_frozen


def _moves_whole(part: Part) -> bool:
    """A frame may have columns, such as one of lists, that each process rebuilds."""
    if part.kind != "frame":
        return True
    from onecopy.sharing.containers.shared_frame import private_columns

    return not survey(private_columns(part.value))


def _can_store(table: Any) -> bool:
    """Try a few rows, and their keys."""
    if is_a(table, footprint.CONTAINERS):
        rows = footprint.sample(table, _TRIED_ROWS)
    else:
        rows = list(table.flat[:_TRIED_ROWS]) if type(table) is np.ndarray and table.dtype.hasobject else []
    try:
        for row in rows:
            encode_row(row, 0)
            if is_a(table, (dict, set, frozenset)):
                key_hash(row[0] if is_a(table, dict) else row)
    except TypeError:
        return False
    return True
