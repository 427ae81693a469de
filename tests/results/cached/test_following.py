"""A cached dataset gives what its source would give now, and lets go of what is outdated."""

import copy
import multiprocessing
import os
import pickle
import random
import time
import warnings
from functools import cached_property

import numpy as np
import pandas as pd
import pytest
import torch
from support import Photos
from support.faults import own_files
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info
from torchvision import transforms as v1

import onecopy
from onecopy import OnecopyWarning, RandomSourceError, cache, stats

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
LOADERS = [DataLoader, onecopy.Loader]
OFFSET = 0


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]


def one_pass(loader, dataset, **options):
    return [
        value for batch in loader(dataset, 8, **{"num_workers": 0, **options}) for value in batch.tolist()
    ]


def held_caches(name):
    ours = [int(os.path.basename(link)) for link, file in own_files().items() if "memfd:" in file]
    return len({os.fstat(fd).st_ino for fd in ours if name.encode() in os.pread(fd, 4096, 0)})


class Scaled:
    def __init__(self, labels=range(40)):
        self.labels, self.scale = labels, 1

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return int(np.ravel(getattr(self.labels, "iloc", self.labels)[index])[0]) * self.scale + OFFSET


@pytest.mark.parametrize("length", [40, 3000])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, pd.Series, pd.DataFrame])
def test_a_new_label_shows_at_the_next_read(kind, length, name):
    source = Scaled(kind(range(length)))
    dataset = cache(source, name)
    assert dataset[2] == dataset[2] == 2
    getattr(source.labels, "iloc", source.labels)[2] = 99
    assert dataset[2] == dataset[2] == 99 and stats(dataset).cached == 1
    source.labels = kind(range(5, length + 6))
    assert (dataset[2], dataset[-1], len(dataset)) == (7, length + 5, length + 1)


@pytest.mark.parametrize("loader", LOADERS)
def test_an_edit_deep_in_a_large_value_shows_in_the_next_pass(loader, name):
    class Annotated(Scaled):
        def __getitem__(self, index):
            return self.boxes[f"image {index}"]["count"]

    source = Annotated()
    source.boxes = {f"image {index}": {"count": index} for index in range(5000)}
    dataset = cache(source, name)
    one_pass(loader, dataset)
    source.boxes["image 17"]["count"] = -1
    assert one_pass(loader, dataset) == read_all(source)


def test_a_load_that_met_an_unseen_edit_does_not_stay_in_a_shared_cache(name):
    class Neighbours(Scaled):
        def __getitem__(self, index):
            return self.labels[index - 1]

    source = Neighbours(list(range(3000)))
    dataset, other = cache(source, name, version=1), cache(Neighbours(list(range(3000))), name, version=1)
    source.labels[16] = -1
    assert dataset[17] == -1
    iter(DataLoader(dataset))
    assert (other[0], other[0], other[17]) == (2999, 2999, 16)


@pytest.mark.parametrize(
    "edit",
    [
        lambda source: setattr(source, "limit", 5),
        lambda source: setattr(source, "scale", 2),
        lambda source: setattr(source.transform.transforms[0], "size", 12),
        lambda source: source.transform.transforms.__setitem__(0, v1.Resize(12)),
        lambda source: source.transform.transforms.append(v1.CenterCrop(4)),
        lambda source: setattr(source, "transform", v1.CenterCrop(4)),
    ],
    ids=["was None", "was the class's", "of a step", "another step", "one more step", "the transform"],
)
def test_every_kind_of_setting_is_followed(edit, name):
    class Configured(Photos):
        scale = 1

        def __getitem__(self, index):
            return super().__getitem__(index)[0].size, index * self.scale, self.limit

    source = Configured(v1.Compose([v1.Resize(8)]))
    source.limit = None
    dataset = cache(source, name)
    before = dataset[2], dataset[2]
    edit(source)
    assert dataset[2] == source[2] not in before and stats(dataset).cached == 1


