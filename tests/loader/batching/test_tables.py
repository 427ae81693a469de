import numpy as np
import pytest
import torch
from support import Values, make_folder, photo
from support.batches import assert_like_stock, assert_same
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from onecopy import ImageFolder, Loader, SampleError, cache, warm
from onecopy.loader.batching.on_threads import ThreadedBatches
from onecopy.loader.batching.tables.drawing import Tables
from onecopy.transforms.imaging import extension

NORMALIZE = v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.25, 0.3])
JITTER = v2.ColorJitter(0.4, 0.4, 0.4, 0.1)
RECIPES = {
    "imagenet": [v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor(), NORMALIZE],
    "cifar": [v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip(), v1.PILToTensor()],
    "validation": [v2.Resize(40), v2.CenterCrop(32), v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)],
    "colours": [v1.RandomResizedCrop(24), v1.RandomApply([JITTER]), v1.Grayscale(), v1.ToTensor()],
    "policy": [
        v2.RandomResizedCrop(24),
        v2.TrivialAugmentWide(),
        v1.ToTensor(),
        v1.RandomErasing(value="random"),
    ],
}
CENTER = v1.Compose([v1.CenterCrop(32), v1.ToTensor()])


@pytest.fixture
def photos(tmp_path):
    return make_folder(tmp_path / "photos", 3, 16)


@pytest.fixture
def by_tables(monkeypatch):
    """For each batch, whether it went through tables."""
    seen = []

    def noting(method, verdict):
        return lambda *arguments: (seen.append(verdict), method(*arguments))[1]

    monkeypatch.setattr(ThreadedBatches, "_from_table", noting(ThreadedBatches._from_table, True))
    monkeypatch.setattr(ThreadedBatches, "_one_by_one", noting(ThreadedBatches._one_by_one, False))
    return seen


def one_by_one(dataset, batch_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tables, "of", lambda *_: None)
        return list(Loader(dataset, batch_size, seed=3))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("options", [{}, {"size": 50}, {"size": 50, "store": "jpeg"}])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_tables_give_what_reading_each_sample_gives(photos, recipe, options, memory_format, by_tables):
    dataset = ImageFolder(photos, v1.Compose(RECIPES[recipe]), **options)
    warm(dataset, progress=False)
    batches = list(Loader(dataset, 16, seed=3, num_workers=2, memory_format=memory_format))
    assert by_tables == [True] * 3
    assert_same(batches, one_by_one(dataset, 16), exact=True)


@pytest.mark.parametrize("chance", [lambda p: v2.RandomApply([JITTER], p), v1.RandomGrayscale])
def test_a_chance_may_be_a_tensor(photos, chance):
    dataset = ImageFolder(photos, v1.Compose([chance(torch.tensor(0.5)), CENTER]))
    warm(dataset, progress=False)
    batches = list(Loader(dataset, 16, seed=3))
    dataset.transform = v1.Compose([chance(0.5), CENTER])
    assert_same(batches, list(Loader(dataset, 16, seed=3)), exact=True)


def test_a_bad_setting_raises_what_it_does_for_one_sample(photos):
    dataset = ImageFolder(photos, v1.Compose([CENTER, v1.RandomErasing(1, ratio=(1, np.inf))]))
    warm(dataset, progress=False)
    with pytest.raises(OverflowError):
        list(Loader(dataset, 16))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_erasing_may_write_what_is_not_finite(photos, value):
    dataset = ImageFolder(photos, v1.Compose([CENTER, v1.RandomErasing(1, value=value)]))
    warm(dataset, progress=False)
    images, _ = next(iter(Loader(dataset, 16, num_workers=0)))
    assert not images.isfinite().flatten(1).all(1).any()


def test_a_table_without_patches_sets_up_no_noise(photos, by_tables, monkeypatch):
    monkeypatch.setattr("onecopy.transforms.imaging.render.normal_quantiles", None)
    dataset = ImageFolder(photos, v1.Compose(RECIPES["colours"]))
    warm(dataset, progress=False)
    assert len(list(Loader(dataset, 16))) == 3 and by_tables == [True] * 3


