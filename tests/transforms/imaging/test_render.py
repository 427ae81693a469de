"""`render` against Pillow and NumPy, on each set of kernels."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support.pictures import decoded, encoded, noise, random_box, scene, to_pil

from onecopy.transforms.imaging.decode import DecodeError
from onecopy.transforms.imaging.floats import Floats, table_of
from onecopy.transforms.imaging.render import render, render_frame
from onecopy.transforms.imaging.resize import MODES, resize_exactly
from onecopy.transforms.imaging.table import BICUBIC, BILINEAR, NEAREST, ROW

RESAMPLING = {BILINEAR: Image.Resampling.BILINEAR, BICUBIC: Image.Resampling.BICUBIC}


def by_pillow(pixels, box, size, filter=BILINEAR):
    top, left, height, width = box
    image = to_pil(pixels[top : top + height, left : left + width])
    return np.asarray(image.resize(size[::-1], RESAMPLING[filter])).reshape(*size, -1)


def assert_matches(ours, expected, kernels):
    if kernels == "library":
        difference = np.abs(ours.astype(int) - expected)
        assert np.median(difference) <= 1  # Bicubic overshoots are cut off after whichever pass comes first.
    else:
        assert np.array_equal(ours, expected)


def whole_rows(count, height, width, channels=3):
    """Rows that copy `count` images, which lie one behind the other."""
    rows = np.zeros(count, ROW)
    rows["height"] = rows["box_height"] = rows["resized_height"] = height
    rows["width"] = rows["box_width"] = rows["resized_width"] = width
    rows["stride"], rows["slot"] = width * channels, np.arange(count)
    rows["offset"] = np.arange(count) * height * width * channels
    return rows


def side(random):
    return int(random.integers(1, random.choice([4, 20, 90, 300])))


def in_some_layout(random, pixels):
    height, width, channels = pixels.shape
    layouts = [
        np.empty_like(pixels),
        np.empty((height, width + 5, channels), np.uint8)[:, 2:-3],
        np.empty((height, width, 4), np.uint8)[:, :, :channels],
        np.empty((channels, height, width), np.uint8).transpose(1, 2, 0),
        np.empty((width, height, channels), np.uint8).transpose(1, 0, 2),
        np.empty_like(pixels)[::-1, ::-1],
    ]
    layout = layouts[random.integers(len(layouts))]
    layout[:] = pixels
    return layout


def render_image(image, out, box, size, *, window, flip_x, flip_y, filter, fill=(0,), channels_last=False):
    frame = (*box, *size, *window, 0, 0, flip_x, flip_y, filter, *(list(fill) * 3)[:3])
    render_frame(image, out, frame, channels_last=channels_last)


def test_any_crop_resize_window_and_flip_gives_pillows_pixels(kernels):
    random = np.random.default_rng(0)
    for _ in range(500):
        pixels = noise(random, side(random), side(random), random.choice([1, 3]))
        channels, box = pixels.shape[2], random_box(random, *pixels.shape[:2])
        size = [(side(random), side(random)), box[2:], (box[2], side(random))][random.choice([0, 0, 1, 2])]
        filter, flip_x, flip_y, channels_last, is_whole = random.integers(2, size=5).tolist()
        height, width = size if is_whole else (side(random), side(random))
        top, left = (0, 0) if is_whole else random.integers(-20, size).tolist()
        fill = random.integers(256, size=channels).tolist()

        canvas = np.full((size[0] + 320, size[1] + 320, channels), fill, np.uint8)
        canvas[20:-300, 20:-300] = by_pillow(pixels, box, size, filter)
        expected = canvas[20 + top :, 20 + left :][:height, :width][:: 1 - 2 * flip_y, :: 1 - 2 * flip_x]
        out = np.empty((height, width, channels) if channels_last else (channels, height, width), np.uint8)
        render_image(
            in_some_layout(random, pixels), out, box, size, window=(top, left), flip_x=flip_x, flip_y=flip_y,
            filter=filter, fill=fill, channels_last=channels_last,
        )  # fmt: skip
        assert_matches(out if channels_last else out.transpose(1, 2, 0), expected, kernels)


def test_the_nearest_pixels_are_torchs_at_any_size_and_window(kernels):
    random = np.random.default_rng(4)
    for _ in range(500):
        pixels = noise(random, side(random), side(random) * random.choice([1, 1, 20]), 1)
        box, size = random_box(random, *pixels.shape[:2]), (side(random), side(random))
        top, left, height, width = random_box(random, *size)
        flip_x, flip_y = random.integers(2, size=2).tolist()
        cut = torch.from_numpy(pixels[box[0] :, box[1] :, 0][: box[2], : box[3]].copy())
        resized = torch.nn.functional.interpolate(cut[None, None], size, mode="nearest")[0, 0].numpy()
        out = np.empty((1, height, width), np.uint8)
        options = {"window": (top, left), "flip_x": flip_x, "flip_y": flip_y, "filter": NEAREST}
        render_image(in_some_layout(random, pixels), out, box, size, **options)
        window = resized[top : top + height, left : left + width]
        assert np.array_equal(out[0], window[:: 1 - 2 * flip_y, :: 1 - 2 * flip_x])


@pytest.mark.parametrize("mode", MODES)
def test_an_exact_resize_is_pillows_in_every_mode_and_at_any_shrink(kernels, mode):
    random = np.random.default_rng(1)
    resampling = Image.Resampling[mode.removesuffix("-exact").upper()]
    for shape, size in [
        ((375, 500), (256, 341)),
        ((700, 300), (256, 109)),
        ((700, 900), (37, 48)),
        ((3, 20000), (5, 1)),
        ((9000, 7), (3, 5)),
        ((600, 6), (30, 5)),
        ((1, 1), (40, 70)),
    ]:
        pixels = noise(random, *shape)
        assert np.array_equal(
            resize_exactly(pixels, size, mode), to_pil(pixels).resize(size[::-1], resampling)
        )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fits", [True, False], ids=["formula", "one value off the formula"])
def test_floats_are_the_tables_rounded_as_torch_rounds_them(kernels, dtype, channels_last, fits):
    random = np.random.default_rng(2)
    for count, height, width, channels in [(3, 9, 45, 3), (2, 40, 7, 1), (8, 224, 224, 3)]:
        images = random.integers(0, 256, (count, height, width, channels), np.uint8)
        gain, mean = np.float32([[0.0171, 3e-7, 300.0], [123, 66.6, 0]])[:, :channels]
        values = (np.arange(256, dtype=np.float32) - mean[:, None]) * gain[:, None]
        values[-1, 77] += 0 if fits else 1000
        floats = Floats((), (), table_of(values, 1, mean, gain))
        expected = torch.from_numpy(values[range(channels), images]).to(dtype)
        expected = expected if channels_last else expected.permute(0, 3, 1, 2)
        batch = torch.empty(expected.shape, dtype=dtype)
        out = batch.view(torch.uint16).numpy() if dtype == torch.bfloat16 else batch.numpy()
        rows = whole_rows(count, height, width, channels)
        assert render(rows, [images], out, channels_last=channels_last, floats=floats) == {}
        assert torch.equal(batch, expected)


def test_one_table_mixes_sources_and_formats_and_reports_the_broken(kernels):
    pixels = scene(np.random.default_rng(3), 40, 56)
    jpeg = encoded(pixels)
    files = [
        jpeg,
        encoded(pixels, progressive=True),
        encoded(pixels, "PNG"),
        jpeg[:-200],
        encoded(pixels[1:]),
    ]
    rows = whole_rows(6, 40, 56)
    rows["source"][1:], rows["slot"] = 1, [5, 4, 3, 2, 1, 0]
    rows["nbytes"][1:] = [len(file) for file in files]
    rows["offset"][1:] = np.cumsum(rows["nbytes"])[:-1]
    out = np.zeros((7, 40, 56, 3), np.uint8)
    failures = render(rows, [pixels.tobytes(), np.concatenate(files)], out, channels_last=True)
    assert list(failures) == [4, 5] and all(isinstance(error, DecodeError) for error in failures.values())
    assert np.array_equal(out[5:1:-1], [pixels, *map(decoded, files[:3])])
    assert not out[6].any()


@pytest.mark.parametrize(
    "field, values",
    [
        ("source", [-1, 1]),
        ("slot", [-1, 2]),
        ("offset", [-1, 145, 2**63 - 1]),
        ("nbytes", [-1, 145, 2**63 - 1]),
        ("height", [0, 7, 2**62]),
        ("width", [0, 9, 2**62]),
        ("stride", [-24, 25, 2**62]),
        ("pixel_stride", [-3, 4, 2**62]),
        ("channel_stride", [-1, 2, 2**63 - 1]),
        ("top", [-1, 1, 2**63 - 1]),
        ("left", [-1, 1]),
        ("box_height", [0, 7]),
        ("box_width", [-1, 9, 2**63 - 1]),
        ("resized_height", [0, 2**32 + 1]),
        ("resized_width", [-1, 2**24 + 1]),
        ("window_top", [2**31, -(2**63)]),
        ("window_left", [-(2**31)]),
        ("filter", [-1, 3]),
        ("fill", [-1, 256]),
    ],
)
def test_a_row_that_reaches_outside_is_refused(kernels, field, values):
    for value in values:
        rows = whole_rows(2, 6, 8)
        rows[field][1] = value
        with pytest.raises(ValueError, match="cannot render row 1"):
            render(rows, [bytes(2 * 6 * 8 * 3)], np.empty((2, 3, 6, 8), np.uint8))


def test_an_unusable_batch_is_refused(compiled):
    rows, sources, floats = whole_rows(1, 6, 8), [bytes(144)], np.empty((1, 3, 6, 8), np.float32)
    read_only = np.frombuffer(bytes(144), np.uint8).reshape(1, 3, 6, 8)
    for out in (floats.astype(np.float64), floats[:, :2], floats[..., ::2], floats[0, 0], read_only):
        with pytest.raises(ValueError):
            render(rows, sources, out)
    for table in (None, Floats((), (), table_of([range(256)]))):
        with pytest.raises(ValueError, match="for each channel"):
            render(rows, sources, floats, floats=table)


def test_other_threads_run_during_a_call(compiled):
    """With the GIL held, this thread could never see the first image written and the last one not."""
    rows, out = whole_rows(3000, 200, 200), np.zeros((2, 3, 100, 100), np.uint8)
    rows["offset"] = rows["slot"] = 0
    rows["slot"][-1], rows["resized_height"], rows["resized_width"] = 1, 100, 100
    thread = threading.Thread(target=render, args=(rows, [b"\xff" * 120000], out))
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(tuple(out[:, 0, 0, 0].tolist()))
    assert (255, 0) in seen