def test_outdated_samples_give_their_memory_back_in_every_fold(name):
    source = Scaled()
    folds = [cache(Subset(source, range(start, 40, 2)), name) for start in (0, 1)]
    for fold in folds:
        read_all(fold)
    source.scale = 2
    assert folds[0][1] == 4 and stats(folds[1]).nbytes == 0
    assert folds[1][1] == 6 and stats(ConcatDataset(folds)).cached == 2 and held_caches(name) == 1


def test_a_kept_cache_stays_as_it_was_and_later_states_are_not_kept(tmp_path, name):
    options = {"keep": True, "directory": tmp_path}
    read_all(dataset := cache(source := Scaled(), name, **options))
    source.scale = 2
    assert read_all(dataset) == list(range(0, 80, 2))
    dataset.close()
    later = cache(Scaled(), name, **options)
    assert stats(later).cached == 40 and read_all(later) == list(range(40))
    assert len(list(tmp_path.rglob("*.kept"))) == 1


@pytest.mark.parametrize("loader", LOADERS)
def test_a_source_that_changes_in_every_pass_runs_as_written_until_it_rests(loader, name):
    dataset = cache(source := Scaled(), name)
    with pytest.warns(OnecopyWarning, match="self.scale keeps changing") as caught:
        for source.scale in range(1, 7):
            assert one_pass(loader, dataset) == read_all(source)
    assert len(caught) == 1 and stats(dataset).cached == 0
    assert one_pass(loader, dataset) == read_all(source) and stats(dataset).cached == 40


def test_a_mode_that_draws_runs_as_written_at_the_size_that_was_asked_for(name):
    class Noisy(Photos):
        is_training = False

        def __getitem__(self, index):
            return super().__getitem__(index)[0], random.random() if self.is_training else 0

    dataset = cache(source := Noisy(None), name, size=(8, 8))
    read_all(dataset)
    source.is_training = True
    with pytest.warns(OnecopyWarning, match="runs as written"):
        samples = [dataset[1] for _ in range(30)]
    assert {image.size for image, _ in samples} == {(8, 8)} and len({draw for _, draw in samples}) == 30
    source.is_training = False
    assert [draw for _, draw in next(iter(DataLoader(dataset, 12, collate_fn=list)))] == [0] * 12
    assert stats(dataset).cached == 12


def set_scale(number):
    get_worker_info().dataset.scale = 3


@pytest.mark.parametrize("loader", LOADERS)
def test_what_a_worker_changes_holds_there_and_is_not_stored(loader, name):
    dataset = cache(Scaled(), name)
    assert dataset[9] == 9
    warnings.filterwarnings("ignore", ".*differs in a worker")
    assert one_pass(loader, dataset, num_workers=1, worker_init_fn=set_scale) == list(range(0, 120, 3))
    assert stats(dataset).cached == 1 and read_all(dataset) == list(range(40))


def test_a_spawned_worker_goes_by_its_own_globals(name, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 100)
    read_all(dataset := cache(Scaled(), name))
    assert one_pass(DataLoader, dataset, num_workers=1, multiprocessing_context="spawn") == list(range(40))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_shared_value_reaches_persistent_workers(loader, name):
    class Steered(Scaled):
        def __getitem__(self, index):
            return index + self.step.value

    source = Steered()
    source.step = multiprocessing.Value("i", 0)
    batches = loader(cache(source, name), 40, num_workers=1, persistent_workers=True, collate_fn=list)
    for source.step.value in (0, 0, 5, 5):
        assert list(batches) == [read_all(source)]


def test_a_file_that_an_attribute_names_is_read_anew_in_the_next_pass(tmp_path, name):
    class Stored(Scaled):
        def __getitem__(self, index):
            return np.load(self.path)[index].item()

    source, labels = Stored(), np.arange(40)
    np.save(path := tmp_path / "labels.npy", labels)
    source.path = path
    datasets = [cache(source, name), cache(copy.copy(source), name, version=1)]
    for dataset in datasets:
        one_pass(DataLoader, dataset)
    labels[17] = -1
    np.save(path, labels)
    later = cache(copy.copy(source), name, version=1)
    for dataset in (later, *datasets):
        assert one_pass(DataLoader, dataset) == labels.tolist()


