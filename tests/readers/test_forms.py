"""Each image's file keeps one form, which spares the second epoch the storage and never changes a result."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.pictures import scene, to_pil
from support.served import opened_in, outcomes, served
from torchvision import transforms as T
from torchvision.datasets.folder import default_loader

import onecopy
from onecopy.memory.segments.placement import Placement
from onecopy.readers.file_cache import FileCache
from onecopy.readers.reading import Reading
from onecopy.samples import PENDING
from onecopy.transforms.everywhere import QuietFusing

COUNT = 24


def make_photos(folder, suffix="jpg"):
    folder.mkdir()
    draw = np.random.default_rng(0)
    for number in range(COUNT):
        to_pil(scene(draw, 150 + 3 * number, 300 - 5 * number)).save(
            folder / f"{number}.{suffix}", quality=95
        )
    return sorted(folder.iterdir())


@pytest.fixture
def paths(tmp_path):
    return make_photos(tmp_path / "photos")


def epoch(read, paths, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    return [np.asarray(read(path)) for path in paths]


def check_epochs(files, reads, paths, expected_reads=None, samples=None):
    """Run an epoch of each read, and return the last one's counts and the files that each has opened."""
    opened = []
    for seed, (read, plain) in enumerate(zip(reads, expected_reads or reads)):
        expected = epoch(plain, paths, seed)
        with opened_in(paths[0].parent) as names, served(files, samples) as reading:
            results = epoch(read, paths, seed)
        assert all(map(np.array_equal, results, expected))
        opened.append(len(set(names)))
    return reading, opened


def composed(*steps):
    plain = T.Compose([*steps, T.PILToTensor()])
    fused = onecopy.fuse(plain)
    return (lambda path: fused(default_loader(path))), (lambda path: plain(default_loader(path)))


def thumbnail(path):
    return Image.open(path).convert("RGB").resize((32, 32), Image.LANCZOS)


def in_a_block(path):
    with open(path, "rb") as file, Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("RGB").resize((32, 32))


def from_bytes(path):
    image = Image.open(io.BytesIO(path.read_bytes()))
    image.load()
    image.getexif()
    return image.convert("RGB").resize((32, 32))


def file_bytes(paths):
    return sum(path.stat().st_size for path in paths)


def test_a_crop_keeps_the_jpeg(files, paths):
    fused, plain = composed(T.RandomResizedCrop(64), T.RandomHorizontalFlip())
    reading, opened = check_epochs(files, [fused] * 2, paths, [plain] * 2)
    assert opened == [COUNT, 0]
    assert outcomes(reading, "hit", "cropped") == [COUNT, COUNT]
    assert file_bytes(paths) < files.nbytes < 1.2 * file_bytes(paths)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("way", ["own code", "bilinear", "lanczos", "nearest"])
def test_a_leading_resize_is_kept_in_place_of_the_file(files, tmp_path, suffix, way):
    paths, reads = make_photos(tmp_path / "photos", suffix), (thumbnail, thumbnail)
    if way != "own code":
        reads = composed(T.Resize(24, T.InterpolationMode(way)), T.RandomCrop(20))
    reading, opened = check_epochs(files, [reads[0]] * 2, paths, [reads[1]] * 2)
    assert opened == [COUNT, 0]
    assert outcomes(reading, "hit", "resized") == [COUNT, COUNT]
    assert files.count() == COUNT
    assert files.nbytes < COUNT * 6000


@pytest.mark.parametrize("read", [in_a_block, from_bytes])
def test_the_usual_ways_to_open_an_image_keep_it_lazy(files, paths, read):
    reading, _ = check_epochs(files, [read] * 2, paths)
    assert outcomes(reading, "hit", "resized") == [COUNT, COUNT]


def test_of_bytes_only_the_index_is_kept_for_a_crop(files, paths):
    plain = T.Compose([T.RandomResizedCrop(64), T.PILToTensor()])
    reads = [
        [lambda path, step=step: step(Image.open(io.BytesIO(path.read_bytes())))] * 2
        for step in (onecopy.fuse(plain), plain)
    ]
    reading, _ = check_epochs(files, reads[0], paths, reads[1])
    assert outcomes(reading, "hit", "cropped") == [COUNT, COUNT]
    assert files.nbytes < 0.2 * file_bytes(paths)


def test_sizes_that_are_drawn_leave_the_second_epoch_no_file_to_read(files, paths):
    def read(path):
        return Image.open(path).resize((random.randrange(20, 90), random.randrange(20, 90)))

    assert check_epochs(files, [read] * 3, paths)[1] == [COUNT, 0, 0]


def test_sizes_by_buckets_are_kept_once_they_have_come_twice(files, paths):
    def read(path):
        return Image.open(path).resize([(20, 30), (40, 25), (33, 33)][int(path.stem) % 3])

    reading, opened = check_epochs(files, [read] * 2, paths)
    assert (opened, outcomes(reading, "resized")) == ([COUNT, 0], [COUNT])


def test_a_second_kind_of_use_leaves_one_form_that_serves_both(files, paths):
    fused, plain = composed(T.RandomResizedCrop(64))
    _, opened = check_epochs(files, [thumbnail, fused] * 2, paths, [thumbnail, plain] * 2)
    assert opened[1] and opened[2:] == [0, 0]
    assert files.count() == COUNT
    assert files.nbytes < 1.2 * file_bytes(paths)


