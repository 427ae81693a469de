"""What stays with one source object while its settings, and so its segments, come and go."""

from __future__ import annotations

import weakref
from dataclasses import asdict, dataclass, replace
from typing import Any

from onecopy.identity.scope import Scope
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.results.images import ResultImages

_calls: weakref.WeakValueDictionary[tuple[int, bool], SourceCall] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class SourceOptions:
    """The checked arguments of `cache` that decide what is stored, and where."""

    name: str
    version: str  # a digest
    placement: Placement
    images: ResultImages | None = None
    allow_random: bool = False
    thread_safe: bool = False

    def arguments(self) -> dict[str, Any]:
        """Return what `from_arguments` takes, in built-in types."""
        return vars(self) | {
            "placement": asdict(self.placement),
            "images": self.images and self.images.arguments(),
        }

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> SourceOptions:
        parts: dict[str, Any] = {
            "placement": Placement.of(**arguments["placement"]),
            "images": arguments["images"] and ResultImages.of(**arguments["images"]),
        }
        return cls(**arguments | parts)


class SourceCall:
    def __init__(self, source: object, scope: Scope) -> None:
        self.scope = scope
        self.leaves: weakref.WeakSet[Any] = weakref.WeakSet()  # that read its segments
        self.files = ""  # a digest of the files that the source names, once one of them has been rewritten
        self.has_warned = False  # that the source runs as written
        self._source = source  # So that no other object gets its id.

    @classmethod
    def of(cls, source: object, options: SourceOptions) -> SourceCall:
        """The same object gets the same one, as long as a dataset holds that."""
        scope = Scope.of(options.version, options.placement)
        return _calls.setdefault((id(source), scope.is_shared), cls(source, scope))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("leaves", "_source")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, leaves=weakref.WeakSet(), _source=None)

    def open(self, identity: Identity, placement: Placement) -> Segment:
        scope = self.scope
        if scope.call and self.files:
            scope = replace(scope, call=" ".join([*scope.call.split()[:3], self.files]))
        return scope.open(identity, placement)
