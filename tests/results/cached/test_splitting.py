"""The one rule for the split, with the libraries that people use."""

import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from support import Photos, Values, photo
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import onecopy
from onecopy import OnecopyError, OnecopyWarning, RandomSourceError, cache, stats
from onecopy.datasets import tree
from onecopy.identity.hashing import fingerprint

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")


@pytest.fixture
def albumentations():
    import albumentations

    return albumentations


class Custom:
    """A source whose `__getitem__` is a function of the test's."""

    def __init__(self, transforms, load, length=20):
        self.transforms, self.load, self.length = transforms, load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(self, index)


def form(dataset):
    return tree.leaves(dataset)[0]._machine_cache.store.segment.identity.form


def variants(dataset, index=1, reads=30):
    return len({fingerprint(dataset[index]) for _ in range(reads)})


def with_mask(index):
    return photo(index), tv_tensors.Mask(np.array(photo(index))[..., 0])


def unpacked(self, index):
    image, mask = self.transforms(*with_mask(index))
    return {"id": index, "pair": [mask, (image,)]}


@pytest.mark.parametrize(
    "load",
    [
        lambda self, i: self.transforms(*with_mask(i)),
        lambda self, i: (i, self.transforms(photo(i))),
        lambda self, i: {"image": self.transforms(photo(i)), "label": i},
        lambda self, i: (*self.transforms(*with_mask(i)), i),
        lambda self, i: self.transforms({"image": photo(i), "label": i}),
        lambda self, i: [self.transforms(photo(i))] * 2,
        unpacked,
    ],
)
def test_a_split_source_gives_its_own_samples_under_one_seed(load, name):
    steps = [v2.Resize(40), v2.RandomCrop(24), v2.RandomHorizontalFlip(), v2.ToImage()]
    source = Custom(v2.Compose(steps), load)
    dataset = cache(source, name)
    for seed in range(3):
        torch.manual_seed(seed)
        expected = source[3]
        torch.manual_seed(seed)
        assert fingerprint(dataset[3]) == fingerprint(expected)
    assert stats(dataset).cached == 1 and "RGB image 53x40" in form(dataset)


def kaggle(self, index):
    image = np.array(photo(index))
    out = self.transforms(image=image, mask=image[..., 0].copy())
    return out["image"], out["mask"]


def test_albumentations_is_cut_before_its_first_draw(albumentations, name):
    a = albumentations
    steps = [a.CenterCrop(40, 40), a.RandomCrop(16, 16), a.HorizontalFlip(p=0.1), a.ToTensorV2()]
    dataset = cache(Custom(a.Compose(steps), kaggle), name)
    assert form(dataset) == "{image: uint8 array 40x40x3, mask: uint8 array 40x40}"
    assert variants(dataset) > 1
    for images, masks in onecopy.Loader(dataset, 10, num_workers=1):
        assert torch.equal(images[:, 0], masks)
    assert stats(dataset).cached == 20


def test_with_transform_is_called_as_the_sources_albumentations_was(albumentations, name):
    a = albumentations
    train = cache(Custom(a.Compose([a.Resize(40, 40), a.RandomCrop(16, 16)]), kaggle), name)
    steps = [a.CenterCrop(24, 24), a.ToTensorV2()]
    validation = train.with_transform(a.Compose(steps))
    expected = Custom(a.Compose([a.Resize(40, 40), *steps]), kaggle)
    for dataset in (validation, copy.copy(validation), pickle.loads(pickle.dumps(validation))):
        assert fingerprint(dataset[3]) == fingerprint(expected[3])
    assert stats(train).cached == 1 and train[3][1].shape == (16, 16)


def test_a_new_albumentations_moves_the_mask_and_draws_anew_in_workers(albumentations, name):
    a = albumentations
    train = cache(Custom(a.Compose([a.RandomCrop(16, 16)]), kaggle), name)
    loader = onecopy.Loader(train.with_transform(a.Compose([a.RandomCrop(8, 8)])), 20, num_workers=1)
    (first, masks), (second, _) = *loader, *loader
    assert first[..., 0].equal(masks) and masks.shape == (20, 8, 8) and not first.equal(second)


