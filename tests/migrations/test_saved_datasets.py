"""Datasets that the second release gave to `torch.save` load with their samples and their kept data."""

import pytest
from support import user_code as user
from support.cached_datasets import CACHES, IMAGES, LIBRARY_CACHES, assert_found_whole, count_sources, use
from support.stored import COUNT, KEEP, described, load, no_second_copy, samples_of, save
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T

import onecopy

DATASETS = {f"images: {name}": make for name, make in IMAGES.items()}
DATASETS |= {f"cache: {name}": make for name, make in CACHES.items()}


def use_and_save(name, placement):
    dataset = DATASETS[name](**placement)
    written = use(lambda: dataset)
    save(dataset)
    return written


@pytest.mark.parametrize("name", DATASETS)
def test_a_saved_dataset_finds_its_kept_samples(name, project, second_release, today):
    written = second_release(use_and_save, name, KEEP)
    with no_second_copy(project):
        for _ in range(2):
            assert_found_whole(today(use, load), written, sources=count_sources(name))


def load_and_fill():
    dataset = load()
    onecopy.warm(dataset, progress=False, workers=1)
    return use(lambda: dataset)


@pytest.mark.parametrize(
    "name",
    [
        *(f"images: {name}" for name in ("jpeg", "list file with columns", "loader", "zip", "tar with gzip")),
        *(
            f"cache: {name}"
            for name in ("whole", "split with a mask", "with_transform", "size", "our folder")
        ),
        "cache: subset of a split concat",
    ],
)
def test_a_saved_dataset_that_was_not_kept_fills_again(name, second_release, today):
    written = second_release(use_and_save, name, {})
    assert_found_whole(today(load_and_fill), written)


def use_new(name):
    return use(DATASETS[name], **KEEP)


@pytest.mark.parametrize(
    "name", ["images: loader", "cache: whole", "cache: split with a mask", "cache: concat"]
)
def test_a_saved_dataset_and_its_call_go_on_sharing_one_cache(name, project, second_release, today):
    written = second_release(use_and_save, name, KEEP)
    saved = (project / "saved.pt").read_bytes()
    with no_second_copy(project):
        for job in [(use_new, name), (use, load), (use_new, name)]:
            assert_found_whole(today(*job), written, sources=count_sources(name))
            (project / "saved.pt").write_bytes(saved)


def test_a_program_that_has_imported_none_of_our_modules_loads_a_dataset(project, second_release, run_today):
    written = second_release(use_and_save, "cache: subset of a split concat", KEEP)
    program = "from support import stored; print(stored.samples_of(stored.load()))"
    assert run_today(program, cwd=project) == f"{written['samples']}\n"


def save_libraries():
    datasets = [make(**KEEP) for make in LIBRARY_CACHES.values()]
    written = [use(lambda each=each: each) for each in datasets]
    save(datasets)
    return written


def load_libraries():
    return [use(lambda each=each: each) for each in load()]


def test_saved_datasets_of_other_libraries_find_their_kept_samples(project, second_release, today):
    written = second_release(save_libraries)
    with no_second_copy(project):
        for found, expected in zip(today(load_libraries), written, strict=True):
            assert_found_whole(found, expected)


def edited():
    reordered, shortened, relabelled = (IMAGES[name](**KEEP) for name in ("pixels", "list of rows", "file"))
    reordered.samples.reverse()
    shortened.samples = shortened.samples[:5]
    relabelled.targets[0] = 7
    relabelled.fold = 3
    return reordered, shortened, relabelled


def folds():
    whole = ConcatDataset([IMAGES["pixels"](**KEEP), CACHES["split at the first element"](**KEEP)])
    return Subset(whole, range(0, 2 * COUNT, 2)), Subset(whole, range(1, 2 * COUNT, 2))


def views():
    train, images = CACHES["split at the first element"](**KEEP), IMAGES["transforms"](**KEEP)
    return train, train.with_transform(T.CenterCrop(8)), images, images.with_transform(None)


def parts():
    images = IMAGES["pixels"](**KEEP)
    return images.samples, images.targets, user.Files(paths=[path for path, _ in images.samples][:3])


def loaders_of_images():
    held = [IMAGES[name](**KEEP) for name in ("pixels", "list of rows", "loader", "zip", "tar", "URL")]
    return [user.Files(paths=[path for path, _ in each.samples], read=each.loader) for each in held]


def attributes_of(dataset):
    names = ("targets", "classes", "class_to_idx", "samples", "fold", "paths")
    return [
        list(value) if name == "samples" else value for name in names if (value := getattr(dataset, name, 0))
    ]


def describe_group(datasets):
    return [(samples_of(each), described(attributes_of(each))) for each in datasets]


def save_group(make):
    save(datasets := make())
    return describe_group(datasets)


def load_group():
    return describe_group(load())


@pytest.mark.parametrize("make", [edited, folds, views, parts, loaders_of_images])
def test_datasets_that_were_saved_together_keep_their_edits_and_attributes(make, second_release, today):
    written = second_release(save_group, make)
    assert today(load_group) == today(load_group) == written


def change_transforms():
    dataset = load()
    other = use(dataset.with_transform, T.CenterCrop(8))
    dataset.transform = T.Compose([T.Resize(40), T.RandomCrop(12)])
    return other, use(lambda: dataset)


def test_a_loaded_dataset_takes_other_transforms(project, second_release, today):
    second_release(use_and_save, "cache: split at the first element", KEEP)
    saved = (project / "saved.pt").read_bytes()
    expected = second_release(change_transforms)
    (project / "saved.pt").write_bytes(saved)
    for found, written in zip(today(change_transforms), expected):
        assert_found_whole(found, written)
