import copy
import multiprocessing
import os
import pickle
import random
import threading
import warnings
from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from support import Logged, Photos, Values, photo, run
from support.faults import own_files
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from torchvision import transforms as v1
from torchvision.transforms import v2

import onecopy
from onecopy import OnecopyError, OnecopyWarning, RandomSourceError, SampleError, cache, stats

METHODS = ["fork", "spawn", "forkserver"]
Pair = namedtuple("Pair", "image label")


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("method", METHODS)
def test_each_sample_is_loaded_once_whatever_the_workers(method, source, name):
    dataset = cache(source, name)
    assert sum(source.take_loads().values()) <= 16
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=2, multiprocessing_context=method)
    for arrays, labels in loader:
        assert arrays[:, 0, 0].tolist() == labels.tolist()
    assert [label for _, label in read_all(dataset)] == list(range(24))
    assert source.take_loads() == dict.fromkeys(range(24), 1) | {0: 2}  # The first hit is checked.
    assert (stats(dataset).total, stats(dataset).cached, stats(dataset).failed) == (24, 24, 0)


def test_ranks_share_one_cache(source, name, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import pathlib, sys, onecopy, support, torch.distributed as dist\n"
        "import torchvision  # If imported later, torch.distributed.nn holds the group for ever.\n"
        "dist.init_process_group('gloo')\n"
        "source = support.Logged(pathlib.Path(sys.argv[1])); source.rank = dist.get_rank()\n"
        "dataset = onecopy.cache(source, sys.argv[2]); sampler = onecopy.DistributedSampler(dataset)\n"
        "dist.barrier(); source.rank or source.take_loads(); dist.barrier()\n"
        "for epoch in range(3):\n"
        "    sampler.set_epoch(epoch)\n"
        "    assert all(dataset[i][1] == i for i in sampler)\n"
        "    dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    run(script, tmp_path, name, ranks=2)
    loads = source.take_loads()
    assert len(loads) == 24 and 24 + 2 <= loads.total() <= 24 + 2 * 2  # Each rank checks a hit or two.


def _report(dataset, queue):
    queue.put(stats(dataset).cached)


def test_a_temporary_dataset_reaches_a_spawned_child_full(source, name):
    context = multiprocessing.get_context("spawn")
    queue, dataset = context.SimpleQueue(), cache(source, name)
    read_all(dataset)
    child = context.Process(target=_report, args=(dataset, queue))
    child.start()
    dataset.close()
    assert queue.get() == 24
    child.join()


def test_the_caller_owns_what_it_reads(name):
    original = {"array": np.ones(5), "tensor": torch.ones(5), "list": [1]}
    dataset = cache(Values([original]), name)
    for _ in range(3):
        sample = dataset[0]
        assert sample["array"].sum() == sample["tensor"].sum() == 5 and sample["list"] == [1]
        sample["array"] += 1
        sample["tensor"] += 1
        sample["list"].append(2)
    assert original["array"].sum() == 5


def test_transforms_run_after_the_cache(name):
    tuples = cache(Values([Pair(1, 2)]), name, transform=lambda x: x * 10, sample_transform=lambda s: [*s, 3])
    assert tuples[0] == [10, 2, 3]
    assert tuples.with_transform(lambda x: -x, sample_transform=None)[0] == Pair(-1, 2)
    assert cache(Values([[1, 2]]), name, transform=len)[0] == 2


def test_closing_one_view_leaves_the_other(source, name):
    train = cache(source, name)
    validation = train.with_transform(np.sum)
    read_all(train)
    train.close()
    train.close()
    with pytest.raises(OnecopyError, match="closed"):
        train[0]
    assert stats(validation).cached == 24
    validation.close()
    assert stats(cache(source, name)).cached == 0


def test_dropping_a_dataset_frees_its_cache_and_descriptors(source, name):
    cache(source, name)[0]
    before = len(own_files())
    for _ in range(5):
        dataset = cache(Subset(source, [0, 1]), name)
        assert stats(dataset).cached == 0
        read_all(dataset)
        del dataset
    assert len(own_files()) <= before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_copy_reads_the_same_cache(duplicate, source, name):
    dataset = cache(source, name)
    duplicate(dataset)[3]
    assert stats(dataset).cached == 1


def test_folds_share_their_leaves(tmp_path, name):
    (tmp_path / "b").mkdir()
    first, second = Logged(tmp_path, 10), Logged(tmp_path / "b", 6)
    folds = [cache(part, name) for part in random_split(ConcatDataset([first, second]), [8, 8])]
    whole = cache(ConcatDataset([second, first]), name)
    read_all(folds[0])
    assert (stats(folds[0]).total, stats(folds[0]).cached, stats(folds[1]).cached) == (8, 8, 0)
    assert (stats(whole).total, stats(whole).cached) == (16, 8)
    assert stats(ConcatDataset([whole, *folds])).total == 16


def test_leaves_that_look_alike_are_not_mixed_up(name):
    first, second = list(range(100)), [0, -1, *range(2, 100)]
    dataset = cache(ConcatDataset([Values(first), Values(second)]), name)
    assert read_all(dataset) == first + second


def test_attributes_are_read_and_assigned_on_the_source(name):
    dataset = cache(source := Photos(None), name)
    assert dataset.targets == [0, 1, 2] * 4 and dataset[1][1] == 1
    dataset.targets = [7] * 12
    assert source.targets == [7] * 12 and dataset[1][1] == 7


class TestKeys:
    @staticmethod
    def shares(name, first, second, version=1):
        one = cache(first, name, version=1)
        one[1]
        return stats(cache(second, name, version=version)).cached == 1

    @pytest.mark.parametrize(
        "table", [list, np.array, torch.tensor, pd.Series, lambda v: pd.DataFrame({"a": v})]
    )
    def test_tables_count_by_value(self, table, name):
        sources = [Values(range(50)) for _ in range(3)]
        for source, values in zip(sources, ([0] * 50, [0] * 50, [0, 1] + [0] * 48)):
            source.table = table(values)
        assert self.shares(name, sources[0], sources[1])
        assert not self.shares(name, sources[0], sources[2])

    def test_an_edited_resize_or_version_gets_its_own_cache(self, name):
        assert self.shares(name, Photos(v1.Resize(20)), Photos(v1.Resize(20)))
        assert not self.shares(name, Photos(v1.Resize(20)), Photos(v1.Resize(21)))
        assert not self.shares(name, Photos(None), Photos(None), version=2)

    def test_a_wrapped_datasets_tables_count(self, name):
        first, second = Values(range(50)), Values(range(50))
        first.base, second.base = Photos(None, 7), Photos(None, 7)
        second.base.rank = 1
        assert self.shares(name, first, second)
        second.base.targets[2] = 9
        assert not self.shares(name, first, second)

    @pytest.mark.parametrize(
        "hold",
        [
            lambda labels: TensorDataset(torch.zeros(50), labels),
            lambda labels: StackDataset(x=Values(range(50)), y=labels.tolist()),
            lambda labels: StackDataset(
                ConcatDataset([TensorDataset(labels[:20]), TensorDataset(labels[20:])])
            ),
        ],
    )
    def test_tables_inside_containers_count(self, hold, name):
        edited = torch.zeros(50).index_fill(0, torch.tensor(5), 1)
        assert self.shares(name, hold(torch.zeros(50)), hold(torch.zeros(50)))
        assert not self.shares(name, hold(torch.zeros(50)), hold(edited))

    def test_shapes_tell_random_sources_apart(self, name):
        class Noise(Values):
            def __getitem__(self, index):
                return torch.rand(super().__getitem__(index))

        small = cache(Noise([4] * 9), name, allow_random=True)
        assert (len(small[0]), len(cache(Noise([9] * 9), name, allow_random=True)[0])) == (4, 9)

    def test_a_probe_that_fails_on_one_rank_leads_to_the_same_cache(self, source, name):
        source.fail(0)
        troubled = cache(source, name)
        source.fail()
        read_all(cache(source, name))
        assert stats(troubled).cached == 24


class TestSplitting:
    @pytest.mark.parametrize("module", [v1, v2])
    def test_the_steps_before_the_first_random_one_are_cached(self, module, name):
        steps = [module.Resize((20, 20)), module.RandomCrop(12), module.PILToTensor()]
        source = Photos(transform := module.Compose(steps))
        dataset = cache(source, name)
        assert len({dataset[0][0].numpy().tobytes() for _ in range(20)}) > 1
        assert dataset[0][0].shape == (3, 12, 12)
        assert dataset.with_transform(None)[0][0].tobytes() == photo(0).resize((20, 20), 2).tobytes()
        assert source.transform is transform and transform.transforms == steps

    def test_floats_are_made_after_the_cache(self, name):
        dataset = cache(Photos(v1.Compose([v1.ToTensor(), v1.RandomErasing()])), name)
        assert dataset[0][0].dtype == torch.float32
        assert stats(dataset).nbytes < 60 * 80 * 4

    def test_a_step_with_its_own_generator_is_random(self, name):
        rng = np.random.default_rng(0)
        dataset = cache(Photos(lambda image: np.asarray(image)[rng.integers(60)]), name)
        assert len({dataset[0][0].tobytes() for _ in range(20)}) > 1

    @pytest.mark.parametrize("work", [lambda image: image.mul_(2), lambda image: image.float()])
    def test_a_source_that_works_on_the_result_is_refused(self, work, name):
        class Doubles(Photos):
            def __getitem__(self, index):
                image, label = super().__getitem__(index)
                return work(image), label

        with pytest.raises(RandomSourceError, match="transform="):
            cache(Doubles(v1.Compose([v1.RandomCrop(8), v1.ToTensor()])), name)

    def test_a_transform_that_no_probe_meets_is_not_frozen(self, name):
        class Minority(Photos):
            def __getitem__(self, index):
                return super().__getitem__(index) if index == 1 else (photo(0), 0)

        dataset = cache(Minority(v1.RandomRotation(9), 40), name)
        assert dataset[2][1] == 0
        with pytest.warns(OnecopyWarning, match="sample 1 .* is not cached.*draws from torch"):
            assert len({dataset[1][0].tobytes() for _ in range(10)}) > 1

    def test_a_wrapper_that_delegates_its_attributes(self, name):
        class Wrapper(Values):
            def __getattr__(self, attribute):
                return getattr(self._box["values"], attribute)

        assert cache(Wrapper([5, 6]), name).index(6) == 1

    @pytest.mark.parametrize("how", ["seed", "assignment", "method", "closure"])
    def test_a_transform_that_the_source_steers_is_not_moved(self, how, name):
        class Steers(Photos):
            def crop(self, image):
                return image.crop(self.box)

            def __getitem__(self, index):
                with torch.random.fork_rng(devices=[]) if how == "seed" else nullcontext():
                    if how == "seed":
                        torch.default_generator.manual_seed(index)
                    if how == "assignment":
                        self.transform.p = index % 2
                    self.box = (index, 0, index + 8, 8)
                    return super().__getitem__(index)

        source = Steers(v1.RandomHorizontalFlip())
        if how in ("method", "closure"):
            crop = source.crop if how == "method" else lambda image: source.crop(image)
            source.box, source.transform = (0, 0, 8, 8), v1.Compose([v1.Lambda(crop), v1.RandomInvert(0)])
        with pytest.raises(RandomSourceError, match="seeds it or sets it up"):
            cache(source, name)
        frozen = cache(source, name, allow_random=True)
        assert all(frozen[index][0].tobytes() == source[index][0].tobytes() for index in range(12))

    def test_a_denoiser_gets_its_clean_image_too(self, name):
        class Denoise(Photos):
            def __getitem__(self, index):
                clean = torch.ones(3, 9, 9)
                return self.transform(clean), clean

        noisy, clean = cache(Denoise(v1.RandomErasing(1)), name)[1]
        assert (noisy.min(), clean.min()) == (0, 1)

    def test_a_source_may_ask_what_its_transform_is(self, name):
        class Asks(Photos):
            def __getitem__(self, index):
                return self.transform(photo(index)) if isinstance(self.transform, v1.Compose) else None

        assert cache(Asks(v1.Compose([v1.Resize((8, 8))])), name)[1].size == (8, 8)

    def test_every_miss_checks_the_split(self, name):
        class Skips(Photos):
            def __getitem__(self, index):
                return (photo(0), 0) if index == 1 else super().__getitem__(index)

        dataset = cache(Skips(v1.RandomCrop(8), 40), name, on_error="substitute")
        with pytest.warns(OnecopyWarning, match="does not call its transform"):
            assert dataset[1][0].size == (80, 60)
        assert stats(dataset).cached == 0


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: torch.rand(()), lambda: os.urandom(8)]
)
def test_a_random_source_is_refused_and_the_generators_stay(draw, name):
    class Noisy(Values):
        def __getitem__(self, index):
            return draw()

    def states():
        return random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist()

    before = states()
    with pytest.raises(RandomSourceError, match=r"transform=.*allow_random=True"):
        cache(Noisy(range(5)), name)
    assert states() == before
    frozen, same = (cache(Noisy(range(5)), name, allow_random=True, version=1) for _ in range(2))
    assert frozen[0] == frozen[0] == same[0]