@pytest.mark.parametrize("load", [lambda self, i: self.transforms(*with_mask(i)), unpacked])
def test_with_transform_moves_the_mask_too(load, name):
    train = cache(Custom(v2.RandomCrop(24), load), name)
    flip, crop = (v2.Compose([step, v2.ToImage()]) for step in (v2.RandomVerticalFlip(1), v2.CenterCrop(8)))
    other = train.with_transform(flip)
    assert other.transform is flip and fingerprint(other[3]) == fingerprint(Custom(flip, load)[3])
    other.transform = crop
    expected = next(iter(DataLoader(Custom(crop, load), 20)))
    for _ in ("misses", "hits"):
        torch.testing.assert_close(next(iter(onecopy.Loader(other, 20))), expected)
    assert fingerprint(other.with_transform(None)[3]) == fingerprint(Custom(lambda *both: both, load)[3])
    assert variants(train) > 1


def test_with_transform_refuses_parts_that_would_call_it_in_different_ways(name):
    both = cache(ConcatDataset([Custom(v2.RandomCrop(24), unpacked), Values([with_mask(0)])]), name)
    with pytest.raises(OnecopyError, match="Cache each part"):
        both.with_transform(v2.CenterCrop(8))


def test_a_seeded_albumentations_goes_on_with_its_own_draws(albumentations, name):
    a = albumentations
    source, twin = (Custom(a.Compose([a.Resize(40, 40), a.RandomCrop(8, 8)], seed=1), kaggle) for _ in "ab")
    assert fingerprint(source[0]) == fingerprint(twin[0])
    assert fingerprint(list(cache(source, name))) == fingerprint([twin[index] for index in range(20)])


def test_albumentations_moves_boxes_as_without_a_cache(albumentations, name):
    def load(self, index):
        out = self.transforms(image=np.array(photo(index)), bboxes=[[8, 6, 40, 30]], labels=[index])
        return out["image"], {"boxes": out["bboxes"], "labels": out["labels"]}

    a = albumentations
    boxes = a.BboxParams("pascal_voc", label_fields=["labels"])
    dataset = cache(Custom(a.Compose([a.Resize(30, 40), a.HorizontalFlip()], boxes), load), name)
    seen = {tuple(np.round(dataset[2][1]["boxes"][0]).tolist()) for _ in range(40)}
    assert seen == {(4, 3, 20, 15), (20, 3, 36, 15)} and dataset[2][1]["labels"] == [2]


def test_albumentations_that_filters_boxes_at_its_end_does_so_once(albumentations, name):
    def load(self, index):
        return self.transforms(image=np.array(photo(index)), bboxes=[[0, 0, 8, 8, 1]])

    a = albumentations
    boxes = a.BboxParams("pascal_voc", min_area=20, check_each_transform=False)
    steps = a.Compose([a.Resize(15, 20), a.RandomScale((3, 4), p=1)], boxes)
    assert len(cache(Custom(steps, load), name)[1]["bboxes"]) == 1


def test_a_seeded_monai_goes_on_with_its_own_draws(name):
    from monai import transforms

    def seeded():
        return transforms.Compose([transforms.RandGaussianNoise(1)]).set_random_state(1)

    source, twin = (Custom(seeded(), lambda self, i: self.transforms(np.zeros((1, 2)))) for _ in "ab")
    dataset = cache(source, name, transform=seeded())
    assert dataset[1].tolist() == seeded()(twin[1]).tolist()


@pytest.mark.parametrize("works_on_result", [False, True])
def test_albumentations_without_a_random_step_is_cached(works_on_result, albumentations, name):
    def load(self, index):
        image = self.transforms(image=np.array(photo(index)))["image"]
        return image.transpose(2, 0, 1) if works_on_result else image

    source = Custom(albumentations.Compose([albumentations.Resize(8, 8), albumentations.Normalize()]), load)
    dataset = cache(source, name)
    assert np.array_equal(dataset[4], source[4]) and stats(dataset).cached == 1
    assert ("float32" if works_on_result else "uint8") in form(dataset)


