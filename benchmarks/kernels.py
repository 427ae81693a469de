"""The compiled kernels beside the libraries that could do the same pixel work, on one core.

python benchmarks/kernels.py PHOTOS
"""

import importlib.util
import io
import sys
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import torch
from common import check, finish
from PIL import Image, ImageFilter
from torchvision import transforms as t
from torchvision.transforms import functional as F

from onecopy.datasets.images.image_store import encode_jpeg
from onecopy.transforms.imaging import extension, jpeg, library_kernels
from onecopy.transforms.imaging.decode import Jpeg
from onecopy.transforms.imaging.edits import Edit, Kind, Manner, list_edits
from onecopy.transforms.imaging.floats import Floats, table_of
from onecopy.transforms.imaging.render import render
from onecopy.transforms.imaging.resize import resize_exactly
from onecopy.transforms.imaging.table import BICUBIC, BILINEAR, NEAREST, ROW

SIZE, BATCH, ROUNDS = (224, 224), 64, 7
AS_FLOATS = Floats((1,) * 3, (0,) * 3, table_of([range(256)] * 3))
RESAMPLING = {
    NEAREST: Image.Resampling.NEAREST,
    BILINEAR: Image.Resampling.BILINEAR,
    BICUBIC: Image.Resampling.BICUBIC,
}


def measure(count, ways):
    """Each way makes `count` images, and the first is Pillow's. The best of their turns counts."""
    times, errors = dict.fromkeys(ways, np.inf), {}
    expected = [np.asarray(image, np.int16) for image in next(iter(ways.values()))()]
    for name, way in ways.items():
        errors[name] = max(np.abs(np.asarray(image) - right).mean() for image, right in zip(way(), expected))
    for _ in range(ROUNDS):
        for name, way in ways.items():
            started = time.process_time()
            for _ in way():
                pass
            times[name] = min(times[name], (time.process_time() - started) / count * 1e6)
    return times, errors


def race(what, count, ways):
    times, errors = measure(count, ways)
    print(f"       {what}")
    for name in ways:
        print(f"         {name:<26}{times[name]:7.0f} µs   worst image {errors[name]:.2f} of 255 from Pillow")
    return times, errors


def table(sources, shapes, filter=BILINEAR):
    """A random crop of each source, which is an array of pixels or a stored JPEG."""
    torch.manual_seed(0)
    rows = np.zeros(len(sources), ROW)
    for position, (row, source, shape) in enumerate(zip(rows, sources, shapes)):
        box = t.RandomResizedCrop.get_params(torch.empty(1, *shape[:2]), (0.08, 1), (3 / 4, 4 / 3))
        row["top"], row["left"], row["box_height"], row["box_width"] = box
        row["source"], row["slot"], row["nbytes"] = (
            position,
            position % BATCH,
            len(source) * (source.ndim == 1),
        )
        row["height"], row["width"], row["stride"] = shape[0], shape[1], 3 * shape[1]
    rows["resized_height"], rows["resized_width"], rows["filter"] = *SIZE, filter
    return rows


def rendering(rows, sources, function=render, floats=False, **options):
    """Render into a planar batch, as `Loader` does."""
    batch = torch.zeros(BATCH, 3, *SIZE, dtype=torch.float32 if floats else torch.uint8).numpy()

    def way():
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            function(
                part, sources, batch, channels_last=False, floats=AS_FLOATS if floats else None, **options
            )
            yield from batch[: len(part)].transpose(0, 2, 3, 1)

    return way


def cut(pixels, row):
    return pixels[row["top"] :, row["left"] :][: row["box_height"], : row["box_width"]]


def pillow_crop(image, row):
    right, bottom = row["left"] + row["box_width"], row["top"] + row["box_height"]
    return image.crop((row["left"], row["top"], right, bottom)).resize(SIZE, RESAMPLING[row["filter"]])


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def stored(data):
    return np.concatenate([np.frombuffer(part, np.uint8) for part in jpeg.indexed(data)])


def crops_of_pixels(images, name, filter):
    arrays = list(map(np.asarray, images))
    rows = table(arrays, [array.shape for array in arrays], filter)
    boxes, flag = list(map(cut, arrays, rows)), cv2.INTER_CUBIC if filter == BICUBIC else cv2.INTER_LINEAR
    ways = {
        "Pillow": lambda: map(pillow_crop, images, rows),
        "OpenCV, not antialiased": lambda: (cv2.resize(box, SIZE, interpolation=flag) for box in boxes),
        "onecopy, library kernels": rendering(rows, arrays, library_kernels.render),
        "onecopy": rendering(rows, arrays),
        "onecopy, to float32": rendering(rows, arrays, floats=True),
    }
    if importlib.util.find_spec("kornia_rs"):
        from kornia_rs import imgproc

        ways["kornia-rs"] = lambda: (imgproc.resize(np.ascontiguousarray(box), SIZE, name) for box in boxes)
    times, errors = race(f"a random crop from 256 to 224, {name}", len(images), ways)
    check(f"{name}, from Pillow", f"{errors['onecopy']:.2f}", errors["onecopy"] <= 0.5, 0.5)
    return times["onecopy"]