class TestFailures:
    def test_an_error_names_the_sample_and_the_cache_stays_usable(self, source, name):
        dataset = cache(source, name)
        source.fail(5)
        with pytest.raises(SampleError, match=r"sample 5 .*the mount is away.*substitute"):
            list(DataLoader(dataset, 4, num_workers=1))
        assert dataset[6][1] == 6

    def test_a_substitute_is_never_stored(self, source, name):
        dataset = cache(source, name, on_error="substitute")
        source.fail(5)
        with pytest.warns(OnecopyWarning, match="sample 5 .*the mount is away"):
            assert dataset[5][1] == dataset[5][1] == 6
        assert stats(dataset).failed == 1
        source.fail()
        assert dataset[5][1] == 5
        assert stats(dataset).failed == 0

    def test_a_substitute_stays_inside_the_fold(self, source, name):
        source.fail(5)
        with pytest.warns(OnecopyWarning):
            assert cache(Subset(source, [5, 20]), name, on_error="substitute")[0][1] == 20

    @pytest.mark.filterwarnings("ignore")
    def test_five_failures_in_a_row_raise(self, source, name):
        dataset = cache(source, name, on_error="substitute")
        source.fail(3, 4, 5, 6, 7)
        assert dataset[4][1] == 8
        with pytest.raises(SampleError, match="5 samples in a row"):
            dataset[3]

    def test_a_sample_that_cannot_be_pickled(self, name):
        dataset = cache(Values([1, threading.Lock()]), name)
        with pytest.raises(SampleError, match=r"sample 1 .*cannot be pickled"):
            dataset[1]
        assert dataset[0] == 1


