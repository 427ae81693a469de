"""A source whose samples cannot be stored runs as written, and its files are cached."""

import copy
import gc
import io
import pickle
import random
import time
import uuid
import warnings

import cv2
import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from support import Values
from support.ranks import succeed
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision.transforms import v2

import onecopy
from onecopy import OnecopyWarning, RandomSourceError, SampleError, UnsupportedError, cache, stats, warm
from onecopy.identity.hashing import fingerprint
from onecopy.memory.inventory import inventory
from onecopy.results.cached.paths import ReadWatch

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")


class Files(Dataset):
    def __init__(self, folder, transform=None):
        self.paths, self.transform = sorted(map(str, folder.glob("*/*.jpg"))), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(index)

    def read(self, index):
        return cv2.imread(self.paths[index])[:32, :32].copy()


class Mosaics(Files):
    def __getitem__(self, index):
        return np.hstack([self.read(index), self.read(random.randrange(len(self)))])


class Buffered(Files):
    """Holds the images that it has loaded last, as Ultralytics' dataset does."""

    def __init__(self, folder):
        super().__init__(folder)
        self.held = [None] * len(self)

    def __getitem__(self, index):
        if self.held[index] is None:
            self.held[index] = self.read(index)
        return random.choice([each for each in self.held if each is not None])


class Triplets(Files):
    def __getitem__(self, index):
        paths = [self.paths[index], *random.sample(self.paths, 2)]
        return [self.transform(Image.open(path).convert("RGB")) for path in paths]


class Augmented(Files):
    def __init__(self, folder):
        super().__init__(folder)
        self.aug = crops()

    def __getitem__(self, index):
        return self.aug(Image.open(self.paths[index]))


class Converting(Files):
    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index])).long()


class Batched(Mosaics):
    def __getitems__(self, indices):
        return [self.read(index)[random.randrange(32)] for index in indices]


class Regions(Files):
    def __getitem__(self, key):
        index, rows = key if isinstance(key, tuple) else (key, slice(None))
        return self.read(index)[rows]


class Epochs(Files):
    epoch = 0

    def __getitem__(self, index):
        return self.read(index), self.epoch


class Clocked(Files):
    def __getitem__(self, index):
        return self.read(index), index == 2 and time.monotonic_ns()


class RarelyRandom(Files):
    def __getitem__(self, index):
        return self.read(index), random.random() if index == 2 else 0.0


def crops(side=16):
    return v2.Compose([v2.RandomCrop(side), v2.RandomHorizontalFlip(), v2.PILToTensor()])


SOURCES = {
    "mosaics": Mosaics,
    "triplets": lambda folder: Triplets(folder, crops()),
    "self.aug": Augmented,
    "long": lambda folder: Converting(folder, crops()),
}


def seeded(read, seed=0):
    random.seed(seed), torch.manual_seed(seed)
    return fingerprint(read())


def epoch(dataset, loader=DataLoader, **options):
    return list(loader(dataset, 4, **options))


def files_read(dataset, work):
    with ReadWatch(dataset.paths) as watch:
        work()
    return len(watch.may_have_been_read)


def held_caches(name):
    return sorted(entry.kind for entry in inventory() if entry.name == name)


@pytest.mark.parametrize("kind", SOURCES)
def test_it_gives_the_sources_samples_and_reads_each_file_once(kind, folder, name):
    source = SOURCES[kind](folder)
    expected = [seeded(lambda: epoch(source), seed) for seed in range(2)]
    dataset = cache(source, name)
    assert str(stats(dataset)).startswith("0 of 12")
    assert [seeded(lambda: epoch(dataset), seed) for seed in range(2)] == expected
    assert expected[0] != expected[1]
    assert files_read(source, lambda: list(dataset)) == 0
    assert (stats(dataset).cached, stats(dataset).files) == (12, 12)


@pytest.mark.parametrize(
    ("loader", "method"),
    [(DataLoader, "fork"), (DataLoader, "spawn"), (DataLoader, "forkserver"), (onecopy.Loader, "fork")],
)
def test_what_workers_read_outlasts_them(loader, method, folder, name):
    dataset = cache(Triplets(folder, crops()), name)
    epoch(dataset, loader, num_workers=1, multiprocessing_context=method)
    assert (stats(dataset).cached, stats(dataset).files) == (12, 12)
    assert files_read(dataset, lambda: epoch(dataset, loader, num_workers=1)) == 0


def test_a_source_that_holds_images_itself_is_not_taken_for_one_without_files(folder, name):
    dataset = cache(Buffered(folder), name)
    for _ in range(5):  # Each pass finds it changed, which is no news.
        epoch(dataset)
    assert stats(dataset).files == 12


def test_its_own_batches_are_served_too(folder, name):
    source = Batched(folder)
    dataset = cache(source, name)
    assert seeded(lambda: epoch(dataset)) == seeded(lambda: epoch(source))
    assert files_read(source, lambda: epoch(dataset)) == 0 and stats(dataset).cached == 12