SAMPLES = {
    "pil": lambda i: (photo(i, 40, 40), i % 3),
    "gray": lambda i: (photo(i, 40, 36).convert("L"), i % 3, f"name {i}"),
    "ragged": lambda i: (photo(i, 40 + i, 40), np.int64(i)),
    "tensor label": lambda i: (photo(i, 40, 40), torch.tensor(i), np.array([i, 0.5])),
    "tensor": lambda i: (v1.PILToTensor()(photo(i, 40, 44)), i),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_images_of_any_cached_dataset_go_through_tables(kind, name, by_tables):
    steps = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), v2.ToImage()])
    dataset = cache(Values([SAMPLES[kind](i) for i in range(32)]), name, transform=steps, thread_safe=True)
    warm(dataset, progress=False)
    batches = list(Loader(dataset, 16, seed=3))
    assert by_tables == [True] * 2
    assert_same(batches, one_by_one(dataset, 16), exact=True)


class Segmentation(data.Dataset):
    def __init__(self, transforms, shape="pair"):
        self.transforms, self.shape = transforms, shape

    def __len__(self):
        return 32

    def __getitem__(self, index):
        image = photo(index, 70 + 3 * index, 90 - index)
        mask = torch.from_numpy(np.array(image)[:, :, 0].copy())
        mask = {"deep": mask[None], "long": mask.long()}.get(self.shape, mask)
        if self.shape == "no mask":
            return {"name": f"{index}.jpg", "image": self.transforms(image), "label": index % 3}
        image, mask = self.transforms(image, tv_tensors.Mask(mask))
        if self.shape == "dict":
            return {"id": torch.tensor(index), "targets": {"mask": mask}, "image": image}
        return (mask, index, image) if self.shape == "swapped" else (image, mask)


def to_dtype(mask):
    return v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: mask}, scale=True)


IGNORED = {tv_tensors.Mask: 255, "others": (10, 20, 30)}
CROP_AND_FLIPS = [v2.RandomResizedCrop(72), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.ToImage()]
PADDED = [v2.RandomHorizontalFlip(), v2.RandomCrop(80, pad_if_needed=True, fill=IGNORED), v2.ToImage()]
# The steps, the shape of a sample, and whether a table can hold it.
WITH_MASKS = {
    **{shape: (CROP_AND_FLIPS, shape, True) for shape in ("pair", "deep", "dict", "swapped", "no mask")},
    "padded": ([*PADDED, to_dtype(torch.int64), v2.Normalize([0.5], [0.2]), v2.ToPureTensor()], "pair", True),
    "centre": ([v2.RandomResizedCrop(30), v2.CenterCrop((21, 41)), v2.ToImage()], "deep", True),
    "floats": ([*CROP_AND_FLIPS, to_dtype(torch.float32)], "deep", True),
    "booleans": ([*CROP_AND_FLIPS, to_dtype(torch.bool)], "pair", False),
    "stored as long": (CROP_AND_FLIPS, "long", False),
    "flipped first": ([v2.RandomHorizontalFlip(), *CROP_AND_FLIPS], "pair", True),
    "colours": (
        [v2.RandomCrop(56), v2.RandomApply([JITTER]), *CROP_AND_FLIPS, v2.RandomErasing()],
        "pair",
        True,
    ),
    "by chance": (
        [v2.RandomApply([v2.Pad(9, padding_mode="reflect"), JITTER]), *CROP_AND_FLIPS],
        "deep",
        True,
    ),
    "turned": ([v2.RandomRotation(20, fill=IGNORED), *CROP_AND_FLIPS], "pair", True),
    "warped": ([*CROP_AND_FLIPS, v2.RandomAffine(20, (0.1, 0.1)), v2.RandomPerspective(0.3)], "deep", True),
    "expanded": ([v2.RandomRotation(20, expand=True), *CROP_AND_FLIPS], "pair", False),
}