@pytest.mark.parametrize("is_random", [False, True])
def test_monai_caches_all_steps_before_its_first_random_one(is_random, tmp_path, name):
    from monai import data, transforms

    rows = [{"image": str(tmp_path / f"{number}.npy"), "label": number} for number in range(4)]
    for row in rows:
        np.save(row["image"], np.arange(512, dtype=np.uint8).reshape(8, 8, 8))
    steps = [transforms.LoadImaged("image", ensure_channel_first=True), transforms.ScaleIntensityd("image")]
    steps += [transforms.RandSpatialCropd("image", 4)] * is_random
    dataset = cache(data.Dataset(rows, transforms.Compose(steps)), name, version=1)
    list(dataset)
    assert (
        stats(cache(data.Dataset(rows, transforms.Compose(copy.deepcopy(steps))), name, version=1)).cached
        == 4
    )
    for path in tmp_path.iterdir():
        path.unlink()
    with pytest.warns(OnecopyWarning, match="unchecked"):
        assert isinstance(dataset[2]["image"], data.MetaTensor) and dataset[2]["label"] == 2
    assert (len({dataset[2]["image"].numpy().tobytes() for _ in range(20)}) > 1) == is_random


def test_a_transform_without_draws_stores_bytes_and_stays_under_with_transform(name):
    source = Photos(v1.Compose([v1.Resize((8, 8)), v1.ToTensor()]))
    dataset = cache(source, name)
    assert form(dataset) == "(RGB image 8x8, int)" and dataset[1][0].equal(source[1][0])
    assert dataset.with_transform(torch.neg)[1][0].equal(-source[1][0])


def test_a_transform_without_draws_that_is_steered_from_afar_is_cached_whole(name):
    current = []

    def load(self, index):
        current[:] = [index]
        return self.transforms(np.ones(4, np.uint8))

    dataset = cache(Custom(lambda array: array / (1 + current[0]), load), name)
    assert [dataset[index][0] for index in (1, 3, 1)] == [0.5, 0.25, 0.5]


@pytest.mark.parametrize(
    ("load", "what"),
    [
        (lambda self, i: (self.transforms(photo(i)), self.transforms(photo(i))), "more than once"),
        (lambda self, i: self.transforms(photo(i)).convert("L"), r"uses \.convert"),
        (lambda self, i: np.array(self.transforms(photo(i))), "works on the transform's result"),
        (lambda self, i: (image := self.transforms(photo(i)), image.size), r"uses \.size"),
        (lambda self, i: self.transforms(photo(random.randrange(9))), "draws from Python's random"),
        (lambda self, i: (photo(i), np.random.default_rng().random() < 1e-9), "without a seed"),
        (lambda self, i: (photo(i), random.Random().random() < 1e-9), "without a seed"),
        (lambda self, i: np.random.Generator(np.random.PCG64()).random() < 1e-9, "without a seed"),
    ],
)
def test_a_random_source_that_reads_no_file_is_refused_and_told_what_it_did(load, what, name):
    with pytest.raises(RandomSourceError, match=what) as caught:
        cache(Custom(v1.RandomCrop(8), load), name)
    assert "none of the readers" in caught.value.problem and "onecopy.memoize" in caught.value.remedy


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_is_seeded_by_the_index_is_not_random(make, name):
    assert cache(Custom(None, lambda self, i: make(i).random()), name)[3] == make(3).random()


def test_a_step_that_rarely_draws_from_a_fresh_generator_runs_after_the_cache(name):
    def flip(image):
        return image.rotate(180) if np.random.default_rng().random() < 0.02 else image

    assert variants(cache(Photos(v1.Compose([v1.Resize(8), flip])), name), reads=1500) == 2


@pytest.mark.parametrize("draw", [lambda self: random.random(), lambda self: self.rng.random()])
def test_a_draw_that_one_sample_takes_is_never_stored(draw, name):
    source = Custom(None, lambda self, i: draw(self) if i == 1 else i)
    source.rng = np.random.default_rng(0)
    dataset = cache(source, name)
    with pytest.warns(OnecopyWarning, match="sample 1 .* not cached") as caught:
        assert dataset[2] == 2 and variants(dataset) == 30
    assert len(caught) == 1 and stats(dataset).cached == 1


