"""Whole and partial JPEG decodes against Pillow's, on each set of kernels."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from support.pictures import decoded, encoded, noise, random_box, scene

from onecopy.datasets.images.image_store import ImageStore
from onecopy.transforms.imaging import extension, jpeg, render
from onecopy.transforms.imaging.decode import DecodeError, Jpeg, check_whole, open_rgb, read_info
from onecopy.transforms.imaging.resize import resize_exactly
from onecopy.transforms.imaging.table import Box


def crop(image, box):
    """Cut a box out of pixels, or decode that much of a JPEG."""
    top, left, height, width = box
    if not isinstance(image, Jpeg):
        return image[top : top + height, left : left + width]
    pixels = np.empty((height, width, 3), np.uint8)
    render.render_frame(image, pixels, (*box, height, width, *[0] * 10), channels_last=True)
    return pixels


def with_index(data):
    return np.concatenate([np.frombuffer(part, np.uint8) for part in jpeg.indexed(data)])


def decode_rgb(data):
    """Return a file's pixels and `info`, as a cache of pixels gets them."""
    return ImageStore.of("pixels", None, "bilinear")._decode_and_resize(data)


def common_jpeg(random, height, width):
    """Any kind of JPEG that the extension decodes itself."""
    pixels = (scene if random.random() < 0.7 else noise)(random, height, width)
    sampling = random.choice(["444", "422", "420", "440"])
    options = {
        cv2.IMWRITE_JPEG_QUALITY: random.choice([10, 60, 90, 100]),
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}"),
        cv2.IMWRITE_JPEG_OPTIMIZE: random.integers(2),
        cv2.IMWRITE_JPEG_RST_INTERVAL: random.choice([0, 0, 1, 7]),
    }
    pixels = pixels if random.random() < 0.85 else pixels[:, :, 0]
    return cv2.imencode(".jpg", pixels, [int(number) for pair in options.items() for number in pair])[
        1
    ].ravel()


def test_any_crop_has_the_pixels_of_a_whole_decode(kernels, monkeypatch):
    if kernels != "library":
        monkeypatch.delattr(render, "decode_with_library")  # The extension must do it all.
    random = np.random.default_rng(0)
    for _ in range(150):
        height, width = int(random.integers(1, random.choice([20, 200]))), int(random.integers(5, 200))
        data = common_jpeg(random, height, width)
        whole = decoded(data)
        for image in (Jpeg.parse(data), Jpeg.parse(with_index(data))):
            for box in [(0, 0, height, width), *(random_box(random, height, width) for _ in range(4))]:
                assert np.array_equal(crop(image, Box(*box)), crop(whole, Box(*box)))


def test_the_smallest_images_are_decoded(kernels):
    random = np.random.default_rng(1)
    for height, width in [(height, width) for height in range(1, 6) for width in range(1, 8)] * 4:
        data = common_jpeg(random, height, width)
        assert np.array_equal(Jpeg.parse(data).decode(), decoded(data))


def test_a_crop_reads_only_its_own_blocks(compiled):
    data = encoded(noise(np.random.default_rng(2), 256, 256), quality=90)
    payload = with_index(data)
    payload[-len(data) * 9 // 10 : -len(data) * 4 // 10] = 0xFF
    box = Box(200, 100, 40, 60)
    assert np.array_equal(crop(Jpeg.parse(payload), box), crop(decoded(data), box))


def test_an_index_adds_less_than_a_tenth_and_keeps_the_file(compiled, monkeypatch):
    random = np.random.default_rng(3)
    files = [common_jpeg(random, side, side) for side in (8, 32, 100, 300) * 8]
    payloads = list(map(with_index, files))
    assert all(len(payload) < 1.1 * len(file) for payload, file in zip(payloads, files))
    assert all(len(payload) > len(file) for payload, file in zip(payloads[3::4], files[3::4]))
    monkeypatch.setattr(extension, "kernels", None)  # Another job on the machine may have no extension.
    for payload, file in zip(payloads, files):
        assert np.array_equal(jpeg.file_of(payload), file)
        assert np.array_equal(Jpeg.parse(payload).decode(), open_rgb(payload))


@pytest.mark.parametrize(
    "options",
    [
        {"progressive": True},
        {"mode": "CMYK"},
        {"keep_rgb": True},
        {"qtables": [[300] * 64] * 2},
        {"format": "PNG", "mode": "P"},
        {"format": "WEBP"},
    ],
    ids=str,
)
def test_other_files_get_no_index_and_pillows_pixels(kernels, options):
    data = encoded(scene(np.random.default_rng(4), 90, 120), **options)
    assert len(jpeg.indexed(data)) == 1
    assert np.array_equal(decode_rgb(data)[0], decoded(data))


def test_a_decode_and_resize_is_pillows_with_its_info(kernels):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(scene(np.random.default_rng(5), 375, 500), exif=exif, dpi=(300, 300), comment="a comment")
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    pixels, info = decode_rgb(with_index(data))
    assert np.array_equal(pixels, expected) and info == expected.info
    resized = expected.resize((341, 256), Image.Resampling.BICUBIC)
    assert np.array_equal(resize_exactly(Jpeg.parse(data), (256, 341), "bicubic"), resized)


def test_the_sizes_of_a_batch(kernels):
    pixels = scene(np.random.default_rng(6), 70, 90)
    files = [with_index(encoded(pixels)), encoded(pixels[5:], progressive=True), encoded(pixels, "PNG")]
    lengths = np.array([*map(len, files), -1])
    found = jpeg.sizes(np.concatenate(files), np.cumsum(lengths) - lengths, lengths)
    assert found.tolist() == [[70, 90], [65, 90], [0, 0], [0, 0]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_damaged_file_gives_pillows_pixels_or_pillows_refusal(kernels):
    random = np.random.default_rng(7)
    refusals = 0
    for _ in range(600):
        data = common_jpeg(random, 40, 56)
        at = random.integers(2, len(data) - 2)
        match random.integers(3):
            case 0:
                data[at] ^= 1 << random.integers(8)
            case 1:
                data[at : at + 2] = 0xFF, random.integers(0xC0, 0x100)
            case 2:
                data = np.delete(data, slice(at, at + random.choice([1, 9, 10000])))
        payload = with_index(data)
        parsed = Jpeg.parse(payload)
        try:
            expected = np.asarray(open_rgb(data))
        except DecodeError:
            refusals += 1
            with pytest.raises(DecodeError):
                decode_rgb(payload)
            if parsed:
                with pytest.raises(DecodeError):
                    read_info(payload)
                    parsed.decode()
        else:
            assert np.array_equal(decode_rgb(payload)[0], expected)
            assert not parsed or np.array_equal(parsed.decode(), expected)
    assert 100 < refusals < 500


def test_a_cut_file_is_not_whole(kernels):
    data = encoded(scene(np.random.default_rng(8), 70, 90))
    check_whole(with_index(data))
    with pytest.raises(DecodeError, match="truncated"):
        check_whole(data[:-300])
