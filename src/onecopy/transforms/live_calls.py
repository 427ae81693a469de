"""Compiling the transform that a hook has caught. Its node lies in a small table, and never on itself."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy.samples import PENDING
from onecopy.system.torch_internals import are_modules_watched
from onecopy.tally import Tally
from onecopy.transforms.albumentations_compose import AlbumentationsCompose, classes_in, is_compose
from onecopy.transforms.containers import CONTAINERS, Compose, container_class
from onecopy.transforms.imaging.resize import kernel_matches_pillow
from onecopy.transforms.known_node import FAULT, KnownNode
from onecopy.transforms.node import NOT_KNOWN, Node, Transform, name_of, unwrapped
from onecopy.transforms.own_code import Precompiled
from onecopy.transforms.random_source import GLOBAL_GENERATORS
from onecopy.transforms.sample import Sample
from onecopy.transforms.steps.known import step_class
from onecopy.transforms.steps.recognition import UNKNOWN, Libraries, definition_of, is_known, libraries

_MOST_STEPS, _MOST_CONTAINERS = 512, 32  # A program that builds them anew for each sample has more.
_COMPOSES, _LAMBDAS = (v1.Compose, v2.Compose), (v1.Lambda, v2.Lambda)
_LISTS, _NAMED = (list, tuple), (BuiltinFunctionType, type)
_COMMON = (
    *("Compose", "RandomResizedCrop", "Resize", "RandomCrop", "CenterCrop", "RandomHorizontalFlip"),
    *("ToTensor", "ToImage", "ToDtype", "Normalize"),
)


class LiveCalls:
    def __init__(self, *, is_exact: bool, tally: Tally | None) -> None:
        self._is_exact, self._tally = is_exact, tally
        self._known: dict[int, Node] = {}
        self._containers: dict[int, Node] = {}  # They may hold the user's objects, so they go with this one.
        self._has_looked = False

    def look_again(self) -> None:
        """Look for patches to the libraries at the next call. That takes too long for each."""
        self._has_looked = False

    def compile(self, transform: Any, kind: type, first: object) -> Callable[[Any], Any] | None:
        """Return what runs a `kind` of transform on its arguments, or None to leave that to the library."""
        if type(transform) is not kind and not _only_inherits(type(transform), kind):
            return None
        if (kind in _COMPOSES and not self._pays(transform.transforms, first)) or are_modules_watched():
            return None
        if not self._has_looked:
            if (known := _known_nodes(libraries(), self._is_exact)) is not self._known:
                self._known, self._containers = known, {}
            self._has_looked = True
        if is_compose(kind):  # It takes keywords, in a dict.
            return partial(AlbumentationsCompose(transform).call, count=self._count if self._tally else None)
        return partial(self._run, self._containers.get(id(transform)) or self._node(transform, kind))

    def _pays(self, steps: object, first: object) -> bool:
        """Tell whether fusing some steps gains more than it costs to convert the image there and back."""
        if not isinstance(steps, _LISTS):
            return True
        verdicts = list(map(_is_slow, map(type, steps)))
        if True in verdicts:
            return True
        # Of an image that is not decoded yet, a crop decodes only its own blocks.
        if verdicts[:1] == [False] and isinstance(first, Image.Image) and PENDING in vars(first):
            return True
        for step, verdict in zip(steps, verdicts) if self._tally else ():
            if verdict is None:
                self._count(step, NOT_KNOWN)
        return False

    def _run(self, node: Node, arguments: tuple[object, ...]) -> Any:
        sample = Sample(arguments, GLOBAL_GENERATORS, count=self._count if self._tally else None)
        node.run(sample)
        return sample.value(lazy=False)

    def _node(self, transform: Transform, kind: type | None = None) -> Node:
        if node := self._known.get(id(transform)):
            return node
        if container := container_class(kind or type(transform)):
            return self._container(container, transform, kind)
        if step_class(definition_of(transform)) is None:
            return Node(transform)
        if len(self._known) >= _MOST_STEPS:
            self._known.clear()
        node = self._known[id(transform)] = KnownNode(transform, is_exact=self._is_exact)
        return node

    def _container(self, container: type[Compose], transform: Transform, kind: type | None) -> Node:
        if obstacle := container.obstacle(transform, kind):
            return Node(transform, obstacle)
        node, known_before = container(transform, self._node), len(self._known)
        node.nodes()  # now, while a fault can still leave all to the library
        if len(self._known) == known_before:  # One with new steps may have been built for this sample alone.
            if len(self._containers) >= _MOST_CONTAINERS:
                self._containers.clear()
            self._containers[id(transform)] = node
        return node

    def _count(self, step: Any, reason: str) -> None:
        if self._tally is None or issubclass(kind := type(step), Precompiled):
            return
        if not reason and kind is not FunctionType and kind is not partial:  # The usual case must be quick.
            self._tally.counts["fused", kind.__name__] += 1
            return
        kind = type(step := unwrapped(step.lambd if kind in _LAMBDAS else step))
        named: Any = step.__code__ if kind is FunctionType else name_of(step) if kind in _NAMED else kind
        self._tally.counts[_event(named, reason)] += 1
        if reason is UNKNOWN:
            self._tally.problem(
                "Some transforms run as written, since their library is patched, or is a release that "
                "onecopy does not know. Upgrading onecopy may fuse them."
            )
        elif reason.startswith(FAULT):
            self._tally.problem(f"A transform runs as written, since {reason}.")


@lru_cache(maxsize=2)
def _known_nodes(now: Libraries, is_exact: bool) -> dict[int, Node]:
    """Return the nodes by the ids of their steps, which they keep alive."""
    return {}


def _only_inherits(subclass: type, kind: type) -> bool:
    """Tell a subclass of a container that is called just as its base is."""
    names = "forward", "transforms", "p", "__getattribute__", "__getattr__"
    return kind in CONTAINERS and all(getattr(subclass, n, None) is getattr(kind, n, None) for n in names)


@lru_cache(maxsize=1024)
def _is_slow(kind: type) -> bool | None:
    """Return None for a step that is not known."""
    if container_class(kind):
        return True
    return step.is_slow if (step := step_class(kind)) else None


@lru_cache(maxsize=1024)
def _event(step: type | CodeType | str, reason: str) -> tuple[str, str]:
    if type(step) is CodeType:
        step = f"{step.co_name} ({os.path.basename(step.co_filename)}:{step.co_firstlineno})"
    name = step.__name__ if isinstance(step, type) else str(step)
    return ("as written", f"{name}: {reason}") if reason else ("fused", name)


def recognise_common_steps(modules: Iterable[ModuleType]) -> None:
    """All steps would take a quarter of a second. The others cost each worker some milliseconds."""
    libraries()
    kernel_matches_pillow()
    for module in modules:
        if module.__name__ == "albumentations":
            kinds = classes_in(module)
        else:
            kinds = [getattr(module, name) for name in _COMMON if hasattr(module, name)]
        for kind in kinds:
            is_known(kind)