@pytest.mark.parametrize("loader", [DataLoader, onecopy.Loader])
def test_misses_that_cannot_be_split_are_served_as_written(loader, name):
    def load(self, index):
        if index in (0, 4):
            return None
        image = self.transforms(photo(index))
        return image + 1 if index == 6 else image, index

    dataset = cache(Custom(v1.Compose([v1.RandomCrop(8), v1.ToTensor()]), load), name)
    with pytest.warns(OnecopyWarning, match="returns None"):  # The workers will not warn again.
        assert dataset[4] is None
    for _ in range(2):
        (samples,) = loader(dataset, 20, num_workers=1, collate_fn=list)
        assert [sample and sample[1] for sample in samples] == [
            i if i not in (0, 4) else None for i in range(20)
        ]
        assert samples[6][0].min() >= 1 >= samples[7][0].max()
    assert stats(dataset).cached == 17


@pytest.mark.parametrize("loader", [DataLoader, onecopy.Loader])
def test_an_error_after_the_cache_reaches_the_sources_own_handler(loader, name):
    def load(self, index):
        try:
            return self.transforms(Image.new("RGB", (4, 4)) if index in (4, 6) else photo(index)), index
        except ValueError:
            if index == 6:
                raise
            return self[index + 1]

    dataset = cache(Custom(v1.Compose([v1.RandomCrop(8), v1.ToTensor()]), load), name)
    for _ in range(2):
        ((_, labels),) = loader(Subset(dataset, [3, 4, 5]), 3)
        assert labels.tolist() == [3, 5, 5]
        with pytest.raises(ValueError, match="crop size"):
            dataset[6]


def unless_dropped(self, index):
    image, target = self.transforms(index)
    return (0, 0) if target is None else (image, target)


@pytest.mark.parametrize(
    ("usual", "rare", "load"),
    [
        ({"x": 1}, {"x": 1, "flipped": True}, lambda self, i: self.transforms(i) | {"id": i}),
        ([1, 2], [1, 2, 3], lambda self, i: (*self.transforms(i), i)),
        (1, None, lambda self, i: (0, 0) if (out := self.transforms(i)) is None else (out, i)),
        ((1, 2), (1, None), unless_dropped),
    ],
)
def test_a_result_of_another_form_goes_through_the_sources_own_code(usual, rare, load, name):
    source = Custom(lambda _: copy.copy(rare if random.random() < chance else usual), load)
    chance = 0  # No probe meets it.
    dataset = cache(source, name)
    chance, reads = 0.02, []
    for each in (source, dataset):
        random.seed(0)
        reads.append([each[1] for _ in range(200)])
    assert reads[0] == reads[1] and len(set(map(repr, reads[0]))) == 2


def into_row(self, index):
    row = self.rows[index]
    row["image"], row["mask"] = self.transforms(*with_mask(index))
    return row


def test_no_placeholder_stays_in_a_row_of_the_source(name):
    source = Custom(v2.RandomCrop(8), into_row)
    source.rows = [{"id": index} for index in range(20)]
    dataset = cache(source, name)
    assert dataset[1]["image"].size == pickle.loads(pickle.dumps(dataset))[1]["image"].size == (8, 8)


def test_allow_random_freezes_a_transform_that_takes_several_values(name):
    source = Custom(v2.RandomCrop(8), lambda self, i: self.transforms(*with_mask(i)))
    assert variants(cache(source, name, allow_random=True)) == 1


def test_steps_that_read_files_after_the_cache_are_warned_of(folder, name):
    paths = sorted(map(str, folder.glob("*/*")))

    def load_and_flip(path):
        return Image.open(path).rotate(random.choice([0, 180]))

    with pytest.warns(OnecopyWarning, match="reads files at every hit"):
        cache(Custom(load_and_flip, lambda self, i: self.transforms(paths[i]), 12), name)
    with pytest.warns(OnecopyWarning, match="names of files"):
        cache(paths, name, transform=load_and_flip)


