"""What a source's loads read, and noticing that it changes after the key was made."""

from __future__ import annotations

import copy
import os
import threading
from contextlib import suppress
from operator import length_hint
from typing import TYPE_CHECKING, Any

from torchvision.datasets.vision import StandardTransform

from onecopy.attributes import ATOMS
from onecopy.identity import passes
from onecopy.identity.contents import Contents, contents_of
from onecopy.identity.definitions import is_users
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.evidence import Evidence, unhashed
from onecopy.identity.guard import Guard
from onecopy.identity.hashing import fingerprint
from onecopy.identity.inputs import Change, Inputs
from onecopy.identity.values import Inspect, WatchedValue
from onecopy.results.cached.paths import Paths
from onecopy.results.cached.split.splitting import SplitPoint
from onecopy.results.cached.split.stand_ins import Attributes, HuggingFaceRows, transforms_of
from onecopy.results.cached.split.step_lists import StepList, lists_of_steps, steps_of
from onecopy.results.cached.tables import reusing, table_digests
from onecopy.samples import Source
from onecopy.system.processes import is_worker
from onecopy.transforms.fused import unfused

if TYPE_CHECKING:
    from onecopy.results.cached.own_state import OwnState
    from onecopy.results.cached.probing import Findings

TRANSFORMS = ("transform", "target_transform", "transforms")
_MOST_REHASHED_ROWS = 256
_NO_LOOK: tuple[Any, ...] = [("__class__", None)], [], []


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


