"""`RandomErasing`, torchvision's and timm's."""

from __future__ import annotations

import numpy as np
import torch

from onecopy.transforms.branching import branch, when
from onecopy.transforms.elementwise import Numbers, math_for, rounded
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.patches import ZERO, Patch
from onecopy.transforms.imaging.table import Box
from onecopy.transforms.operations import Erase, Operation, Operations
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.steps.base import LibraryTransform, Step, bounds, require
from onecopy.transforms.steps.conversions import by_channel
from onecopy.transforms.steps.resizes import ATTEMPTS


class RandomErasing(Step):
    needs_one_depth = draws_batches = True
    is_slow = False

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance, self._scale, self._ratio = transform.p, bounds(transform.scale), bounds(transform.ratio)
        require(self._ratio[0] > 0, "its ratio is not positive")
        is_noise = transform.value is None or isinstance(transform.value, str)
        require(is_noise or (abs(by_channel(transform.value)) < 1e30).all(), "its value is huge or NaN")
        self._values = None if is_noise else by_channel(transform.value).astype(np.float32)

    def output_type(self, image: ImageType) -> ImageType:
        require(image.is_tensor, "its input is not a tensor")
        values = self._values
        require(values is None or len(values) in (1, image.channels), "it lacks a value for each channel")
        if image.floats is not None:
            return image._replace(patched=True)
        require(
            values is not None and 0 <= values.min() <= values.max() <= 255, "it writes floats into bytes"
        )
        return image

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return when(random.torch.chance(self._chance), self._draw_size, image, random)

    def _draw_size(self, image: Geometry, random: Generators) -> Operations:
        def attempt(generator: Generator) -> tuple[Numbers, ...]:
            area = image.height * image.width * generator.uniform(*self._scale)
            return _sides(image, area, generator.log_uniform(*self._ratio))

        fits, height, width = random.torch.retry(attempt, times=ATTEMPTS, draws=2)
        return when(fits, self._draw_patch, image, random, height, width)

    def _draw_patch(self, image: Geometry, random: Generators, height: Numbers, width: Numbers) -> Operations:
        generator, color = random.torch, self._values
        values = generator.noise(image.type.channels, height, width) if color is None else (color,)
        return (Erase(Patch(_draw_box(image, generator, height, width), *values)),)


class TimmRandomErasing(Step):
    draws_batches = True
    is_slow = False

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        require(torch.device(transform.device).type == "cpu", "it makes its noise on another device")
        self._chance, self._counts = (
            transform.probability,
            range(transform.min_count, transform.max_count + 1),
        )
        self._scale, self._log_ratio = (transform.min_area, transform.max_area), transform.log_aspect_ratio
        self._per_pixel, self._per_box = transform.per_pixel, transform.rand_color
        require(self._counts, "its range of counts is empty")

    def output_type(self, image: ImageType) -> ImageType:
        require(image.dtype == torch.float32, "its input is not made of float32")
        return image._replace(patched=True)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return when(random.python.random() <= self._chance, self._draw_count, image, random)

    def _draw_count(self, image: Geometry, random: Generators) -> Operations:
        choice = random.python.below(len(self._counts), needed=len(self._counts) > 1)
        return branch(choice, self._draw_sizes, image, random)

    def _draw_sizes(self, choice: int, image: Geometry, random: Generators) -> Operations:
        def attempt(generator: Generator) -> tuple[Numbers, ...]:
            area = generator.uniform(*self._scale) * (image.height * image.width) / count
            return _sides(image, area, math_for(area).exp(generator.uniform(*self._log_ratio)))

        count, operations = self._counts[choice], list[Operation]()
        for _ in range(count):
            fits, height, width = random.python.retry(attempt, times=ATTEMPTS, draws=2)
            operations += when(fits, self._draw_patch, image, random, height, width)
        return operations

    def _draw_patch(self, image: Geometry, random: Generators, height: Numbers, width: Numbers) -> Operations:
        box, channels = _draw_box(image, random.python, height, width), image.type.channels
        if self._per_pixel:
            return (Erase(Patch(box, *random.torch.noise(channels, height, width))),)
        return (Erase(Patch(box, random.torch.color(channels) if self._per_box else ZERO)),)


def _sides(image: Geometry, area: Numbers, aspect: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Return whether a box fits, and its height and width."""
    sqrt = math_for(area).sqrt
    height, width = rounded(sqrt(area * aspect)), rounded(sqrt(area / aspect))
    return (height < image.height) & (width < image.width), height, width


def _draw_box(image: Geometry, generator: Generator, height: Numbers, width: Numbers) -> Box:
    top = generator.below(image.height - height + 1)
    return Box(top, generator.below(image.width - width + 1), height, width)