class TestSize:
    @pytest.mark.parametrize("store", ["pixels", "jpeg"])
    def test_the_image_is_resized_before_the_transform(self, store, name):
        dataset = cache(Photos(v1.Compose([v1.CenterCrop(24), v1.PILToTensor()])), name, size=30, store=store)
        expected = v1.PILToTensor()(v1.CenterCrop(24)(v1.Resize(30)(photo(2))))
        assert form(dataset).startswith("(RGB image 40x30, int)")
        for _ in range(2):
            images, _ = next(iter(onecopy.Loader(dataset, 12, num_workers=1)))
            for image in (dataset[2][0], images[2]):
                assert (image.float() - expected).abs().mean() <= (12 if store == "jpeg" else 0)

    def test_another_size_is_another_cache(self, name):
        small, large = (cache(Photos(None), name, size=size) for size in (12, 24))
        assert (small[1][0].height, large[1][0].height) == (12, 24)

    @pytest.mark.parametrize(
        ("load", "what"),
        [(lambda self, i: self.transforms(*with_mask(i)), "mask"), (lambda self, i: i, "holds none")],
    )
    def test_a_mask_or_no_image_is_refused_at_once(self, load, what, name):
        with pytest.raises(OnecopyError, match=what):
            cache(Custom(v2.RandomCrop(8), load), name, size=16)


class TestAssigning:
    STEPS = v1.Compose([v1.Resize(20), v1.RandomCrop(8)])

    def test_it_acts_as_cache_on_the_source_with_that_transform(self, name):
        dataset = cache(source := Photos(None), name, version=1)
        dataset.transform = self.STEPS
        assert dataset.transform is self.STEPS and source.transform is None
        assert dataset[1][0].size == (8, 8) and variants(dataset) > 1
        assert stats(cache(Photos(self.STEPS), name, version=1)).cached == 1
        assert pickle.loads(pickle.dumps(dataset))[2][0].size == (8, 8)

    def test_it_reaches_through_subsets_and_leaves_copies_alone(self, name):
        fold = cache(Subset(ConcatDataset([Photos(None), Photos(None, 5)]), [0, 13]), name)
        other = copy.copy(fold)
        fold.dataset.transform = self.STEPS
        assert [image.width for image, _ in fold] == [8, 8]
        fold.transform = v1.CenterCrop(4)
        assert [image.width for each in (fold, other) for image, _ in each] == [4, 4, 80, 80]

    def test_it_replaces_a_transform_that_cache_was_given(self, name):
        dataset = cache([(1, 2)], name, transform=str)
        dataset.transform = float
        dataset.sample_transform = list
        assert dataset[0] == [1.0, 2]

    def test_a_refused_transform_changes_nothing(self, name):
        dataset = cache(Custom(v1.CenterCrop(4), lambda self, i: self.transforms(photo(i)).size), name)
        with pytest.raises(RandomSourceError):
            dataset.transforms = v1.RandomCrop(8)
        assert dataset[0] == (4, 4)


class TestNothingIsDroppedInSilence:
    @pytest.mark.parametrize("beside", [with_mask(0)[1], photo(0).convert("L"), {"m": np.zeros((60, 80))}])
    def test_a_mask_that_transform_would_leave_behind(self, beside, name):
        dataset = cache([(photo(0), beside)], name, transform=v2.Compose([v2.ToImage(), v2.ColorJitter(0.1)]))
        with pytest.warns(OnecopyWarning, match="sample_transform="):
            dataset.with_transform(v2.RandomApply([v2.RandomHorizontalFlip()]))

    def test_methods_that_go_around_the_cache(self, name):
        import datasets

        dataset = cache(datasets.Dataset.from_dict({"x": range(10)}), name, sample_transform=len)
        for method in (lambda: dataset.train_test_split(0.5), dataset.shuffle, lambda: dataset.iter(2)):
            with pytest.warns(OnecopyWarning, match="neither the cache nor"):
                method()
        assert pickle.loads(pickle.dumps(dataset.unique))("x") == list(range(10))

    def test_options_for_a_dataset_that_is_cached_already(self, source, name):
        inner = cache(source, name, max_bytes="1MB")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            cache(inner, name, max_bytes="1MB")
        with pytest.warns(OnecopyWarning, match="ignores max_bytes="):
            cache(inner, name, max_bytes="2MB")
        with pytest.raises(OnecopyError, match="where you construct it"):
            cache(inner, name, size=8)

    def test_an_image_folder_takes_the_placement_that_cache_is_given(self, folder, tmp_path, name):
        options = {"keep": True, "directory": tmp_path / "kept"}
        list(dataset := cache(onecopy.ImageFolder(folder), name, **options))
        dataset.close()
        assert stats(onecopy.ImageFolder(folder, **options)).cached == 12
