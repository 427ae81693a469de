"""Any use of a lazy image gives Pillow's own result or error."""

import copy
import io
import pickle
import random
import warnings
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps, PngImagePlugin
from support.faults import count
from support.pictures import scene, to_pil
from support.served import outcomes, served

from onecopy.readers.libraries import PATCHES

ROUNDS = count(quick=48, full=1500)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def make_files():
    photo = to_pil(scene(np.random.default_rng(0), 96, 130))
    exif = Image.Exif()
    exif[274], exif[271] = 6, "A camera"
    text = PngImagePlugin.PngInfo()
    text.add_text("made", "today")
    png = saved(photo, "PNG", pnginfo=text)
    start = png.index(b"tEXt") - 4
    chunk = png[start : start + 22]
    frames = lambda: {"save_all": True, "append_images": [photo.rotate(90)]}  # noqa: E731
    jpeg, deep = saved(photo, "JPEG", quality=95), np.asarray(photo.convert("L")).astype(np.uint16) * 200
    return {
        "plain.jpg": jpeg,
        "turned.jpg": saved(photo, "JPEG", exif=exif, dpi=(72, 72), comment="hello"),
        "gray.jpg": saved(photo.convert("L"), "JPEG", quality=98),
        "progressive.jpg": saved(photo, "JPEG", progressive=True),
        "cmyk.jpg": saved(photo.convert("CMYK"), "JPEG"),
        "two.jpg": saved(photo, "MPO", **frames()),
        "cut.jpg": jpeg[: len(jpeg) // 2],
        "no_header.jpg": jpeg[:40],
        "text.jpg": b"no image",
        "really_png.jpg": png,
        "text_last.png": png[:-12].replace(chunk, b"") + chunk + png[-12:],
        "cut.png": png[:-900],
        "turned.png": saved(photo, "PNG", exif=exif),
        "palette.png": saved(photo.quantize(9), "PNG"),
        "clear.png": saved(photo.quantize(9), "PNG", transparency=2),
        "shades.png": saved(photo.quantize(9), "PNG", transparency=bytes(range(0, 90, 10))),
        "clear_rgb.png": saved(photo, "PNG", transparency=(0, 0, 0)),
        "alpha.png": saved(Image.merge("RGBA", [*photo.split(), photo.convert("L")]), "PNG"),
        "gray_alpha.png": saved(photo.convert("LA"), "PNG"),
        "bits.png": saved(photo.convert("1"), "PNG"),
        "deep.png": saved(Image.fromarray(deep), "PNG"),
        "frames.png": saved(photo, "PNG", **frames()),
        "frames.gif": saved(photo, "GIF", **frames()),
        "plain.webp": saved(photo, "WEBP", exif=exif),
        "plain.bmp": saved(photo, "BMP"),
        "plain.ppm": saved(photo, "PPM"),
        "plain.tif": saved(photo, "TIFF"),
        "turned.tif": saved(photo, "TIFF", exif=exif),
        "packed.tif": saved(photo.convert("F"), "TIFF", compression="tiff_lzw"),
        "pages.tif": saved(photo, "TIFF", **frames()),
    }


FILES = make_files()


def set_pixel(image):
    pixels = image.load()
    pixels[1, 1] = pixels[20, 20]


def load_for_nothing(image):
    image.load()


def leave(image):
    with image:
        pass


USES = [
    *[lambda image: image.convert("RGB")] * 8,
    *[lambda image: image.resize((40, 30), Image.LANCZOS)] * 6,
    *[np.array] * 2,
    *[load_for_nothing] * 2,
    lambda image: image.convert("L"),
    lambda image: image.convert(mode="RGBA"),
    lambda image: image.convert("P"),
    lambda image: image.convert(),
    lambda image: image.convert("nonsense"),
    lambda image: image.resize([40, 30]),
    lambda image: image.resize(size=(150, 31), resample=2),
    lambda image: image.resize((9, 9), Image.NEAREST),
    lambda image: image.resize(image.size),
    lambda image: image.resize((20, 20), box=(1, 1, 9, 9)),
    lambda image: image.resize((20, 20), reducing_gap=1.5),
    lambda image: image.resize((0, 3)),
    lambda image: image.resize((3.0, 3)),
    lambda image: image.resize((3, 3), 77),
    lambda image: image.copy(),
    lambda image: image.crop((3, 2, 25, 24)),
    lambda image: image.thumbnail((30, 30)),
    lambda image: image.transpose(Image.ROTATE_90),
    lambda image: image.filter(ImageFilter.SHARPEN),
    lambda image: image.draft("L", (40, 30)),
    lambda image: image.seek(0),
    lambda image: image.seek(1),
    lambda image: image.tell(),
    lambda image: image.verify(),
    lambda image: image.close(),
    lambda image: (image.format, image.get_format_mimetype(), image.filename),
    lambda image: (getattr(image, "n_frames", None), hasattr(image, "shape"), image.readonly),
    lambda image: (image.quantization, image.applist),
    lambda image: image.text,
    lambda image: image.tile,
    lambda image: image.fp is None,
    lambda image: image.nothing,
    lambda image: dict(image.info),
    lambda image: image.info.update(transparency=1),
    lambda image: image.info.pop("transparency", None),
    lambda image: dict(image.getexif()),
    lambda image: image.getpalette(),
    lambda image: image.palette and image.palette.tobytes(),
    lambda image: image.putpalette(bytes(range(255, 15, -1))),
    lambda image: image.putalpha(9),
    lambda image: image.paste(1, (0, 0, 9, 9)),
    lambda image: ImageDraw.Draw(image).line((0, 0, 20, 20), fill="white"),
    lambda image: image.getpixel((5, 5)),
    lambda image: image == image.copy(),
    lambda image: saved(image, "PNG"),
    lambda image: saved(image, "JPEG", quality="keep"),
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: ImageOps.exif_transpose(image, in_place=True),
    ImageOps.exif_transpose,
    copy.copy,
    copy.deepcopy,
    set_pixel,
    leave,
]


def outcome(function, *arguments):
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error), None
    if isinstance(result, Image.Image):
        return (type(result), result.size, result.mode, dict(result.info)), result
    if type(result) is np.ndarray:  # NumPy takes an image that raises AttributeError for a plain object.
        return (result.shape, result.dtype, result.dtype.hasobject or result.tobytes()), None
    return result, None


