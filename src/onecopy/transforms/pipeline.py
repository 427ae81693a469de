"""A transform compiled for `Loader` and `fuse`: its known steps fused, and all else run as written."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onecopy.attributes import is_a
from onecopy.system.torch_internals import tree_flatten
from onecopy.text import printable
from onecopy.transforms.albumentations_compose import AlbumentationsCompose, is_compose
from onecopy.transforms.containers import container_class
from onecopy.transforms.everywhere import QuietFusing
from onecopy.transforms.geometry import Geometry, MaskGeometry
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.known_node import KnownNode
from onecopy.transforms.node import Node, Trace, Transform
from onecopy.transforms.own_code import OwnCode, Precompiled
from onecopy.transforms.random_source import GLOBAL_GENERATORS, BatchRandomSource, Generators
from onecopy.transforms.sample import Sample, describe
from onecopy.transforms.steps.known import step_class
from onecopy.transforms.steps.recognition import definition_of, libraries


class Pipeline:
    """Any number of threads may run it at once, and it follows later edits of its transform."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self._libraries = libraries(is_thorough=True)
        self._root = compile_transform(transform)
        self._fusing = QuietFusing()

    def _followed(self) -> Node:
        """Compile again if a library has been patched. `Loader` traces at each pass, which comes here."""
        if (now := libraries()) is not self._libraries:
            self._root, self._libraries = compile_transform(self.transform), now
        return self._root

    @property
    def fuses(self) -> bool:
        return self._root.fuses

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Give the transform's result, with its draws from the global generators."""
        if kwargs or type(self._root) is OwnCode:
            with self._fusing.in_place():
                return self._root.transform(*args, **kwargs)
        sample = Sample(args, GLOBAL_GENERATORS)
        self._followed().run(sample)
        return sample.value(lazy=False)

    def run(self, random: Generators, /, *args: object, defer: Callable[[Any], Any] | None = None) -> Any:
        """Apply the transform. Both the arguments and the result may hold `LazyImage`s."""
        sample = Sample(args, random, defer=defer)
        sample.find_lazy_images()
        self._root.run(sample)
        return sample.value(lazy=True)

    def run_by_name(self, named: dict[str, Any]) -> Any:
        """Apply a transform that takes keywords. Only the result may hold `LazyImage`s."""
        root = self._root
        return root.call(named, lazy=True) if type(root) is AlbumentationsCompose else self.transform(**named)

    def run_fused(self, random: Generators, /, *args: object) -> Any:
        """Like `run`, but raises `NotFused` in place of running any step as written."""
        sample = Sample(args, random, fused_only=True)
        self._root.run(sample)
        return sample.value(lazy=True)

    def draw_batch(
        self,
        image_type: ImageType,
        heights: NDArray[np.int64],
        widths: NDArray[np.int64],
        key: bytes,
        positions: ArrayLike,
        *,
        with_masks: bool = False,
    ) -> Geometry | None:
        """Decide on many images as `run` would with `RandomSource(key, position)`.

        `with_masks` says that the transform gets a mask of bytes after each image, and of its size.
        Returns None if a step has to decide on one sample at a time.
        """
        geometry = Geometry(np.asarray(heights, np.int64), np.asarray(widths, np.int64), image_type)
        geometry.masks = MaskGeometry(geometry.height, geometry.width) if with_masks else None
        try:
            with np.errstate(all="raise", under="ignore"):
                self._root.draw_batch(geometry, BatchRandomSource.at(key, positions))
        except Exception:  # A setting may not mix with arrays. If it is bad, a sample will raise for it.
            return None
        return geometry

    def obstacle(self, *example: object) -> str:
        """Name the first step that would run as written on such arguments, or return ""."""
        verdicts = self._trace(example).verdicts
        return next((f"{name} runs as written: {reason}" for _, name, reason in verdicts if reason), "")

    def output_type(self, image_type: ImageType) -> ImageType | None:
        """Return the type that such an image ends in, if every step is fused and it is always the same."""
        trace = self._trace((image_type,))
        if len(trace.signatures) > 1 or any(verdict.reason for verdict in trace.verdicts):
            return None
        return trace.signatures[0][0]  # type: ignore[return-value]

    def explain(self, *example: object) -> list[str]:
        """Return a line for each step. An image in the example may be given by its `ImageType` alone."""
        verdicts = self._trace(example).verdicts
        labels = ["  " * depth + printable(name) for depth, name, _ in verdicts]
        width = max(map(len, labels), default=0)
        return [
            f"{label}:"
            if reason is None
            else f"{label:<{width}}  " + (f"runs as written: {printable(reason)}" if reason else "fused")
            for label, (_, _, reason) in zip(labels, verdicts)
        ]

    def _trace(self, example: tuple[object, ...]) -> Trace:
        value = example[0] if len(example) == 1 else example
        leaves, _ = tree_flatten(value, lambda item: type(item) is ImageType)
        entries = (leaf if type(leaf) is ImageType else describe(leaf) for leaf in leaves)
        trace = Trace([tuple(filter(None, entries))], is_bare=bool(leaves) and leaves[0] is value)
        self._followed().trace(trace)
        return trace


def compile_transform(transform: Transform, outer: tuple[object, ...] = ()) -> Node:
    """Make the node for a transform. `outer` are the objects that hold it, which it may hold in turn."""
    while is_a(transform, Precompiled):
        transform = transform.__wrapped__  # type: ignore[attr-defined]
    if step_class(definition_of(transform)) is not None:
        return KnownNode(transform)
    if is_compose(type(transform)):
        return AlbumentationsCompose(transform)
    owner = transform.__self__ if type(transform) is MethodType else transform
    if any(owner is holder for holder in outer):
        return Node(transform)
    compile_inner = partial(compile_transform, outer=(*outer, owner))
    if (container := container_class(type(transform))) is None:
        return OwnCode(transform, compile_inner)
    if obstacle := container.obstacle(transform):
        return Node(transform, obstacle)
    return container(transform, compile_inner)
