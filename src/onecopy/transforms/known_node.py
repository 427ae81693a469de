"""Applying one known step to a sample: one draw, for every leaf that the library would act on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from onecopy.transforms.geometry import Geometry, Unfusable
from onecopy.transforms.imaging.forms import ImageType, size_of
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.masks import MaskArray
from onecopy.transforms.node import ODD_ARGUMENTS, Node, Trace
from onecopy.transforms.operations import Operations
from onecopy.transforms.random_source import Generators
from onecopy.transforms.sample import Sample, Signature
from onecopy.transforms.steps.base import LibraryTransform, Step, require
from onecopy.transforms.steps.known import make_step

_ANNOTATIONS = {
    getattr(tv_tensors, name) for name in ("Mask", "BoundingBoxes", "KeyPoints") if hasattr(tv_tensors, name)
}
FAULT = "onecopy failed to fuse it"
_TABLES = list, dict
_MOST_PLANS = 256  # A sample with a tensor for each object in the picture has many signatures.


class _Plan(NamedTuple):
    """What a step does to the samples of one signature. Leaves are counted as in `Sample.parts`."""

    step: Step
    images: list[tuple[int, ImageType, ImageType]]  # each with its type before and after
    annotations: list[int]
    signature: Signature  # after the step


class KnownNode(Node):
    def __init__(self, transform: LibraryTransform, *, is_exact: bool = False) -> None:
        super().__init__(transform)
        self._is_exact = is_exact
        self._read_settings()

    def _read_settings(self) -> None:
        settings, arrays = dict(vars(self.transform)), []
        for name, value in settings.items():
            if isinstance(value, _TABLES):
                settings[name] = value.copy()
            elif type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu):
                arrays.append((value, value.tolist()))
        self._step: Step | str  # or why there is none
        try:
            self._step = make_step(self.transform)
        except Exception as error:
            self._step = _reason_for(error)
        self._plans: dict[Signature, _Plan | str] = {}
        self._settings, self._arrays = settings, arrays

    @property
    def fuses(self) -> bool:
        return isinstance(self._step, Step)

    def _plan(self, signature: Signature, is_bare: bool) -> _Plan | str:
        """Return the plan for a signature, or the reason why the step runs as written."""
        try:
            is_edited = vars(self.transform) != self._settings
        except (RuntimeError, ValueError):  # An array has been replaced, and its comparison is ambiguous.
            is_edited = True
        for array, values in self._arrays:
            is_edited = is_edited or array.tolist() != values
        if is_edited:
            self._read_settings()
        plan = self._plans.get(signature)
        if plan is None:
            try:
                plan = self._step if isinstance(self._step, str) else _make_plan(self._step, signature)
                if self._is_exact and isinstance(plan, _Plan):
                    for _, before, _ in plan.images:
                        plan.step.require_exact(before)
            except Exception as error:
                plan = _reason_for(error)
            if len(self._plans) < _MOST_PLANS:
                self._plans[signature] = plan
        if not is_bare and isinstance(plan, _Plan) and not plan.step.is_v2:
            return "it takes one image, and is given more"
        return plan

    def run(self, sample: Sample) -> None:
        if sample.is_arguments and not sample.has_several_arguments():
            return self._run_as_written(sample, ODD_ARGUMENTS)
        signature = sample.signature or sample.take_apart()
        plan = self._plan(signature, sample.is_bare)
        if isinstance(plan, str):
            return self._run_as_written(sample, plan)
        step, images, annotations, signature = plan
        parts = sample.parts
        first = parts[images[0][0]]
        if type(first) is not LazyImage:
            first = LazyImage.of(first, images[0][1])
        try:
            if len(parts) > 1 and step.needs_one_size:
                _require_one_size(parts, plan)
            if not (first.height and first.width):
                raise Unfusable("an image is empty")
            operations: Operations | None = step.draw(first, sample.random)
        except Unfusable as reason:
            operations, obstacle = None, str(reason)
        if operations is None:  # Out here, so that an error of the library's is not chained to ours.
            return self._run_as_written(sample, obstacle)
        if sample.count:
            sample.count(self.transform, "")
        for index, before, after in images:
            image = parts[index]
            if type(image) is not LazyImage:
                if not operations and before == after:
                    continue
                image = parts[index] = first if index == images[0][0] else LazyImage.of(image, before)
            for operation in operations:
                operation.apply(image)
            image.type = after
        for index in annotations:
            for operation in operations:
                parts[index] = operation.move(parts[index])
            parts[index] = step.convert(parts[index])
        sample.signature = signature
        return None

    def draw_batch(self, geometry: Geometry, random: Generators) -> None:
        masks = geometry.masks
        signature = (geometry.type,) if masks is None else (geometry.type, masks.leaf_class)
        plan = self._plan(signature, is_bare=masks is None)
        if isinstance(plan, str) or not plan.step.draws_batches:
            raise Unfusable("a step decides on one sample at a time")
        operations = plan.step.draw(geometry, random)
        for operation in operations:
            operation.apply(geometry)
        geometry.type = plan.images[0][2]
        if masks is not None and plan.annotations:
            for operation in operations:
                operation.move_all(masks)
            masks.example, masks.leaf_class = plan.step.convert(masks.example), plan.signature[1]

    def trace(self, trace: Trace) -> None:
        plans = [self._plan(signature, trace.is_bare) for signature in trace.signatures]
        reason = next((plan for plan in plans if isinstance(plan, str)), "")
        trace.note(self.transform, reason)
        if not reason:
            trace.signatures = list(
                dict.fromkeys(plan.signature for plan in plans if isinstance(plan, _Plan))
            )


def _reason_for(error: Exception) -> str:
    """A fault of ours, too, leaves a step to its library."""
    return str(error) if isinstance(error, Unfusable) else f"{FAULT}: {error!r}"


def _make_plan(step: Step, signature: Signature) -> _Plan:
    """Choose the leaves as v2 does. Of plain tensors it takes the first, unless the sample has an image."""
    kinds = [entry.kind if isinstance(entry, ImageType) else entry for entry in signature]
    takes_tensor = not {"pil", "tv_image"}.intersection(kinds)
    images, annotations, after = [], [], list(signature)
    for index, (entry, kind) in enumerate(zip(signature, kinds)):
        if kind in ("tensor", torch.Tensor):
            if not takes_tensor:
                continue
            takes_tensor = False
        if isinstance(entry, ImageType):
            output = step.output_type(entry)
            if output.kind == "tv_image" and not step.is_v2:  # v1 computes with torch, which unwraps it.
                output = output._replace(kind="tensor")
            images.append((index, entry, output))
            after[index] = output
        elif entry in _ANNOTATIONS or entry is np.ndarray:
            after[index] = step.annotation_class(entry)
            annotations += [index] * (entry is not np.ndarray)
        else:
            is_image = entry in (torch.Tensor, tv_tensors.Image, Image.Image)
            require(is_image, f"the sample holds a {entry.__name__}")
            raise Unfusable("its input is not an 8-bit RGB or gray image")
    require(images, "its input is not an 8-bit RGB or gray image")
    require(len(images) == 1 or not step.needs_one_image, "the sample holds several images")
    depths = {before.channels for _, before, _ in images}
    require(len(depths) == 1 or not step.needs_one_depth, "the sample holds both colour and gray images")
    return _Plan(step, images, annotations, tuple(after))


def _require_one_size(parts: list[Any], plan: _Plan) -> None:
    sizes = {_size(parts[index]) for index, _, _ in plan.images}
    sizes.update(_size(parts[index]) for index in plan.annotations)
    require(len(sizes) == 1, "the parts of the sample differ in size")


def _size(part: Any) -> tuple[int, ...]:
    if type(part) is LazyImage:
        return part.height, part.width
    if type(part) is MaskArray:
        return part.array.shape[-2:]
    return tuple(getattr(part, "canvas_size", None) or size_of(part))