def test_of_the_files_in_a_config_only_those_that_loads_read_count(tmp_path, name):
    class Configured(Scaled):
        def __getitem__(self, index):
            return np.load(dict(self.config)["labels"])[index].item()

    source, labels = Configured(), np.arange(40)
    source.config = {"labels": tmp_path / "labels.npy", "log": tmp_path / "log.txt"}
    np.save(source.config["labels"], labels)
    source.config["log"].write_text("")
    read_all(dataset := cache(source, name))
    source.config["log"].write_text("one epoch")
    iter(DataLoader(dataset))
    assert stats(dataset).cached == 40
    labels[17] = -1
    np.save(source.config["labels"], labels)
    assert one_pass(DataLoader, dataset) == labels.tolist()


def test_a_transform_in_a_slot_is_followed(name):
    class Slotted:
        __slots__ = ("transform",)

        def __len__(self):
            return 9

        def __getitem__(self, index):
            return self.transform(index)

    source = Slotted()
    source.transform = str
    read_all(dataset := cache(source, name))
    source.transform = float
    assert dataset[3] == 3.0


def test_the_transform_of_a_hugging_face_dataset_inside_is_followed(name):
    import datasets

    class Around(Scaled):
        def __getitem__(self, index):
            return self.labels[index]["x"]

    factor = 1
    rows = datasets.Dataset.from_dict({"x": range(10)})
    dataset = cache(Around(rows.with_transform(lambda batch: {"x": [factor * x for x in batch["x"]]})), name)
    assert dataset[3] == dataset[3] == 3
    factor = 2
    assert dataset[3] == 6


def test_subsets_and_their_parts_are_followed(name):
    whole = ConcatDataset([Scaled(), Scaled(range(100, 110))])
    dataset = cache(fold := Subset(whole, [0, 41]), name)
    assert read_all(dataset) == [0, 101]
    fold.indices = [3, 4, 42]
    assert read_all(dataset) == [3, 4, 102]
    whole.datasets[1] = Scaled(range(200, 210))
    dataset.indices.append(43)
    assert read_all(dataset) == [3, 4, 202, 203] and stats(dataset).cached == 4


def test_a_dataset_that_was_cached_already_is_followed(folder, name):
    photos = onecopy.ImageFolder(folder, v1.CenterCrop(8))
    dataset = cache(Subset(photos, [1]), name)
    photos.transform = v1.CenterCrop(4)
    assert dataset[0][0].size == (4, 4)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_has_settings_of_its_own(duplicate, name):
    read_all(dataset := cache(Scaled(), name))
    twin = duplicate(dataset)
    twin.scale = 2
    assert (twin[3], dataset[3], stats(dataset).cached) == (6, 3, 40)


def test_an_assigned_transform_holds_while_the_rest_of_the_source_is_followed(name):
    train = cache(source := Photos(v1.RandomCrop(8)), name)
    validation = train.with_transform(v1.CenterCrop(6))
    other = cache(source, name)
    other.transform = v1.CenterCrop(5)
    source.mode = "L"
    images = [each[1][0] for each in (train, validation, other)]
    assert [(image.width, image.mode) for image in images] == [(8, "L"), (6, "L"), (5, "L")]
    source.transform = v1.CenterCrop(4)  # The later assignment holds, but not against `with_transform`.
    assert [each[1][0].width for each in (train, validation, other)] == [4, 6, 4]


def test_a_format_that_is_set_in_place_is_followed(name):
    import datasets

    source = datasets.Dataset.from_dict({"x": range(10)}).with_transform(lambda batch: batch)
    read_all(dataset := cache(source, name))
    source.set_transform(lambda batch: {"x": [-x for x in batch["x"]]})
    assert dataset[3] == {"x": -3}
    dataset.set_format("torch")
    assert torch.is_tensor(dataset[3]["x"])