class Inspector:
    """Does as `contents_of`, but only once for a value that thousands of sources hold."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], tuple[object, Contents]] = {}  # The value keeps its id in use.

    def __call__(self, value: object, by_key: bool) -> Contents:
        if (id(value), by_key) not in self._known:
            self._known[id(value), by_key] = value, contents_of(value, by_key)
        return self._known[id(value), by_key][1]


class SourceInputs:
    """The evidence for a source's key, and a count of the changes since. It pickles, for spawned workers."""

    def __init__(
        self,
        source: Source,
        rows: Source,
        findings: Findings,
        own: OwnState,
        digests: dict[str, str],
        inspect: Inspect,
        *,
        allow_random: bool,
    ) -> None:
        """`rows` is the source as it is loaded, and `digests` are those of its tables."""
        self.source, self.rows, self.length = source, rows, len(source)
        self.changes = 0
        self.latest = ""  # names the latest change
        self.was_late = False  # whether a change may have reached a load unseen
        self.has_new_transforms = self.has_new_files = False
        self._own, self._allow_random = own, allow_random
        self._is_unprobed = bool(self.length) and not any(findings.digests)
        self._transforms = cached_transforms(rows, findings.split)
        self._steps = _steps(rows)
        self._quick = _quick_look(rows)
        self._format = None if rows is source else Attributes(source)  # `set_format` changes it in place.
        self._edited: Inputs | None = None
        self._has_loaded = False  # since the last hashing
        self._expected: set[tuple[str, str, bytes]] = set()  # in another process, until it has looked
        self._lock = os.getpid(), threading.RLock()
        inspect = reusing(digests, source, inspect)
        found = self._dependencies(inspect)
        self.evidence = Evidence.of(found)
        if findings.batches == "bulk":  # A stored sample stands for what `__getitems__` gives too.
            batches = Dependencies("__getitems__", rows, skipping=TRANSFORMS, inspect_value=inspect)
            code = fingerprint([self.evidence.code, Evidence.of(batches).digest])
            self.evidence = self.evidence._replace(code=code)
        self.paths = Paths(
            self.evidence.real_paths, [text for text in found.texts if text not in own.other_files]
        )
        self._values: Inputs | None = self._watch(found)

    def __getstate__(self) -> dict[str, Any]:
        expected = set(map(_summary, self._values.values)) if self._values else self._expected
        return vars(self) | {
            "_values": None,
            "_edited": None,
            "guard": None,
            "_quick": _NO_LOOK,
            "_lock": (0, None),
            "_expected": expected,
        }

    def of_copy(self, source: Source) -> SourceInputs:
        twin, values = object.__new__(SourceInputs), self._watched()
        vars(twin).update(vars(self), source=source, paths=copy.deepcopy(self.paths))
        if self.rows is self.source:
            twin.rows = source
        else:
            twin._format = Attributes(source)
        twin._quick = _NO_LOOK
        twin._values = values.of_copy(rows_of(twin.rows))
        twin._edited = self._edited and self._edited.of_copy(rows_of(twin.rows))
        return twin

    def is_intact(self, index: int) -> bool:
        """If it is False, `look` tells more."""
        return self._values is not None and self._values.is_intact(index) and self.has_its_transforms()

    def has_its_transforms(self) -> bool:
        rows, (held, lists, copies) = self.rows, self._quick
        for name, transform in held:
            if getattr(rows, name, None) is not transform:
                return False
        return (not lists or [getattr(holder, name) for holder, name in lists] == copies) and (
            self._format is None or self._format.is_intact()
        )

    def look(self, index: int | None, inspect: Inspect = contents_of, *, is_thorough: bool = False) -> None:
        """Count what has changed since the last look. A thorough one also sees large values and files."""
        with self._own_lock():
            for change in self._watched(inspect).changes(index, hashing=is_thorough, inspect=inspect):
                if not self._is_setup(change):
                    self._count(change.before.label)
                    self.was_late |= change.is_late and self._has_loaded
            before, self._steps = self._steps, _steps(self.rows)
            self._quick = _quick_look(self.rows)
            is_other = list(map(id, self._steps)) != list(map(id, before))
            if is_other or (self._format and self._format.reassigned()):
                self.has_new_transforms = True
                self._count("the transform")
            if index is None:
                with suppress(OSError):
                    before_length, self.length = self.length, len(self.source)
                    self._count(None if self.length == before_length else "the length")
            if is_thorough:
                self._has_loaded = False
                for change in (
                    self._edited.changes(hashing=True) if self._edited and not passes.in_worker else ()
                ):
                    self._count(change.before.label)
                self._count(self.paths.moved())
                if file := self.paths.rewritten():
                    self.has_new_files = True
                    self._count(file)

    def before_load(self, index: int) -> None:
        if not self.is_intact(index):
            self.look(index)
        self._count(self.paths.moved())
        self._has_loaded = True

    def absorb(self, index: int) -> None:
        """After a load, count what it has changed, unless it has opened a file or filled its own cache."""
        with self._own_lock():
            for before, later, _ in self._watched().absorb(index):
                has_grown = (
                    later.value is before.value and before.snapshot and before.snapshot.has_only_grown()
                )
                is_opened = before.is_assigned and (before.is_unset or later.is_handle)
                if not (has_grown or is_opened or before.label in self._own.first_values):
                    self._count(before.label)
                elif later.value is before.value:
                    edited = [*(self._edited.values if self._edited else ()), later]
                    self._edited = Inputs(edited, rows_of(self.rows))
            # A large table that loads have edited counts as changed instead, which costs one more fill.
            if self._edited and all(
                length_hint(each.value) <= _MOST_REHASHED_ROWS for each in self._edited.values
            ):
                self._edited.changes(hashing=True)

    def _count(self, change: str | None) -> None:
        if change:
            self.changes, self.latest = self.changes + 1, change

    def _is_setup(self, change: Change) -> bool:
        """Tell a file that is opened or closed, and a first value that a load or a `worker_init_fn` gives."""
        before, later, _ = change
        if self._is_unprobed and passes.is_new_worker() and not self._has_loaded:
            return before.is_unset or before.label.startswith("self.")  # It loads only once that has run.
        if not before.is_unset:
            return before.is_assigned and before.is_handle and later.is_unset
        if self._own.first_values.get(before.label) == later.digest:
            return True
        return later.is_handle and (before.is_assigned or self._is_unprobed or is_worker())

    def _dependencies(self, inspect: Inspect) -> Dependencies:
        transforms = self._transforms
        if self._is_unprobed:  # Nothing shows what it will be given to read.
            transforms = transforms | {"self": rows_of(self.rows)}
        return dependencies_of(self.rows, transforms, inspect)

    def _watch(self, found: Dependencies) -> Inputs:
        holders = [self.rows, *transforms_of(self.rows).values()]
        self.guard = Guard(found.functions, holders, allow_random=self._allow_random)
        instance, own = rows_of(self.rows), self._own
        values = [*found.values, *self._values_outside_the_key(found)]
        # What loads edit themselves is compared only when a pass begins.
        edited = [each for each in values if each.label in own.edited and not _is_blank(each.value)]
        self._edited = Inputs(edited, instance) if edited else None
        unwatched = own.edited | own.replaced
        return Inputs([each for each in values if each.label not in unwatched], instance, self.length)

    def _values_outside_the_key(self, found: Dependencies) -> list[WatchedValue]:
        """Return what the source's `__getitems__` reads, and the transform of a Hugging Face set in it."""
        held = (HuggingFaceRows.around(each.value) for each in found.values if each.is_data)
        inner = [each.transform.__wrapped__ for each in held if type(each) is HuggingFaceRows]
        calling = {f"the transform of dataset {number}": each for number, each in enumerate(inner)}
        has_batches = is_users(getattr(type(self.source), "__getitems__", None))
        if not (has_batches or calling):
            return []
        start: Any = ("__getitems__", rows_of(self.rows)) if has_batches else (len,)
        more = Dependencies(*start, calling=calling, skipping=TRANSFORMS, inspect_value=unhashed)
        slots = {each.slot for each in found.values}
        return [each.again(rows_of(self.rows)) for each in more.values if each.slot not in slots]

    def _watched(self, inspect: Inspect = contents_of) -> Inputs:
        """A spawned process has globals of its own, so it compares all values once."""
        if self._values is None:
            values = self._watch(
                self._dependencies(reusing(table_digests(self.source), self.source, inspect))
            )
            kinds = {(label, kind) for label, kind, _ in self._expected}
            for value in values.values:
                label, kind, _ = summary = _summary(value)
                # Another type is the source's own doing, such as a table that its pickle leaves out.
                was_unset = (label, "unset") in kinds and not (value.is_handle or self._is_unprobed)
                if summary not in self._expected and ((label, kind) in kinds or was_unset):
                    self._count(None if self._own.first_values.get(label) == value.digest else label)
            self._values = values
        return self._values

    def _own_lock(self) -> threading.RLock:
        if self._lock[0] != os.getpid():
            self._lock = os.getpid(), threading.RLock()
        return self._lock[1]