def test_a_full_cache_warns_once_and_still_gives_every_sample(source, name):
    dataset = cache(source, name, max_bytes="30kB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [label for _, label in read_all(dataset)] == list(range(24))
        source.take_loads()
        read_all(dataset)
    assert ["is full" in str(note.message) for note in caught] == [True]
    assert stats(dataset).cached == 5 and stats(dataset).nbytes <= 30_000
    assert sorted(source.take_loads()) == [0, *range(5, 24)]  # The first hit is checked.


def test_indices_behave_as_a_lists(name):
    dataset = cache(Values([10, 11, 12]), name)
    assert (dataset[-1], dataset[np.int64(1)], dataset[torch.tensor(0)], list(dataset)) == (
        12,
        11,
        10,
        [10, 11, 12],
    )
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            dataset[index]
    assert dataset[1:] == [11, 12]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Stream(), {}, "iterable dataset"),
        ([1], {"name": "a/b"}, "no slashes"),
        ([1], {"name": "a\x1b[2J"}, r"a\\x1b"),
        ([1], {"name": ""}, "1 to 200"),
        ([1], {"max_bytes": "80 bananas"}, "'80 bananas' is not a size"),
        ([1], {"on_error": "skip"}, "'raise' or 'substitute'"),
        ([1], {"transform": [len]}, "callable"),
        (range(2**33), {}, "at most 4,294,967,296"),
    ],
)
def test_bad_arguments_name_the_way_out(dataset, options, message, name):
    with pytest.raises(OnecopyError, match=message):
        cache(dataset, **{"name": name, **options})