class TestOwnState:
    def test_a_counter_that_decides_something_runs_as_written(self, name):
        class WarmsUp(Scaled):
            def __getitem__(self, index):
                self.scale += 1
                return index if self.scale < 50 else -index

        with pytest.warns(OnecopyWarning, match=r"changes self\.scale, which later loads read"):
            dataset = cache(WarmsUp(), name)
        assert (read_all(dataset)[-1], read_all(dataset)[-1]) == (39, -39)

    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("length", [40, 400])
    def test_a_table_that_loads_write_notes_into_is_followed(self, length, workers, name):
        class Notes(Scaled):
            def __getitem__(self, index):
                self.labels[index]["seen"] = True
                return self.labels[index]["label"]

        source = Notes([{"label": index} for index in range(length)])
        dataset = cache(source, name)
        one_pass(DataLoader, dataset, num_workers=workers)
        source.labels[17]["label"] = -1
        for _ in range(2):
            assert one_pass(DataLoader, dataset, num_workers=workers) == [
                row["label"] for row in source.labels
            ]
        assert stats(dataset).cached == length

    def test_a_cached_property_is_followed_once_it_has_a_value(self, name):
        class Lazy(Scaled):
            table = cached_property(lambda self: list(range(40)))

            def __getitem__(self, index):
                return self.table[index]

        read_all(dataset := cache(source := Lazy(), name))
        source.table[17] = -1
        assert dataset[17] == -1

    def test_a_scratch_attribute_is_no_change(self, name):
        class Scratch(Scaled):
            def __getitem__(self, index):
                self.latest = np.full(3, index)
                return self.latest.sum()

        dataset = cache(Scratch(), name)
        assert one_pass(DataLoader, dataset, num_workers=1)[2] == 6 and stats(dataset).cached == 40

    def test_a_buffer_that_a_random_step_reads_is_refused(self, name):
        class Mosaics(Scaled):
            def __getitem__(self, index):
                self.recent.append(index)
                return self.transform(index)

        source = Mosaics()
        source.recent, source.transform = [], lambda index: (index, random.choice(source.recent))
        with pytest.raises(RandomSourceError, match=r"changes self\.recent, which a step"):
            cache(source, name)

    def test_a_cache_of_its_own_a_first_value_and_a_log_are_no_change(self, name):
        class Lazy(Scaled):
            @cached_property
            def shift(self):
                return 1

            def __getitem__(self, index):
                if self.table is None:
                    self.table = np.arange(40)
                self.log.append(index)
                return self.held.setdefault(index, self.table[index] + self.shift)

        source = Lazy()
        source.table, source.held, source.log = None, {}, []
        dataset, fold = cache(source, name), cache(Subset(source, [3]), name)
        assert source[5] == 6 and fold[0] == 4
        assert read_all(dataset) == read_all(dataset) == list(range(1, 41))
        assert stats(dataset).cached == 40 and held_caches(name) == 1

    def test_a_change_that_one_load_makes_reaches_the_hits(self, name):
        class Switches(Scaled):
            def __getitem__(self, index):
                if index == 17:
                    self.scale = 2
                return super().__getitem__(index)

        order = [3, 3, 17, 3, 4]
        dataset = cache(Switches(), name)
        assert [dataset[index] for index in order] == [3, 3, 34, 6, 8]


