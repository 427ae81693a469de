"""Seeded images for the tests of the kernels."""

import io

import cv2
import numpy as np
from PIL import Image


def noise(random, height, width, channels=3):
    """The hardest case for a resize. Half the time, it is only black and white."""
    pixels = random.integers(0, 256, (height, width, channels), np.uint8)
    return pixels if random.random() < 0.5 else (pixels > 127) * np.uint8(255)


def scene(random, height, width):
    """Smooth colours with some grain, and a patch of noise: long and short blocks in one JPEG."""
    smooth = cv2.resize(noise(random, 5, 7), (width, height), interpolation=cv2.INTER_CUBIC)
    pixels = cv2.add(smooth, random.integers(0, 12, smooth.shape, np.uint8))
    pixels[: height // 3, : width // 2] = noise(random, height // 3, width // 2)
    return pixels


def to_pil(pixels):
    return Image.fromarray(np.ascontiguousarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0]))


def encoded(pixels, format="JPEG", mode=None, **options):
    to_pil(pixels).convert(mode).save(file := io.BytesIO(), format, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def random_box(random, height, width):
    top, left = int(random.integers(height)), int(random.integers(width))
    return top, left, int(random.integers(height - top)) + 1, int(random.integers(width - left)) + 1