class Labelled:
    def __init__(self, targets, target_transform=None):
        self.targets, self.target_transform = targets, target_transform

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        label = int(np.asarray(self.targets).reshape(-1)[index])
        return 1 / (label + 1), self.target_transform(label) if self.target_transform else label


def relabel(table, row, label):
    getattr(table, "iloc", table)[row] = label
    return table


def test_harmless_changes_cost_no_load_and_no_error(source, name):
    source.nodata, source.frame = np.nan, pd.DataFrame({"label": range(len(source))})
    dataset = cache(source, name)
    source.take_loads()
    source.frame["prediction"] = 0.5
    read_all(dataset)
    assert source.take_loads() == dict.fromkeys(range(len(source)), 1)


def test_a_repaired_row_is_no_edit(name):
    source = Labelled(relabel(list(range(40)), 2, -1))
    dataset = cache(source, name)
    with pytest.raises(SampleError, match="ZeroDivisionError"):
        dataset[2]
    source.targets[2] = 2
    assert dataset[2][1] == 2


def test_a_table_that_the_source_itself_fills_is_no_edit(name):
    class Remembering(Labelled):
        def __getitem__(self, index):
            self.seen[index] = True
            return super().__getitem__(index)

    source = Remembering(list(range(40)))
    source.seen = [False] * 40
    for _ in range(2):  # The second time, the probes have nothing left to write.
        dataset = cache(source, name, max_bytes=0)
    with pytest.warns(OnecopyWarning, match="is full"):
        assert [label for _, label in read_all(dataset) + read_all(dataset)] == 2 * list(range(40))