def _held_transforms(source: object) -> dict[str, Any]:
    """Return the attributes in `TRANSFORMS`, but for those that code makes or picks, which is followed."""
    names = [name for name in TRANSFORMS if not isinstance(getattr(type(source), name, None), property)]
    held = {name: getattr(source, name, None) for name in names}
    return {name: value for name, value in held.items() if value is getattr(source, name, None)}


def _steps(source: object) -> list[object]:
    """List a source's transforms, and their steps. `Loader` may have put a fused twin there for one batch."""
    held = {name: unfused(value) for name, value in _held_transforms(source).items() if value is not None}
    return [each for name, transform in held.items() for each in (name, transform, *steps_of(transform))]


def _quick_look(source: object) -> tuple[Any, ...]:
    """Return what shows, sooner than `_steps` would, that a source's transforms are as they were."""
    held = _held_transforms(source)
    lists = [each for transform in held.values() for each in lists_of_steps(transform)]
    return list(held.items()), lists, [copy.copy(getattr(holder, name)) for holder, name in lists]


def _is_blank(value: Any) -> bool:
    """Tell a place that loads fill as a cache of their own."""
    return (
        not value
        if type(value) in (dict, set)
        else type(value) is list and all(each is None for each in value)
    )


def _summary(value: WatchedValue) -> tuple[str, str, bytes]:
    kind = "unset" if value.is_unset else "atom" if type(value.value) in ATOMS else type(value.value).__name__
    return value.label, kind, value.digest