class TestChecks:
    @pytest.mark.parametrize("loader", LOADERS)
    def test_hidden_state_is_dropped_once_and_then_read_as_written(self, loader, name):
        with multiprocessing.Manager() as manager:

            class Managed(Scaled):
                def __getitem__(self, index):
                    return index + self.shift()

            source, state = Managed(), manager.dict(shift=0)
            source.shift = lambda: state["shift"]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                dataset = cache(source, name)
                for state["shift"] in (0, 0, 1, 1, 2, 3):
                    assert one_pass(loader, dataset) == read_all(source)
        said = [str(each.message) for each in caught]
        assert sum("are dropped" in text for text in said) == sum("second time" in text for text in said) == 1

    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("loader", LOADERS)
    def test_later_passes_load_one_sample_for_each_process(self, loader, workers, source, name):
        batches = loader(cache(source, name), 4, num_workers=workers)
        list(batches)
        source.take_loads()
        for _ in range(3):
            list(batches)
        assert source.take_loads().total() == 3 * (workers if workers and loader is DataLoader else 1)

    def test_a_clock_that_ticks_after_the_probes_is_noticed(self, name):
        class Timed(Scaled):
            def __getitem__(self, index):
                return time.monotonic() if index == 17 else 0.0

        dataset = cache(Timed(), name)
        with pytest.warns(OnecopyWarning, match="differs"):
            assert len({dataset[17] for _ in range(10)}) == 10

    def test_a_read_that_failed_is_not_stored(self, tmp_path, name):
        class Forgiving(Scaled):
            def __getitem__(self, index):
                try:
                    return int((tmp_path / str(index)).read_text())
                except OSError:
                    return -1

        for index in set(range(40)) - {17}:
            (tmp_path / str(index)).write_text(str(index))
        dataset = cache(Forgiving(), name)
        with pytest.warns(OnecopyWarning, match="sample 17 .* reads failed"):
            assert (dataset[0], dataset[0], dataset[17]) == (0, 0, -1)
        (tmp_path / "17").write_text("17")
        assert dataset[17] == 17


class TestScope:
    def test_a_call_that_runs_again_starts_afresh_and_says_so_once(self, name):
        read_all(first := cache(Scaled(), name))
        with pytest.warns(OnecopyWarning, match="version=") as caught:
            later = [cache(Scaled(), name) for _ in range(2)]
        assert [stats(each).cached for each in (first, *later)] == [40, 0, 0] and len(caught) == 1

    def test_a_change_does_not_lead_into_the_cache_of_another_call(self, name):
        first, second = Scaled(), Scaled()
        first.scale = 2
        read_all(old := cache(first, name))
        new = cache(second, name)
        second.scale = 2
        assert new[3] == 6 and (stats(old).cached, stats(new).cached) == (40, 1)