def test_a_target_transform_counts_for_labels_that_no_probe_has(name):
    first, same, other = (
        cache(
            Labelled(list(range(20)) * 2, lambda label, lost=lost: -1 if label == lost else label),
            name,
            version=1,
        )
        for lost in (2, 2, 3)
    )
    assert (first[2][1], other[2][1], stats(same).cached) == (-1, 2, 1)


def test_targets_that_are_no_classes_neither_split_the_cache_nor_are_all_read(source, name):
    gaps = [cache(Labelled(np.array([1, 2, 0, 3, 1, np.nan] * 10), str), name, version=1) for _ in range(4)]
    gaps[0][1]
    assert [stats(each).cached for each in gaps] == [1] * 4
    cache(Labelled(list(range(500)), lambda label: source[0][1]), name)
    assert source.take_loads() == {0: 16}


def test_stats_of_a_plain_dataset_says_so():
    with pytest.raises(OnecopyError, match="holds no onecopy cache"):
        stats(Values([1]))


def test_another_platform_is_named(monkeypatch, name):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(OnecopyError, match="needs Linux.*darwin"):
        onecopy.cache([1], name)


def test_importing_changes_no_global_setting():
    code = """if True:
        import multiprocessing as m, cv2, torch, PIL.Image, PIL.ImageFile
        def settings():
            return (m.get_start_method(True), cv2.getNumThreads(), torch.get_num_threads(),
                    torch.multiprocessing.get_sharing_strategy(), torch.get_rng_state().tolist(),
                    PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES)
        before = settings()
        from onecopy import *
        print(settings() == before)
    """
    assert run("-c", code) == "True\n"
