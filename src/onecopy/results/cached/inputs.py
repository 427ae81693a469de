"""What a source's loads read, and noticing that it is edited after the key was made."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchvision.datasets.vision import StandardTransform

from onecopy.identity.contents import contents_of
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.draws.unseeded import watch_for
from onecopy.identity.evidence import Evidence
from onecopy.identity.guard import Guard
from onecopy.identity.values import Inspect, WatchedValue
from onecopy.results.cached.split.splitting import SplitPoint
from onecopy.results.cached.split.stand_ins import HuggingFaceRows, transforms_of
from onecopy.results.cached.split.step_lists import StepList
from onecopy.results.cached.table_watch import TableWatch
from onecopy.samples import Source

TRANSFORMS = ("transform", "target_transform", "transforms")


def steps_before_cache(source: Source, split: SplitPoint | None) -> dict[str, Any]:
    """Return the steps under labels such as "transform[0]"."""
    cut_transform = split and getattr(source, split.name)
    return {
        f"{name}[{position}]": step
        for name, transform in transforms_of(source).items()
        for position, step in enumerate(StepList(transform).steps)
        if not (split and position >= split.cut and (name == split.name or transform is cut_transform))
    }


def cached_transforms(source: Source, split: SplitPoint | None) -> dict[str, object]:
    """Return all that the attributes in `TRANSFORMS` add to what is stored, by label."""
    found: dict[str, object] = steps_before_cache(source, split)
    pipelines = transforms_of(source)
    for name in TRANSFORMS:
        value = getattr(source, name, None)
        if name in pipelines:
            found[f"{name}'s options"] = StepList(pipelines[name]).options if f"{name}[0]" in found else None
        elif isinstance(value, StandardTransform):  # torchvision joins the other two in it.
            is_own = value.transform is pipelines.get("transform")
            found[name] = None if is_own else value.transform, value.target_transform
        else:
            found[name] = value
    return found


def dependencies_of(
    source: Source, transforms: dict[str, object], inspect_value: Inspect = contents_of
) -> Dependencies:
    """Follow a source's `__getitem__`, with `transforms` in place of its own."""
    called = {label: value for label, value in transforms.items() if callable(value) and label != "self"}
    return Dependencies(
        "__getitem__",
        rows_of(source),
        values={label: value for label, value in transforms.items() if label not in called},
        calling=called,
        skipping=TRANSFORMS,
        inspect_value=inspect_value,
    )


def rows_of(source: Source) -> Source:
    return source.rows if isinstance(source, HuggingFaceRows) else source


class Edit(NamedTuple):
    label: str
    is_setup: bool  # whether it gave a first value or another open file, as a `worker_init_fn` does


class SourceInputs:
    """The evidence for a source's key, and how what its loads read has changed since."""

    def __init__(
        self,
        source: Source,
        transforms: dict[str, object],
        changed: set[str],
        tables: TableWatch,
        inspect: Inspect,
        *,
        allow_random: bool,
    ) -> None:
        """`changed` has the labels of what loads change themselves, which is not watched."""
        self._source, self._transforms, self._rows = source, transforms, rows_of(source)
        found = dependencies_of(source, transforms, inspect)
        self.evidence = Evidence.of(found)
        self.tables, self._allow_random = tables, allow_random
        tables.forget(label.removeprefix("self.") for label in changed)
        self._unwatched = changed | {f"self.{name}" for name in tables.names}
        self._expected: list[tuple[Edit, bytes]] = []  # in another process, until it has looked
        self._earlier_edits: list[Edit] = []  # made before this process looked
        self._edited: dict[WatchedValue, WatchedValue] = {}  # what is now in the place of each
        self._guard: Guard | None = self._watch(found)

    def __getstate__(self) -> dict[str, Any]:
        edits, values = self.edits(may_hash=False), self._guard.values if self._guard else []
        expected = [(_edit_of(each), each.digest) for each in values if each.is_data] or self._expected
        return vars(self) | {"_guard": None, "_edited": {}, "_expected": expected, "_earlier_edits": edits}

    def guard(self) -> Guard:
        """Return the guard of this process. A spawned one compares the values once, at its first miss."""
        if self._guard is None:
            self._guard = self._watch(dependencies_of(self._source, self._transforms))
            digests = {(_edit_of(each).label, each.digest) for each in self._guard.values}
            labels = {label for label, _ in digests}
            self._earlier_edits += [
                edit
                for edit, digest in self._expected
                if edit.label in labels and (edit.label, digest) not in digests
            ]
        return self._guard

    def edits(self, *, may_hash: bool = True) -> list[Edit]:
        """Return what differs from the key, but for the rows of `tables`."""
        if self._guard is None and not may_hash:
            return self._earlier_edits
        guard, edited = self.guard(), {}
        if not self._edited and all(value.is_intact(self._rows) for value in guard.values):
            return self._earlier_edits
        values, guard.values = [*guard.values, *self._edited], []
        for value in values:
            now = self._edited.get(value)
            if value.is_intact(self._rows):
                guard.values.append(value)
            elif (now := now if now and now.is_intact(self._rows) else value.again(self._rows)).equals(value):
                guard.values.append(now)
            else:
                edited[value] = now
        self._edited = edited
        return self._earlier_edits + list(map(_edit_of, edited))

    def accept_setup(self) -> None:
        """Take all edits for part of the key's state. Call it only if each `is_setup`."""
        self.guard().values += self._edited.values()
        self._edited, self._earlier_edits = {}, []

    def _watch(self, found: Dependencies) -> Guard:
        values = [each for each in found.values if each.label not in self._unwatched]
        draws = watch_for(found.functions, self._source, *transforms_of(self._source).values())
        return Guard(None if self._allow_random else draws.call, values, is_strict=False)


def _edit_of(value: WatchedValue) -> Edit:
    is_setup = value.is_unset or bool(value.contents.files or value.contents.opaque)
    return Edit(value.changed_part().removeprefix("self."), is_setup)
