"""`Compose`, `RandomApply`, `RandomChoice` and `RandomOrder`, whose steps may be known or not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from onecopy.system.torch_internals import has_hooks
from onecopy.transforms.branching import groups
from onecopy.transforms.elementwise import Numbers
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.node import ODD_ARGUMENTS, Node, Trace, Transform
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.sample import Sample
from onecopy.transforms.steps.base import PATCHED, LibraryTransform, obstacle_in, require
from onecopy.transforms.steps.recognition import UNKNOWN, full_name, is_known

_TYPES_DIFFER = "the images of a batch end in different types"


class Compose(Node):
    """Also the base of the other containers, which differ in the steps that they choose."""

    transform: LibraryTransform
    stands_on: tuple[type, ...] = ()  # the library's steps that it runs in place of its transform's code

    def __init__(self, transform: LibraryTransform, compile_step: Callable[[Transform], Node]) -> None:
        super().__init__(transform)
        self._compile_step = compile_step
        self._is_v2 = isinstance(transform, v2.Transform)
        self._attribute_count = len(vars(transform))
        self._compiled: tuple[list[Transform], list[Node]] = [], []

    @classmethod
    def obstacle(cls, transform: LibraryTransform, kind: type | None = None) -> str:
        """Say why a container has to run as written, or return ""."""
        if not all(map(is_known, cls.stands_on)):
            return UNKNOWN
        if isinstance(vars(transform).get("transforms"), Iterator):  # Reading its steps would use them up.
            return "its steps are not in a list"
        return obstacle_in(transform, kind)

    def nodes(self) -> list[Node]:
        """Follow the container's list, which training scripts edit between epochs."""
        steps = self._steps()
        if steps != self._compiled[0]:
            self._compiled = steps, [self._compile_step(step) for step in steps]
        return self._compiled[1]

    def _steps(self) -> list[Transform]:
        container = self.transform
        return list(container if type(container) is torch.nn.Sequential else container.transforms)

    @property
    def fuses(self) -> bool:
        return any(node.fuses for node in self.nodes())

    def _choose(self, nodes: list[Node], random: Generators) -> Iterable[Node]:
        return nodes

    def _generator(self, random: Generators) -> Generator:
        return random.torch if self._is_v2 else random.python

    def _is_patched(self) -> bool:
        return has_hooks(self.transform) or len(vars(self.transform)) != self._attribute_count

    def run(self, sample: Sample) -> None:
        if sample.is_arguments and not (self._is_v2 and sample.has_several_arguments()):
            self._run_as_written(sample, ODD_ARGUMENTS)
            return
        if self._is_patched():
            self._run_as_written(sample, PATCHED)
            return
        for node in self._choose(self.nodes(), sample.random):
            node.run(sample)

    def draw_batch(self, geometry: Geometry, random: Generators) -> None:
        require(not self._is_patched(), PATCHED)
        require(self._is_v2 or geometry.masks is None, ODD_ARGUMENTS)
        self._draw_nodes(self.nodes(), geometry, random)

    def _draw_nodes(self, nodes: list[Node], geometry: Geometry, random: Generators) -> None:
        for node in nodes:
            node.draw_batch(geometry, random)

    def trace(self, trace: Trace) -> None:
        for node in self.nodes():
            node.trace(trace)


class ClassificationPreset(Compose):
    """What `weights.transforms()` gives for one of torchvision's classifiers, as the steps that it makes."""

    stands_on = v1.Resize, v1.CenterCrop, v2.PILToTensor, v1.ConvertImageDtype, v1.Normalize

    def _steps(self) -> list[Transform]:
        preset = self.transform
        lists = preset.resize_size, preset.crop_size, preset.mean, preset.std
        values = (tuple(np.ravel(each).tolist()) for each in lists)
        return _preset_steps(*values, preset.interpolation, preset.antialias)


@lru_cache(maxsize=64)
def _preset_steps(
    size: Sequence[int],
    crop: Sequence[int],
    mean: Sequence[float],
    std: Sequence[float],
    interpolation: object,
    antialias: bool | None,
) -> list[Transform]:
    resize = v1.Resize(list(size), interpolation, antialias=antialias)
    floats = v2.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(mean, std)
    return [resize, v1.CenterCrop(crop), *floats]


class _Random(Compose):
    """It runs one of its `_branches`."""

    def _draw_branch(self, count: int, random: Generators) -> Numbers:
        raise NotImplementedError

    def _choose(self, nodes: list[Node], random: Generators) -> Iterable[Node]:
        branches = self._branches(nodes)
        return branches[int(self._draw_branch(len(branches), random))]

    def _draw_nodes(self, nodes: list[Node], geometry: Geometry, random: Generators) -> None:
        branches = self._branches(nodes)
        for choice, places, own in groups(self._draw_branch(len(branches), random), random):
            part, masks = geometry.among(places), geometry.masks
            part.masks = masks and masks.among(places)
            super()._draw_nodes(branches[choice], part, own)
            geometry.type = geometry.type._replace(patched=geometry.type.patched or part.type.patched)
            require(part.type._replace(patched=geometry.type.patched) == geometry.type, _TYPES_DIFFER)
            geometry.join(part, places)
            if masks and part.masks:
                require(part.masks.example is masks.example, _TYPES_DIFFER)
                masks.join(part.masks, places)

    def trace(self, trace: Trace) -> None:
        trace.note(self.transform, None)
        trace.depth += 1
        before, after = trace.signatures, []
        for branch in self._branches(self.nodes()):
            trace.signatures = before
            for node in branch:
                node.trace(trace)
            after += trace.signatures
        trace.signatures = list(dict.fromkeys(after or before))
        trace.depth -= 1

    def _branches(self, nodes: list[Node]) -> Sequence[list[Node]]:
        return [nodes]


class RandomApply(_Random):
    def _draw_branch(self, count: int, random: Generators) -> Numbers:
        if self._is_v2:
            return random.torch.chance(self.transform.p)
        return (random.torch.random() > float(np.float32(self.transform.p))) ^ True  # NaN applies it.

    def _branches(self, nodes: list[Node]) -> Sequence[list[Node]]:
        return [[], nodes]


class OpenClipChance(RandomApply):
    """open_clip's `color_jitter` and `gray_scale`, which each run one step of torchvision's by chance."""

    def _steps(self) -> list[Transform]:
        return [self.transform.transf]

    def _draw_branch(self, count: int, random: Generators) -> Numbers:
        return random.python.chance(self.transform.p)


class RandomChoice(_Random):
    def _draw_branch(self, count: int, random: Generators) -> Numbers:
        return self._generator(random).weighted(count, self.transform.p)

    def _branches(self, nodes: list[Node]) -> Sequence[list[Node]]:
        return [[node] for node in nodes]


class RandomOrder(_Random):
    draw_batch = Node.draw_batch

    def _choose(self, nodes: list[Node], random: Generators) -> Iterable[Node]:
        return [nodes[index] for index in self._generator(random).permutation(len(nodes))]


CONTAINERS: dict[type, type[Compose]] = {
    torch.nn.Sequential: Compose,
    ResNet18_Weights.DEFAULT.transforms.func: ClassificationPreset,
    **{
        getattr(module, node.__name__): node
        for module in (v1, v2)
        for node in (Compose, RandomApply, RandomChoice, RandomOrder)
    },
}
_BY_NAME = {f"open_clip.transform.{name}": OpenClipChance for name in ("color_jitter", "gray_scale")}


def container_class(kind: type) -> type[Compose] | None:
    return CONTAINERS.get(kind) or _BY_NAME.get(full_name(kind))