def play(path, seed):
    """Open a file in some way, use it and what comes of it at random, and list all that can be seen."""
    draw, seen = random.Random(seed), []
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        way = draw.choice(["text", "text", "path", "file", "closed", "bytes"])
        source = {"text": str(path), "path": path, "bytes": io.BytesIO(FILES[path.name])}.get(way)
        source = source or stack.enter_context(open(path, "rb"))
        result, image = outcome(Image.open, source)
        seen.append(result)
        if way == "closed":
            source.close()
        images = [image] if image else []
        for _ in range(draw.randrange(7) if image else 0):
            place, use = draw.choice([-1, draw.randrange(len(images))]), draw.randrange(len(USES))
            result, image = outcome(USES[use], images[place])
            seen.append((way, place, use, result))
            images += [image] if image else []
        for image in images[::-1][: draw.choice([1, 9])]:
            seen += [
                outcome(look, image)[0] for look in (np.array, Image.Image.getpalette, lambda each: each)
            ]
    return seen


@pytest.mark.parametrize("file", FILES)
def test_random_uses_give_what_pillow_gives(files, tmp_path, file):
    hits = 0
    for seed in range(ROUNDS):
        if not seed % 2:  # One begins with a miss, and leaves its form for the next.
            (path := tmp_path / str(seed) / file).parent.mkdir()
            path.write_bytes(FILES[file])
        expected = play(path, f"{file} {seed}")
        for _ in range(3):
            with served(files, samples=10**15 if seed % 5 == 2 else 1) as reading:
                seen = play(path, f"{file} {seed}")
            assert seen == expected, [
                step[:3] for step in seen if type(step) is tuple and type(step[0]) is str
            ]
            hits += outcomes(reading, "hit")[0]
    assert hits > ROUNDS or file in ("text.jpg", "no_header.jpg")


def test_a_missing_or_empty_file_or_a_folder_gives_pillows_error(files, tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("no image")
    for path in *tmp_path.iterdir(), tmp_path / "missing.jpg", tmp_path, "", "a\0b":
        with pytest.raises((OSError, ValueError)) as expected:
            Image.open(path)
        with served(files), pytest.raises(expected.type) as error:
            Image.open(path)
        assert (str(error.value), error.value.__context__) == (str(expected.value), None)


def test_a_huge_image_warns_or_fails_even_if_it_is_stored(files, tmp_path, monkeypatch):
    (path := tmp_path / "a.jpg").write_bytes(FILES["plain.jpg"])
    with served(files):
        np.array(Image.open(path))
    with served(files):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
        with pytest.warns(Image.DecompressionBombWarning):
            Image.open(path)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        with pytest.raises(Image.DecompressionBombError):
            Image.open(path)


def test_a_cut_file_loads_only_while_pillow_is_told_to_take_it(files, tmp_path, monkeypatch):
    (path := tmp_path / "a.jpg").write_bytes(FILES["cut.jpg"])

    def read(at_open, at_load):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", at_open)
        image = Image.open(path)
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", at_load)
        return outcome(lambda: np.array(image.convert("RGB")))[0]

    settings = [(False, True), (False, False), (True, True), (True, False), (False, False), (True, True)]
    expected = [read(*each) for each in settings]
    assert expected[1] is OSError
    with served(files):
        assert [read(*each) for each in settings] == expected


@pytest.mark.parametrize("file", ["plain.jpg", "plain.webp", "palette.png"])
def test_lazy_images_outlive_their_cache_and_the_hooks(files, tmp_path, file):
    (path := tmp_path / file).write_bytes(FILES[file])
    seen = []
    for context in nullcontext(), served(files), served(files):
        with context:
            seen.append([Image.open(path), Image.open(path).convert("RGB").resize((9, 9))])
    files.close()
    PATCHES.release()
    try:
        assert "__getattr__" not in vars(Image.Image)
        assert len({tuple(outcome(np.array, image)[0] for image in images) for images in seen}) == 1
    finally:
        PATCHES.hold()
