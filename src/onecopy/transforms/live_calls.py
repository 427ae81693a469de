"""Compiling the transform that a hook has caught, at each call.

Only the nodes of known steps are kept. A container is read anew, so its edits count, and neither it nor
the user's steps in it are kept alive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy.system.torch_internals import are_modules_watched
from onecopy.tally import Tally
from onecopy.transforms.containers import CONTAINERS, Compose
from onecopy.transforms.imaging.resize import kernel_matches_pillow
from onecopy.transforms.known_node import KnownNode
from onecopy.transforms.node import Node, Transform, name_of
from onecopy.transforms.random_source import GLOBAL_GENERATORS
from onecopy.transforms.sample import Sample
from onecopy.transforms.steps.known import step_class
from onecopy.transforms.steps.recognition import UNKNOWN, Libraries, is_known, libraries

_MOST_STEPS = 512  # Only a program that builds its steps anew for each sample has more.
_COMMON = (
    *("Compose", "RandomResizedCrop", "Resize", "RandomCrop", "CenterCrop", "RandomHorizontalFlip"),
    *("ToTensor", "ToImage", "ToDtype", "Normalize"),
)


class LiveCalls:
    """It holds for the libraries' code as that was when it was made."""

    def __init__(self, *, is_exact: bool, tally: Tally | None) -> None:
        self._is_exact, self._tally = is_exact, tally
        self._known = _known_nodes(libraries(), is_exact)

    def compile(self, transform: Any, kind: type) -> Callable[[tuple[object, ...]], Any] | None:
        """Return what runs a transform that is a `kind`, or None if it is to run as written."""
        if are_modules_watched():
            return None
        if type(transform) is not kind and not _only_inherits(type(transform), kind):
            return None
        return partial(self._run, self._node(transform, kind))

    def _run(self, node: Node, arguments: tuple[object, ...]) -> Any:
        sample = Sample(arguments, GLOBAL_GENERATORS, count=self._count if self._tally else None)
        node.run(sample)
        return sample.value(lazy=False)

    def _node(self, transform: Transform, kind: type | None = None) -> Node:
        if node := self._known.get(id(transform)):
            return node
        if container := CONTAINERS.get(kind or type(transform)):
            return self._container(container, transform, kind)
        if step_class(transform) is None:
            return Node(transform)
        if len(self._known) >= _MOST_STEPS:
            self._known.clear()
        node = self._known[id(transform)] = KnownNode(transform, is_exact=self._is_exact)
        return node

    def _container(self, container: type[Compose], transform: Transform, kind: type | None) -> Node:
        if obstacle := container.obstacle(transform, kind):
            return Node(transform, obstacle)
        node = container(transform, self._node)
        node.nodes()  # now, while a fault can still leave all to the library
        return node

    def _count(self, step: Any, reason: str) -> None:
        assert self._tally is not None
        if not reason:
            self._tally.counts["fused", type(step).__name__] += 1
            return
        self._tally.counts["as written", f"{_users_name(step)}: {reason}"] += 1
        if reason is UNKNOWN:
            self._tally.problem(
                "Some transforms run as written, since their library is patched, or is a release that "
                "onecopy does not know. Upgrading onecopy may fuse them."
            )


@lru_cache(maxsize=2)
def _known_nodes(now: Libraries, is_exact: bool) -> dict[int, Node]:
    """Return the nodes by the ids of their steps, which they keep alive."""
    return {}


def _only_inherits(subclass: type, kind: type) -> bool:
    """Tell a subclass of a container that is called just as its base is."""
    names = "forward", "transforms", "p", "__getattribute__", "__getattr__"
    return kind in CONTAINERS and all(getattr(subclass, n, None) is getattr(kind, n, None) for n in names)


def _users_name(step: Any) -> str:
    """Name a function, also that of a `Lambda`, with its line."""
    if type(step) in (v1.Lambda, v2.Lambda):
        step = step.lambd
    while type(step) is partial:
        step = step.func
    function = step.__func__ if type(step) is MethodType else step
    return _with_line(function.__code__) if type(function) is FunctionType else name_of(step)


def _with_line(code: CodeType) -> str:
    return f"{code.co_name} ({code.co_filename.rpartition('/')[2]}:{code.co_firstlineno})"


def recognise_common_steps(modules: Iterable[ModuleType]) -> None:
    """All steps would take a quarter of a second. The others cost each worker some milliseconds."""
    libraries()
    kernel_matches_pillow()
    for module in modules:
        for name in _COMMON:
            if hasattr(module, name):
                is_known(getattr(module, name))