@pytest.mark.parametrize("workers", [0, None])
def test_warm_stores_the_files_and_draws_nothing(workers, folder, name):
    import albumentations

    class Tiles(Files):
        def __getitem__(self, index):
            return self.transform(image=self.read(index))["image"].astype(int) + random.random()

    source, twin = (
        Tiles(folder, albumentations.Compose([albumentations.RandomCrop(8, 8)], seed=1)) for _ in "ab"
    )
    dataset, state = cache(source, name), random.getstate()
    part = warm(Subset(dataset, range(5)), workers=workers, progress=False)
    assert (part.total, part.cached, part.files, stats(dataset).cached) == (5, 5, 5, 5)
    whole = warm(dataset, workers=workers, progress=False)
    assert str(whole).startswith("12 of 12 samples cached (12 files, ") and whole.nbytes > 12 * 1000
    assert random.getstate() == state and seeded(lambda: dataset[3]) == seeded(lambda: twin[3])
    assert files_read(source, lambda: list(dataset)) == 0


def test_ranks_fill_one_copy_and_count_alike(folder, name):
    def work(_):
        dataset = cache(Mosaics(folder), name)
        counts = warm(dataset, group=dist.group.WORLD, progress=False)
        copies = held_caches(name).count("files")
        dist.barrier()
        return counts, copies

    (first, copies), (second, _) = succeed(2, work)
    assert first == second and (first.cached, first.files, copies) == (12, 12, 1)


def test_a_full_cache_is_counted_as_that_and_the_samples_stay_right(folder, name):
    source = Mosaics(folder)
    dataset = cache(source, name, max_bytes="15kB")
    with pytest.warns(OnecopyWarning, match="full"):
        assert warm(dataset, workers=0, progress=False).cached < 12
    assert seeded(lambda: epoch(dataset)) == seeded(lambda: epoch(source)) and stats(dataset).files < 12


def test_warm_reads_again_what_was_given_back(folder, name):
    dataset = cache(Mosaics(folder), name)
    warm(dataset, workers=0, progress=False)
    dataset._inner._machine_cache.file_cache.store.log.give_back(iter([60_000, 0]).__next__)
    assert stats(dataset).cached <= stats(dataset).files < 12 and stats(dataset).given_back_bytes
    assert warm(dataset, workers=0, progress=False).files == 12


def test_a_sample_that_fails_is_counted_and_can_be_substituted(folder, name):
    source = Augmented(folder)
    dataset, lenient = cache(source, name), cache(source, name, on_error="substitute")
    with open(source.paths[2], "w") as file:
        file.write("no image")
    with pytest.raises(SampleError, match="sample 2 .*UnidentifiedImageError"):
        dataset[2]
    with pytest.warns(OnecopyWarning, match="left out"):
        counts = warm(lenient, workers=0, progress=False)
    assert (counts.cached, counts.failed) == (11, 1)


def test_explain_says_why_and_what_is_cached(folder, name):
    dataset = cache(Augmented(folder), name)
    warm(dataset, workers=0, progress=False)
    text = onecopy.Loader(dataset, 4).explain()
    assert f"cache({name!r})" in text and "CachedSource" not in text
    assert all(part in text for part in ("draws from torch's generator", "12 files", "RandomCrop"))


