"""A file that a process on this machine rewrites is served new, and then cached."""

import os
import random
import shutil
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from support.ranks import succeed
from support.watches import failing_inotify
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision import transforms as v1

from onecopy import ImageFolder, ImageList, Loader, OnecopyWarning, read_file_list, stats, warm
from onecopy.datasets.images.cache import ImageCache

NAMES = [f"{folder}/{number}.bmp" for folder in ("a", "a/deep", "b") for number in range(4)]
TO_TENSOR = v1.PILToTensor()


def write(path, value):
    """All files have one size and time, so only a ctime tells that one has changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (value,) * 3).save(path, "BMP")
    os.utime(path, (315532800, 315532800))


def in_place(path, value, spare):
    write(path, value)


def by_rename(path, value, spare):
    write(spare, value)
    spare.replace(path)


def by_symbolic_link(path, value, spare):
    if path.is_symlink() and value % 2:
        write(path.resolve(), value)
    else:
        write(spare, value)
        path.unlink()
        path.symlink_to(spare)


def by_swapped_folder(path, value, spare):
    shutil.copytree(path.parent, spare)
    write(spare / path.name, value)
    path.parent.rename(f"{spare}.old")
    if value % 2:
        path.parent.symlink_to(spare)
    else:
        spare.rename(path.parent)


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(NAMES):
        write(tmp_path / "data" / name, number)
    return tmp_path / "data"


def as_list(root, transform, **options):
    return ImageList([(name, 0) for name in NAMES], root, transform, **options)


def own_loader(path):
    return Image.open(path).convert("RGB")


def expected(root):
    return [int(image[0, 0, 0]) for image, _ in datasets.ImageFolder(root, TO_TENSOR)]


def values(loader):
    return [value for images, _ in loader for value in images[:, 0, 0, 0].tolist()]


def indexing(dataset):
    return ((dataset[index][0][None], None) for index in range(len(dataset)))


class Hidden(Dataset):
    def __init__(self, dataset):
        self.read = dataset.__getitem__

    def __len__(self):
        return len(NAMES)

    def __getitem__(self, index):
        return self.read(index)


def listed(batch):
    return torch.stack([image for image, _ in batch]), None


def readers(dataset):
    loaders = [
        DataLoader(dataset, 4),
        DataLoader(Hidden(dataset), 4, num_workers=1),
        DataLoader(dataset, 4, num_workers=1, persistent_workers=True),
        Loader(dataset, 4),
        Loader(dataset, 4, num_workers=1, collate_fn=listed),
    ]
    return [*(partial(values, loader) for loader in loaders), lambda: values(indexing(dataset))]


@pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
@pytest.mark.parametrize(
    ("seed", "make", "options"),
    [
        (0, ImageFolder, {}),
        (1, ImageFolder, {"size": 4}),
        (2, as_list, {}),
        (3, as_list, {"loader": own_loader}),
    ],
)
def test_random_rewrites_between_passes_give_torchvisions_samples(root, tmp_path, seed, make, options):
    chance, dataset = random.Random(seed), make(root, TO_TENSOR, **options)
    ways = readers(dataset)
    for step in range(30):
        for change in range(chance.randrange(3)):
            rewrite = chance.choice(
                [in_place, by_rename, by_symbolic_link, by_swapped_folder][: 1 + step // 5]
            )
            rewrite(root / chance.choice(NAMES), chance.randrange(256), tmp_path / f"spare/{step}-{change}")
        assert chance.choice(ways)() == expected(root), step
        assert stats(dataset).cached == len(NAMES)


@pytest.mark.parametrize("make", [ImageFolder, as_list])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_write_under_another_name_is_seen(root, tmp_path, make, link):
    (root / NAMES[2]).rename(other := tmp_path / "other.bmp")  # No probe meets it.
    link(other, root / NAMES[2])
    loader = DataLoader(make(root, TO_TENSOR), 4, num_workers=1)
    for value in (100, 101, 102):
        write(other, value)
        assert values(loader) == expected(root)


def test_spawned_workers_see_a_change(root):
    dataset = as_list(root, TO_TENSOR)
    loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    for value in (100, 101):
        assert values(loader) == expected(root)
        write(root / NAMES[5], value)


@pytest.mark.parametrize("make", [ImageFolder, as_list])
def test_a_rank_sees_a_change_to_what_another_has_cached(root, make):
    def rank_reads(rank):
        dataset = make(root, TO_TENSOR)
        for value in (100, 101):
            dist.barrier()
            if rank == 0:
                warm(dataset, progress=False)
                write(root / NAMES[5], value)
            dist.barrier()
            assert rank == 0 or values(Loader(dataset, 4)) == expected(root)
        dist.barrier()
        return stats(dataset).nbytes

    assert len(set(succeed(2, rank_reads))) == 1


@pytest.mark.parametrize("make", [ImageFolder, as_list])
def test_hits_look_only_at_the_file_that_has_changed(root, make, monkeypatch):
    loader, seen = DataLoader(make(root, TO_TENSOR), 4), []
    values(loader)
    write(root / NAMES[5], 100)
    for name in ("stat", "lstat", "open"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os,
            name,
            lambda path, *more, real=real, **named: seen.append(str(path)) or real(path, *more, **named),
        )
    assert values(loader)[5] == 100
    assert {path for path in seen if path.endswith(".bmp")} == {str(root / NAMES[5])}
    seen.clear()
    assert values(loader)[5] == 100 and not any(path.endswith(".bmp") for path in seen)


def test_a_file_that_is_rewritten_between_its_read_and_its_record_is_read_again(root, monkeypatch):
    dataset, put = ImageFolder(root, TO_TENSOR), ImageCache.put_fetched

    def late_put(*arguments):
        monkeypatch.undo()
        write(root / NAMES[0], 100)
        stats(dataset)  # As another thread may, it follows the change while there is no record to remove.
        return put(*arguments)

    monkeypatch.setattr(ImageCache, "put_fetched", late_put)
    assert [int(dataset[0][0][0, 0, 0]) for _ in range(2)] == [0, 100]


@pytest.mark.parametrize("make", [ImageFolder, as_list])
def test_a_kept_cache_notices_a_file_with_its_old_size_and_time(root, tmp_path, make):
    for value in (100, 101):
        write(root / NAMES[5], value)
        dataset = make(root, TO_TENSOR, keep=True, directory=tmp_path / "kept")
        assert stats(dataset).cached == (11 if value == 101 else 0)
        assert values(indexing(dataset)) == expected(root)
        dataset.close()


@pytest.mark.parametrize("keep", [False, True])
def test_a_list_file_with_its_old_size_and_time_is_read_again(tmp_path, keep):
    path, lists = tmp_path / "list.txt", []
    for label in (1, 2):
        path.write_text(f"a.jpg {label}\n")
        os.utime(path, (315532800, 315532800))
        lists.append(read_file_list(path, keep=keep, directory=tmp_path / "kept"))
    assert lists == [[("a.jpg", 1)], [("a.jpg", 2)]]


@pytest.mark.parametrize("make", [ImageFolder, as_list])
@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("inotify_add_watch", "ENOSPC", "max_user_watches"),
        ("inotify_init1", "EMFILE", "max_user_instances"),
        ("inotify_add_watch", "EOPNOTSUPP", "not supported"),
    ],
)
def test_without_inotify_the_samples_are_right_and_one_message_says_why(root, make, call, error, cause):
    with failing_inotify(call, error), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OnecopyWarning)
        for value, read in enumerate(readers(make(root, TO_TENSOR)) * 2):
            write(root / NAMES[5], 100 + value)
            assert read() == expected(root)
    (message,) = [str(each.message) for each in caught if each.category is OnecopyWarning]
    assert cause in message