def crops_of_jpegs(what, files):
    payloads = list(map(stored, files))
    shapes = [Jpeg.parse(payload).shape for payload in payloads]
    rows, bare = table(payloads, shapes), [np.frombuffer(data, np.uint8) for data in files]
    ways = {
        "Pillow": lambda: map(pillow_crop, map(opened, files), rows),
        "simplejpeg and OpenCV": lambda: (
            cv2.resize(cut(simplejpeg.decode_jpeg(data), row), SIZE) for data, row in zip(files, rows)
        ),
        "onecopy, with no index": rendering(table(bare, shapes), bare),
        "onecopy": rendering(rows, payloads),
    }
    race(f"a random crop to 224 from {what}", len(files), ways)
    extra = sum(map(len, payloads)) / sum(map(len, files)) - 1
    check(f"the index of {what}", f"{extra:.1%} more RAM", extra <= 0.1, "10%")


def whole_decodes(files, images):
    jpegs = [Jpeg.parse(np.frombuffer(data, np.uint8)) for data in files]
    ways = {
        "Pillow": lambda: map(opened, files),
        "simplejpeg": lambda: map(simplejpeg.decode_jpeg, files),
        "onecopy": lambda: map(Jpeg.decode, jpegs),
    }
    race("a whole decode", len(files), ways)
    sizes = [image.size[::-1] for image in images]
    ways = {
        "Pillow": lambda: map(t.Resize(256), map(opened, files)),
        "onecopy": lambda: (resize_exactly(jpeg, size, "bilinear") for jpeg, size in zip(jpegs, sizes)),
    }
    race("a decode and a resize to 256", len(files), ways)


def steps():
    """Yield each step's name, its function on a PIL image, and its edit."""
    yield "brightness", lambda image: F.adjust_brightness(image, 1.3), (Kind.BRIGHTNESS, 1.3)
    yield "contrast", lambda image: F.adjust_contrast(image, 1.3), (Kind.CONTRAST, 1.3)
    yield "saturation", lambda image: F.adjust_saturation(image, 1.3), (Kind.SATURATION, 1.3)
    yield "hue", lambda image: F.adjust_hue(image, 0.07), (Kind.HUE, 0.07)
    yield "gray", t.Grayscale(3), (Kind.GRAY, 3)
    yield "posterize", lambda image: F.posterize(image, 4), (Kind.POSTERIZE, 4)
    yield "solarize", lambda image: F.solarize(image, 128), (Kind.SOLARIZE, 128)
    yield "invert", F.invert, (Kind.INVERT,)
    yield "autocontrast", F.autocontrast, (Kind.AUTOCONTRAST,)
    yield "equalize", F.equalize, (Kind.EQUALIZE,)
    yield "sharpness", lambda image: F.adjust_sharpness(image, 1.7), (Kind.SHARPNESS, 1.7)
    # With a smaller sigma, the far weights are denormal, which slows torchvision several times over.
    yield "blur, 23 wide, sigma 2", lambda image: F.gaussian_blur(image, 23, 2.0), (Kind.BLUR, 23, 23, 2)
    yield (
        "Pillow's blur, radius 1",
        lambda image: image.filter(ImageFilter.GaussianBlur(1)),
        (Kind.BOX_BLUR, 1),
    )
    corners = [[0, 0], [223, 0], [223, 223], [0, 223]], [[20, 10], [200, 30], [215, 190], [5, 210]]
    turn = {"angle": 20, "translate": [0, 0], "scale": 1, "shear": [0, 0]}
    matrix, slant = F._get_inverse_affine_matrix([112, 112], **turn), F._get_perspective_coeffs(*corners)
    for filter, mode in RESAMPLING.items():
        rotate = partial(F.affine, **turn, interpolation=mode)
        yield f"rotation, {mode.name.lower()}", rotate, (Kind.WARP, filter, 0, 0, 0, *matrix)
    edit = Kind.PERSPECTIVE, BILINEAR, 0, 0, 0, *slant
    yield "perspective, bilinear", lambda image: F.perspective(image, *corners), edit


def colours_and_warps(images):
    images = [F.center_crop(image, SIZE) for image in images[:BATCH]]
    arrays = list(map(np.asarray, images))
    rows = table(arrays, [array.shape for array in arrays])
    rows["top"], rows["left"], rows["box_height"], rows["box_width"] = 0, 0, *SIZE
    print("       one step on a 224-pixel photo, in µs. Ours includes the copy from the cache into a batch")
    for name, function, (kind, *values) in steps():
        edits = list_edits([Edit(kind, Manner.PILLOW, values)], rows)
        ways = {
            "torchvision": partial(map, function, images),
            "onecopy": rendering(rows, arrays, edits=edits),
        }
        times, errors = measure(len(images), ways)
        figure = f"{times['onecopy']:.0f}, torchvision on PIL {times['torchvision']:,.0f}"
        check(name, f"{figure}; worst image {errors['onecopy']:.2f}", errors["onecopy"] <= 0.5, "0.5 of 255")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1), cv2.setNumThreads(1)
    paths = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = [data for data in map(Path.read_bytes, paths[:200]) if Jpeg.parse(np.frombuffer(data, np.uint8))]
    images = [t.Resize(256)(opened(data)) for data in files]
    print(f"       {len(files)} photos, {extension.describe()}")
    micros = crops_of_pixels(images, "bilinear", BILINEAR)
    check("a bilinear crop into a batch", f"{micros:.0f} µs", micros <= 62, "62 µs")
    crops_of_pixels(images, "bicubic", BICUBIC)
    crops_of_jpegs('store="jpeg"', list(map(encode_jpeg, images)))
    crops_of_jpegs("the files", files)
    whole_decodes(files, images)
    colours_and_warps(images)
    finish()