def test_copies_and_pickles_read_the_same_files(folder, name):
    source = Triplets(folder, crops())
    dataset, saved = cache(source, name), io.BytesIO()
    warm(dataset, workers=0, progress=False)
    torch.save(dataset, saved)
    twins = [copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))]
    twins.append(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    expected = seeded(lambda: source[3])
    dataset.close()
    for twin in twins:
        assert type(twin) is onecopy.CachedDataset and seeded(lambda: twin[3]) == expected  # noqa: B023
        assert files_read(source, lambda: list(twin)) == 0  # noqa: B023


def test_close_lets_go_of_the_files_and_the_hooks(folder, name):
    gc.collect()
    reader, dataset = cv2.imread, cache(Mosaics(folder), name)
    dataset[0]
    assert "files" in held_caches(name)
    dataset.close()
    assert held_caches(name) == [] and cv2.imread is reader


def test_kept_files_serve_a_later_call(folder, tmp_path, name):
    options = {"keep": True, "directory": tmp_path / "kept"}
    first = cache(Mosaics(folder), name, **options)
    warm(first, workers=0, progress=False)
    first.close()
    later = cache(Mosaics(folder), name, **options)
    assert stats(later).files == 12 and files_read(later, lambda: list(later)) == 0


def test_transforms_after_the_cache_and_assigned_ones_run(folder, name):
    dataset = cache(Mosaics(folder), name, transform=np.shape)
    assert dataset[0] == (32, 64, 3) and dataset.with_transform(len)[0] == 32
    train = cache(Triplets(folder, crops()), name)
    list(train)
    other = copy.copy(train)
    other.transform = crops(8)
    assert files_read(train, lambda: list(other)) == 0
    assert (other[0][0].shape[1], train[0][0].shape[1]) == (8, 16)


def test_what_would_give_other_samples_than_were_asked_for_is_refused(folder, name):
    with pytest.raises(RandomSourceError, match=r"cannot take the random transform out.*copy\.copy"):
        cache(Triplets(folder, crops()), name).with_transform(v2.CenterCrop(8))
    for option in ({"size": 8}, {"store": "jpeg"}):
        with pytest.raises(RandomSourceError, match="Leave them out, and its files are cached"):
            cache(Mosaics(folder), name, **option)
    with pytest.raises(UnsupportedError, match="Use an integer index"):
        cache(Regions(folder), name, size=8)[0, slice(2)]


class Noise(Values):
    def __getitem__(self, index):
        return np.full((32, 32, 3), random.random())


def test_it_is_refused_only_if_nothing_can_be_cached(folder, name):
    with pytest.raises(RandomSourceError, match="none of the readers"):
        cache(Noise(range(4)), name)
    assert held_caches(name) == []
    with pytest.warns(OnecopyWarning, match="runs as written.* calls no reader"):
        both = cache(ConcatDataset([Noise(range(4)), Files(folder)]), name)
    assert both[0][0, 0, 0] != both[0][0, 0, 0] and warm(both, workers=0, progress=False).cached == 12
    assert "No file is cached either" in onecopy.Loader(both).explain()


@pytest.mark.parametrize("loader", [DataLoader, onecopy.Loader])
def test_an_index_that_is_no_integer_goes_to_the_source(loader, folder, name):
    source, regions = Regions(folder), [(index, slice(3, 9)) for index in range(12)]
    dataset = cache(source, name)
    expected = fingerprint(epoch(source, sampler=regions))
    assert fingerprint(epoch(dataset, loader, sampler=regions, num_workers=1)) == expected
    assert stats(dataset).files == 12
    assert files_read(source, lambda: epoch(dataset, loader, sampler=regions, num_workers=1)) == 0
    with pytest.raises(IndexError):
        dataset[12, slice(1)]


@pytest.mark.parametrize("loader", [DataLoader, onecopy.Loader])
def test_a_subset_may_list_such_indices(loader, folder, name):
    source, regions = Regions(folder), [(index, slice(3, 9)) for index in range(12)]
    batches = epoch(Subset(cache(source, name), regions), loader, num_workers=0)
    assert fingerprint(batches) == fingerprint(epoch(source, sampler=regions))


def test_an_image_dataset_inside_the_source_is_not_held_twice(folder, name):
    class Pairs(Mosaics):
        def __getitem__(self, index):
            return self.inner[random.randrange(12)], self.read(0)

    source = Pairs(folder)
    source.inner = onecopy.ImageFolder(folder, size=16)
    assert warm(cache(source, name), workers=0, progress=False).files == 1


def test_warm_takes_a_list_of_such_indices(folder, name):
    counts = warm(cache(Regions(folder), name), sampler=[(1, slice(2)), (4, slice(2))], progress=False)
    assert (counts.total, counts.cached, counts.files) == (2, 2, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_that_changes_in_every_epoch_falls_back(workers, folder, name):
    dataset = cache(Epochs(folder), name)

    def next_epoch():
        dataset.epoch += 1
        assert {int(each) for _, some in epoch(dataset, num_workers=workers) for each in some} == {
            dataset.epoch
        }

    with pytest.warns(OnecopyWarning, match="self.epoch keeps changing.* files are cached") as caught:
        for _ in range(4):
            next_epoch()
    assert len(caught) == 1 and files_read(dataset, next_epoch) == 0 and stats(dataset).cached == 12


@pytest.mark.parametrize(("kind", "order"), [(Clocked, [2, 0, 1]), (RarelyRandom, [0, 1, 2])])
@pytest.mark.parametrize("workers", [0, 1])
def test_what_turns_out_not_to_repeat_falls_back(kind, order, workers, folder, name):
    warnings.simplefilter("ignore", OnecopyWarning)
    source = kind(folder)
    dataset = cache(source, name)
    seen = [epoch(dataset, sampler=order, num_workers=workers)[0][1].tolist() for _ in range(6)]
    assert seen[-1] != seen[-2]
    assert files_read(source, lambda: epoch(dataset, sampler=[2], num_workers=workers)) == 0
    assert "as written" in onecopy.Loader(dataset).explain() and stats(dataset).files


def test_size_still_holds_once_a_source_has_fallen_back(folder, name):
    warnings.simplefilter("ignore", OnecopyWarning)
    dataset = cache(Epochs(folder), name, size=8)
    for dataset.epoch in range(5):
        assert epoch(dataset)[0][0].shape == (4, 8, 8, 3)
    dataset.epoch += 1
    assert files_read(dataset, lambda: epoch(dataset)) == 0


class Staged:
    """Reads a file of its own making, which never comes again."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.02)  # Files' times move on only every few milliseconds.
        np.save(path := self.folder / f"{uuid.uuid4().hex}.npy", np.random.rand(99))
        return np.load(path)


def test_an_input_that_is_only_noted_is_no_cached_file(tmp_path, name):
    dataset = onecopy.cache(Staged(tmp_path), name)
    assert not np.array_equal(dataset[0], dataset[0])
    assert onecopy.stats(dataset).files == 0