@pytest.mark.filterwarnings("ignore:scale=True", "ignore:RandomErasing")
@pytest.mark.parametrize("case", WITH_MASKS)
def test_masks_go_through_tables_with_their_images(case, name, by_tables):
    steps, shape, fits = WITH_MASKS[case]
    dataset = cache(Segmentation(v2.Compose(steps), shape), name)
    warm(dataset, workers=0, progress=False)
    batches = list(Loader(dataset, 16, seed=3, num_workers=2))
    assert by_tables == [fits] * 2
    assert_same(batches, one_by_one(dataset, 16), exact=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_masks_of_several_leaves_in_one_table_are_torchvisions(name, memory_format, by_tables):
    def leaf(size, fill):
        steps = [v2.RandomVerticalFlip(0), v2.Resize(size)]
        steps += [v2.RandomHorizontalFlip(1), v2.Pad(5, fill), v2.CenterCrop(44), v2.ToImage()]
        return Segmentation(v2.Compose([*steps, to_dtype(torch.int64)]), "deep")

    plain = leaf((38, 200), IGNORED) + leaf(37, 7)
    dataset, order = cache(plain, name), torch.randperm(64).tolist()
    warm(dataset, workers=0, progress=False)
    (batch,) = Loader(dataset, 64, sampler=order, num_workers=2, memory_format=memory_format)
    ((images, masks),) = data.DataLoader(plain, 64, sampler=order)
    assert by_tables == [True]
    assert batch[1].dtype == masks.dtype and torch.equal(batch[1], masks)
    limit = 1e-8 if extension.kernels else 1 / 255 + 1e-6  # Library kernels round otherwise than Pillow.
    assert torch.allclose(batch[0], images, atol=limit)


def test_tables_reach_through_subsets_concatenations_and_wrappers(photos, name, by_tables):
    plain = ImageFolder(photos, CENTER, target_transform=lambda label: label + 10)
    mirrored = ImageFolder(photos, v1.Compose([v1.RandomHorizontalFlip(1), CENTER]), size=40)
    whole = cache(data.Subset(plain + mirrored, torch.randperm(96)[:64]), name, transform=NORMALIZE)
    warm(whole, progress=False)
    assert_like_stock(whole, 32)
    assert by_tables == [True] * 2


def test_the_parts_of_one_leaf_in_a_concatenation_keep_their_own_draws_and_labels(photos, by_tables):
    leaf = ImageFolder(photos, v1.Compose(RECIPES["colours"]))
    warm(leaf, progress=False)
    whole = data.ConcatDataset([leaf, data.Subset(leaf, range(47, 15, -1)), leaf])
    mixed = data.Subset(whole, torch.randperm(128).tolist())
    batches = list(Loader(mixed, 64, seed=3))
    assert by_tables == [True] * 2
    assert_same(batches, one_by_one(mixed, 64), exact=True)


def test_a_batch_with_a_miss_or_an_odd_file_is_read_one_by_one(photos, by_tables):
    photo(1).save(photos / "class2" / "zzz.png")
    dataset = ImageFolder(photos, CENTER)
    warm(data.Subset(dataset, range(1, 49)), progress=False)
    batches = list(Loader(dataset, 17))
    assert by_tables == [False, True, False]
    assert_same(batches, list(data.DataLoader(dataset, 17)))


@pytest.mark.filterwarnings("ignore:cannot load")
@pytest.mark.parametrize("first", [[], [lambda image: image]])
def test_a_jpeg_that_fails_only_when_it_is_decoded_is_named_or_substituted(photos, first):
    path = photos / "class0" / "003.jpg"
    whole = path.read_bytes()
    tables = whole.index(b"\xff\xc4")
    path.write_bytes(whole[: tables + 5] + b"\xff" * 16 + whole[tables + 21 :])
    steps = v1.Compose([v1.CenterCrop(32), *first, v1.ToTensor()])
    with pytest.raises(SampleError, match=r"003\.jpg"):
        list(Loader(ImageFolder(photos, steps), 16, num_workers=2))
    dataset = ImageFolder(photos, steps, on_error="substitute")
    for _ in range(2):
        images, _ = next(iter(Loader(dataset, 16, num_workers=2)))
        assert torch.equal(images[1], images[2]) and not torch.equal(images[0], images[1])


@pytest.mark.parametrize("first", [[], [v1.ColorJitter(0.1)], [lambda image: image]])
def test_a_transform_that_is_assigned_in_mid_pass_is_used_from_the_next(photos, first):
    dataset = ImageFolder(photos, v1.Compose([*first, CENTER]))
    warm(dataset, progress=False)
    loader = Loader(dataset, 8, num_workers=0, sampler=list(range(48)) * 12)
    batches = iter(loader)
    next(batches)
    dataset.transform = v1.Compose([v1.CenterCrop(8), v1.ToTensor()])
    assert {images.shape[-1] for images, _ in batches} == {32}
    assert next(iter(loader))[0].shape == (8, 3, 8, 8)


def test_a_bad_index_fails_at_its_own_batch(photos):
    dataset = ImageFolder(photos, CENTER)
    warm(dataset, progress=False)
    batches = iter(Loader(dataset, 8, sampler=[*range(16), *range(45, 53)]))
    assert len(next(batches)[0]) == len(next(batches)[0]) == 8
    with pytest.raises(IndexError, match="48"):
        next(batches)
