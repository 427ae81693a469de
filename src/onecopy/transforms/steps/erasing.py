"""`RandomErasing`, torchvision's and timm's."""

from __future__ import annotations

import math

import numpy as np
import torch

from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.table import Box
from onecopy.transforms.operations import Erase
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import LibraryTransform, Operations, Step, bounds, require
from onecopy.transforms.steps.conversions import by_channel
from onecopy.transforms.steps.resizes import ATTEMPTS


class RandomErasing(Step):
    needs_one_depth = True
    is_slow = False

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance, self._scale, self._ratio = transform.p, bounds(transform.scale), bounds(transform.ratio)
        require(self._ratio[0] > 0, "its ratio is not positive")
        is_noise = transform.value is None or isinstance(transform.value, str)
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
        generator = random.torch
        for _ in range(ATTEMPTS if generator.chance(self._chance) else 0):
            area = image.height * image.width * generator.uniform(*self._scale)
            height, width = _sides(area, generator.log_uniform(*self._ratio))
            if height < image.height and width < image.width:
                values = self._values
                if values is None:
                    values = generator.noise((image.type.channels, height, width))
                top, left = (
                    generator.below(image.height - height + 1),
                    generator.below(image.width - width + 1),
                )
                return (Erase(Box(top, left, height, width), values),)
        return ()


class TimmRandomErasing(Step):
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
        generator, operations = random.python, []
        if generator.random() > self._chance:
            return ()
        count = self._counts[generator.below(len(self._counts), needed=len(self._counts) > 1)]
        for _ in range(count):
            for _ in range(ATTEMPTS):
                area = generator.uniform(*self._scale) * (image.height * image.width) / count
                height, width = _sides(area, math.exp(generator.uniform(*self._log_ratio)))
                if height < image.height and width < image.width:
                    top = generator.below(image.height - height + 1)
                    left = generator.below(image.width - width + 1)
                    shape = (image.type.channels, *((height, width) if self._per_pixel else (1, 1)))
                    is_noise = self._per_pixel or self._per_box
                    values = random.torch.noise(shape) if is_noise else np.zeros(shape, np.float32)
                    operations.append(Erase(Box(top, left, height, width), values))
                    break
        return operations


def _sides(area: float, aspect: float) -> tuple[int, int]:
    return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