class TestBatches:
    def test_a_setting_that_only_getitems_reads_is_followed(self, name):
        class Optional(Scaled):
            def __getitems__(self, indices):
                return sorted(indices) if self.sorts else indices

        source = Optional()
        source.sorts = False
        loader = DataLoader(cache(source, name), 3, sampler=[2, 0, 1])
        assert next(iter(loader)).tolist() == [2, 0, 1]
        source.sorts = True
        with pytest.warns(OnecopyWarning, match="__getitems__"):
            assert next(iter(loader)).tolist() == [0, 1, 2]

    class Mixed(Scaled):
        def __getitems__(self, indices):
            return [self[index] + 1000 * len(indices) for index in indices]

    class Bulk(Scaled):
        def __getitems__(self, indices):
            return [self.labels[index] * self.scale for index in indices]

    class Sorted(Scaled):
        def __getitems__(self, indices):
            return sorted(indices, reverse=True)

    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("loader", LOADERS)
    @pytest.mark.parametrize(("kind", "cached"), [(Mixed, 20), (Bulk, 20), (Sorted, 0)])
    def test_getitems_works_as_without_the_cache(self, kind, cached, loader, workers, name):
        fold = Subset(kind(), range(10, 30))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dataset = cache(fold, name, sample_transform=float)
        for _ in range(2):
            assert one_pass(loader, dataset, num_workers=workers) == one_pass(DataLoader, fold)
        assert (stats(dataset).cached, len(caught)) == (cached, not cached)

    class Filtering(Scaled):
        """Sample 14, which is no probe, is one that only its batches leave out or change."""

        def __init__(self, way):
            super().__init__()
            self.way, self.odd = way, 14

        def load(self, index):
            if self.way == "broken" and index == 14:
                raise OSError("cut short")
            return self.labels[index]

        def __getitem__(self, index):
            return self.load(index)

        def __getitems__(self, indices):
            if self.way == "changed":
                return [-1 if index == self.odd else self.load(index) for index in indices]
            return [self.load(index) for index in indices if index != self.odd]

    @pytest.mark.parametrize("warmed", [False, True])
    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("loader", LOADERS)
    @pytest.mark.parametrize("way", ["left out", "changed", "broken"])
    def test_getitems_may_treat_one_sample_otherwise(self, way, loader, workers, warmed, name):
        warnings.filterwarnings("ignore", ".*differs from __getitems__")
        source = self.Filtering(way)
        dataset, expected = cache(source, name), one_pass(DataLoader, source)
        assert 14 not in expected
        if warmed:
            assert [dataset[index] for index in range(40) if index != 14 or way != "broken"][13] == 13
        for _ in range(2):
            assert one_pass(loader, dataset, num_workers=workers) == expected
        assert stats(dataset).cached == 38 + warmed
        assert way == "broken" or dataset[14] == 14

    @pytest.mark.parametrize("version", [None, 1])
    def test_a_stored_sample_is_left_out_once_getitems_leaves_it_out(self, version, name):
        source = self.Filtering("left out")
        source.odd = None
        dataset = cache(source, name, version=version)
        assert one_pass(DataLoader, dataset) == list(range(40))
        source.odd = 14
        with pytest.warns(OnecopyWarning, match="sample 14 .* differs from __getitems__"):
            assert one_pass(DataLoader, dataset) == [index for index in range(40) if index != 14]

    def test_a_source_that_changes_in_every_pass_runs_as_written(self, name):
        dataset = cache(source := self.Bulk(), name)
        with pytest.warns(OnecopyWarning, match="self.scale keeps changing"):
            for source.scale in range(1, 7):
                assert one_pass(DataLoader, dataset) == read_all(source)
        assert stats(dataset).cached == 0

    def test_getitems_with_a_random_transform_is_cached_and_stays_random(self, name):
        class Flipped(Photos):
            def __getitems__(self, indices):
                return [Photos.__getitem__(self, index) for index in indices]

        source = Flipped(v1.Compose([v1.RandomCrop(8), v1.PILToTensor()]))
        dataset = cache(source, name)
        first, second = (next(iter(DataLoader(dataset, len(source))))[0] for _ in range(2))
        assert stats(dataset).cached == len(source) and not first.equal(second)

    @pytest.mark.parametrize("loader", LOADERS)
    def test_a_transform_of_hugging_faces_gets_the_whole_batch(self, loader, name):
        import datasets

        def pad(batch):
            longest = max(map(len, batch["words"]))
            return {"ids": [torch.tensor(each + [0] * (longest - len(each))) for each in batch["words"]]}

        source = datasets.Dataset.from_dict(
            {"words": [[1] * (1 + i // 3) for i in range(16)]}
        ).with_transform(pad)
        dataset, expected = cache(source, name), [batch["ids"].tolist() for batch in DataLoader(source, 4)]
        for _ in range(2):
            assert [batch["ids"].tolist() for batch in loader(dataset, 4, num_workers=0)] == expected
        assert stats(dataset).cached == 16 and dataset[5]["ids"].tolist() == [1, 1]


def test_interpolation_gives_the_pixels_of_the_sources_own_resize(name):
    source = Photos(v1.Resize(20, v1.InterpolationMode.LANCZOS))
    sharp, soft = (cache(source, name, size=20, interpolation=each) for each in ("lanczos", "bilinear"))
    assert pickle.loads(pickle.dumps(sharp))[1][0].tobytes() == source[1][0].tobytes() != soft[1][0].tobytes()