def test_a_new_recipe_gets_its_own_form_by_its_third_epoch(files, paths):
    (fused, plain), smaller = (
        composed(T.RandomResizedCrop(64)),
        lambda path: Image.open(path).resize((20, 20)),
    )
    check_epochs(files, [fused], paths, [plain])
    for read, first_reads in (thumbnail, 0), (smaller, COUNT):
        reading, opened = check_epochs(files, [read] * 3, paths)
        assert (opened, outcomes(reading, "resized")) == ([first_reads, 0, 0], [COUNT])
        assert files.nbytes < COUNT * 6000


def test_two_resizes_of_each_image_read_it_once(files, paths):
    def read(path):
        image = Image.open(path)
        return np.concatenate([np.ravel(image.resize((side, side))) for side in (40, 10)])

    assert check_epochs(files, [read] * 4, paths)[1] == [COUNT, 0, 0, 0]


def test_a_file_of_which_only_the_size_is_asked_is_kept_too(files, paths):
    def size(path):
        return Image.open(path).size

    reading, opened = check_epochs(files, [size, size, thumbnail, thumbnail], paths)
    assert (opened, outcomes(reading, "resized")) == ([COUNT, 0, 0, 0], [COUNT])


@pytest.mark.parametrize(("samples", "is_decoded"), [(COUNT, True), (10**12, False)])
def test_all_pixels_are_kept_only_if_the_dataset_fits_so(files, paths, samples, is_decoded):
    assert check_epochs(files, [Image.open] * 2, paths, samples=samples)[1] == [COUNT, 0]
    assert (files.nbytes > 2 * file_bytes(paths)) == is_decoded


def test_a_small_image_that_the_user_keeps_holds_no_large_one(files, paths):
    with served(files) as reading:
        kept = [thumbnail(path) for path in paths]
    assert PENDING in vars(kept[-1])
    assert reading.images == []


def test_an_image_that_the_user_keeps_needs_its_file_no_more_and_is_decoded_once(files, paths):
    expected = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    check_epochs(files, [thumbnail] * 2, paths)
    with served(files) as reading:
        kept = [Image.open(path).convert("RGB") for path in paths]
        assert [image.resize((32, 32), Image.LANCZOS) for image in kept]
    with reading.serving():
        pass
    for path in paths:
        path.write_bytes(b"something else")
    with reading.serving():
        for size in 9, 10, 11:
            assert [image.resize((size, size)) for image in kept]
    assert outcomes(reading, "decoded", "resized anew") == [COUNT, 0]
    assert all(map(np.array_equal, kept, expected))


def test_a_file_that_changes_under_its_image_never_gives_other_pixels(files, paths):
    expected = np.asarray(Image.open(paths[-1]))
    with served(files):
        assert [thumbnail(path) for path in paths[:-2]]
        missed = Image.open(paths[-1]).convert("RGB")
        missed.resize((32, 32), Image.LANCZOS)
        thumbnail(paths[-2])
        hit = Image.open(paths[-2]).convert("RGB")
        for path in paths[-2:]:
            path.write_bytes(paths[0].read_bytes())
        assert np.array_equal(missed, expected)
        with pytest.raises(OSError, match="changed while its image was in use"):
            np.array(hit)


def test_a_generators_last_image_leaves_its_form_alone(files, paths):
    def thumbnails():
        for path in paths:
            image = Image.open(path).convert("RGB")
            yield image.resize((32, 32))

    for _ in range(2):
        reading, images = Reading(files), thumbnails()
        with opened_in(paths[0].parent) as names:
            for _ in paths:
                with reading.serving():
                    next(images)
    assert (names, outcomes(reading, "resized")) == ([], [COUNT])


def test_several_files_for_each_sample_count_in_what_fits(files, paths, name):
    pixel_bytes = sum(np.asarray(Image.open(path)).nbytes for path in paths)
    small = FileCache(f"{name}-small", Placement.of(max_bytes=int(0.8 * pixel_bytes)))
    for _ in range(2):
        with opened_in(paths[0].parent) as names, served(small, samples=3) as reading:
            for clip in range(3):
                assert [np.array(Image.open(path)) for path in paths[clip::3]]
                reading.samples_begun += 1
    assert names == []


def test_what_an_augmentation_has_compressed_is_not_stored(files):
    with served(files):
        for quality in range(10, 30):
            Image.new("RGB", (40, 40), "red").save(file := io.BytesIO(), "JPEG", quality=quality)
            np.array(Image.open(file))
    assert files.count() == 0


def test_a_full_cache_leaves_the_rest_to_pillow(files, paths, name):
    small = FileCache(f"{name}-small", Placement.of(max_bytes=file_bytes(paths) // 2))
    with pytest.warns(onecopy.OnecopyWarning, match="is full") as warned:
        reading, _ = check_epochs(small, [Image.open] * 2, paths, samples=COUNT)
    assert len(warned) == 1
    assert all(outcomes(reading, "hit", "unstored"))


def test_a_compose_of_a_crop_alone_is_fused_where_it_spares_decoding(files, paths):
    crop = T.Compose([T.RandomCrop(32), T.RandomHorizontalFlip()])

    def read(path):
        with QuietFusing().in_place():
            return crop(default_loader(path))

    reading, _ = check_epochs(files, [read] * 2, paths, [lambda path: crop(default_loader(path))] * 2)
    assert reading.tally.counts["cropped", "Image.open"] == COUNT


def test_a_resize_after_the_step_to_a_tensor_is_not_pillows(files, paths):
    plain = T.Compose([T.PILToTensor(), T.Resize(41, T.InterpolationMode.NEAREST)])
    reads = [lambda path, steps=steps: steps(default_loader(path)) for steps in (onecopy.fuse(plain), plain)]
    check_epochs(files, reads[:1] * 2, paths, reads[1:] * 2)
