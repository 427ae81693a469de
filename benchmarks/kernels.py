"""The libraries that could do the pixel work, on one core.

python benchmarks/kernels.py PHOTOS
"""

import importlib.util
import io
import statistics
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import torch
from PIL import Image
from torchvision import transforms as t

from onecopy.imaging.resize import _by_torch

SIZE = (224, 224)


def race(what, inputs, ways):
    """The first way is the reference. They take turns, and each figure is the median of its rounds."""
    times = {name: [] for name in ways}
    for _ in range(5):
        for name, way in ways.items():
            started = time.perf_counter()
            for value in inputs:
                way(value)
            times[name].append((time.perf_counter() - started) / len(inputs) * 1e6)
    expected = [np.asarray(next(iter(ways.values()))(value), int) for value in inputs]
    for name, way in ways.items():
        error = np.mean(
            [np.abs(np.asarray(way(value)) - right).mean() for value, right in zip(inputs, expected)]
        )
        print(f"{what}, {name}: {statistics.median(times[name]):.0f} µs, {error:.2f} of 255 from Pillow")


def crop(data):
    image = t.Resize(256)(Image.open(io.BytesIO(data)).convert("RGB"))
    top, left, height, width = t.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
    return t.functional.crop(image, top, left, height, width), np.array(image)[top:, left:][:height, :width]


if __name__ == "__main__":
    torch.set_num_threads(1), cv2.setNumThreads(1), torch.manual_seed(0)
    files = [
        path.read_bytes() for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")
    ]
    files = [data for data in files[:200] if Image.open(io.BytesIO(data)).mode == "RGB"]
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    decoders = {
        "Pillow": lambda data: Image.open(io.BytesIO(data)).convert("RGB"),
        "OpenCV": lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), flags),
        "simplejpeg": simplejpeg.decode_jpeg,
    }
    race("decode", files, decoders)
    resizers = {
        "Pillow": lambda both: both[0].resize(SIZE, Image.Resampling.BILINEAR),
        "torch": lambda both: _by_torch(both[1], SIZE, "bilinear"),
        "OpenCV": lambda both: cv2.resize(both[1], SIZE),
    }
    if importlib.util.find_spec("kornia_rs"):
        from kornia_rs import imgproc

        resizers["kornia-rs"] = lambda both: imgproc.resize(np.ascontiguousarray(both[1]), SIZE, "bilinear")
    race("random crop to 224 from 256", list(map(crop, files)), resizers)
