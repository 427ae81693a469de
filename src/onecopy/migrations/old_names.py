"""The private names in the pickles of earlier releases. All lie below `onecopy`, and none is ever removed."""

from __future__ import annotations

from functools import cache
from typing import Any

from onecopy.stored_names import look_up

# Old name: today's name.
MOVED = {
    "datasets.generic.cached.cache": "cache",
    "datasets.image_cache.CustomLoaderCache": "migrations.image_pickles.FirstCache",
    "datasets.image_cache.ImageCache": "migrations.image_pickles.FirstCache",
    "datasets.result_images.ResultImages": "results.images.ResultImages",
    "diagnostics.audit.audit": "audit",
    "diagnostics.audit.report.Finding": "cli.diagnostics.audit.report.Finding",
    "diagnostics.audit.report.Report": "cli.diagnostics.audit.report.Report",
    "diagnostics.report.Finding": "cli.diagnostics.audit.report.Finding",
    "diagnostics.report.Report": "cli.diagnostics.audit.report.Report",
    "errors.EditedSourceError": "ArgumentError",
    "file_lists.reading.read_file_list": "read_file_list",
    "imaging.decode.DecodeError": "transforms.imaging.decode.DecodeError",
    "memoization.memoize._restore": "migrations.kept_calls.restore",
    "memory.header.DamagedError": "memory.segments.header.DamagedError",
    "memory.header.Identity": "memory.segments.header.Identity",
    "memory.keyed.store.KeyedStore": "memory.stores.keyed.KeyedStore",
    "memory.placement.Placement": "memory.segments.placement.Placement",
    "memory.records.RecordStore": "migrations.saved_samples.record_store",
    "memory.segment.Segment": "migrations.saved_samples.Segment",
    "serialization.keys.UnstableValueError": "identity.hashing.UnstableValueError",
    "sharing.keys.UnstableValueError": "identity.hashing.UnstableValueError",
    "sharing.shared_dict._Items": "sharing.containers.shared_dict._Items",
    "sharing.shared_dict._Keys": "sharing.containers.shared_dict._Keys",
    "sharing.shared_dict._Values": "sharing.containers.shared_dict._Values",
}

# Each of these loads as a `Retired`, for its owner's `__setstate__` to read.
RETIRED = {
    "datasets.edits.SettingsWatch",
    "datasets.edits.TableWatch",
    "datasets.files.FileTable",
    "datasets.generic.edits.PathWatch",
    "datasets.generic.edits.SettingsWatch",
    "datasets.generic.edits.TableWatch",
    "datasets.generic.probing.Findings",
    "datasets.generic.source.CachedSource",
    "datasets.generic.source.SourceCache",
    "datasets.generic.source.SourceOptions",
    "datasets.generic.split.pipelines.Pipeline",
    "datasets.generic.split.pipelines._NoChance",
    "datasets.generic.split.placeholders.Leaf",
    "datasets.generic.split.splitting.Split",
    "datasets.generic.split.splitting.SplitPoint",
    "datasets.generic.split.stand_ins.HuggingFaceRows",
    "datasets.generic.split.stand_ins.OnOneRow",
    "datasets.image_dataset.ImageOptions",
    "datasets.image_dataset._Loading",
    "datasets.image_stores.ImageForm",
    "datasets.images.options.Options",
    "datasets.source.CachedSource",
    "datasets.source.SourceCache",
    "datasets.splitting.Call",
    "datasets.splitting.Observer",
    "datasets.splitting.Split",
    "imaging.forms.Form",
    "loading.buffers.Buffers",
    "loading.device.Destination",
    "loading.epochs.Epochs",
    "loading.permutation.Permutation",
    "loading.samplers.Progress",
    "memory.keyed.listed.ListedStore",
    "system.randomness.DrawWatch",
}

# Methods of those that old pickles look up, since something held them bound.
_RETIRED_METHODS = {"datasets.files.FileTable": ["index"]}


class Retired:
    """What an old pickle holds of an object whose class is gone: its attributes, and no behavior.

    `arguments` are those that the pickle gave its constructor, such as a named tuple's fields. The name of
    its class is the old one.
    """

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: object) -> Retired:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        for attributes in state if isinstance(state, tuple) else [state]:  # Slots come second.
            vars(self).update(attributes or {})


def has_module(module: str) -> bool:
    return any(name.startswith(f"{module}.") for name in [*MOVED, *RETIRED])


@cache
def find(old: str) -> Any:
    module, _, name = f"onecopy.{old}".rpartition(".")
    if old in RETIRED:
        return type(name, (Retired,), {"__module__": module, **dict.fromkeys(_RETIRED_METHODS.get(old, ()))})
    if old not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return look_up(MOVED[old])
