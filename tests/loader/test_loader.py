import gc
import io
import os
import random
import subprocess
import threading
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import Photos, Values, make_folder, photo, start
from support.batches import assert_like_stock, assert_same
from torch.utils import data
from torch.utils._pytree import tree_flatten
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy import DistributedSampler, ImageFolder, Loader, OnecopyError, SampleError, cache, stats, warm
from onecopy.storage.folder import LocalFolder
from onecopy.system.cpus import cpus_for_process

Pair = namedtuple("Pair", "image label")
NORMALIZE = v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.25, 0.3])
CROP = v1.CenterCrop(32)
FUSED = v1.Compose([v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor(), NORMALIZE])
cuda = pytest.mark.cuda


def mirror(image):
    return image.transpose(0)


def shaken(image):
    return image.rotate(random.random() + np.random.rand() + 20 * torch.rand(()).item())


MIXED = v1.Compose([v1.RandomResizedCrop(24), shaken, v1.RandomHorizontalFlip(), v1.ToTensor()])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("steps", "on_threads"),
    [
        ([CROP, v1.PILToTensor()], True),
        ([v1.ToTensor(), CROP, NORMALIZE, v1.RandomVerticalFlip(1)], True),
        ([v2.ToImage(), v2.CenterCrop(32), v2.ToDtype(torch.float32, scale=True), NORMALIZE], True),
        ([CROP, v1.PILToTensor(), v2.ToDtype(torch.float32), v2.ToPureTensor()], True),
        ([CROP, mirror, v1.ToTensor(), NORMALIZE], False),
        ([CROP, np.array, v1.ToTensor()], False),
        ([CROP, v1.ToTensor(), torch.sqrt, NORMALIZE], False),
        ([v1.ToTensor(), NORMALIZE, v1.CenterCrop(100)], False),
        ([CROP, v1.PILToTensor(), v2.ToDtype(torch.float16, scale=True)], True),
        ([CROP, v1.PILToTensor(), v2.ToDtype(torch.float64, scale=True)], False),
        ([lambda image: {"size": image.size}], False),
    ],
)
def test_it_yields_what_dataloader_yields(folder, steps, on_threads, workers):
    text = assert_like_stock(
        ImageFolder(folder, v1.Compose(steps), lambda label: label * 2.0), workers=workers
    )
    assert text.startswith("Every step is fused") == on_threads


def test_it_reads_through_subsets_concatenations_and_wrappers(folder, name):
    plain = ImageFolder(folder, v1.Compose([CROP, v1.ToTensor()]))
    normalized = plain.with_transform(v1.Compose([CROP, v1.ToTensor(), NORMALIZE]))
    own = cache(Photos(None), name, transform=v1.Compose([CROP, v1.ToTensor()]), thread_safe=True)
    whole = data.Subset(data.ConcatDataset([plain, normalized, own]), torch.randperm(36)[:30])
    assert "Every step is fused" in assert_like_stock(cache(whole, name, transform=NORMALIZE), drop_last=True)
    stock = datasets.ImageFolder(folder, plain.transform)
    assert "its own __getitem__" in assert_like_stock(data.ConcatDataset([plain, stock]))


def test_edited_samples_and_a_new_transform_count_from_the_next_pass(folder):
    dataset = ImageFolder(folder, v1.Compose([CROP, v1.ToTensor()]))
    loader = Loader(dataset, 4)
    list(loader)
    dataset.samples = [(path, label + 5) for path, label in dataset.samples[::-2]]
    dataset.transform = v1.Compose([v1.CenterCrop(8), v1.PILToTensor()])
    assert_same(list(loader), list(data.DataLoader(dataset, 4)))


def test_overridden_methods_and_subclassed_steps_are_honoured(folder):
    class Indexed(ImageFolder):
        def __getitem__(self, index):
            return (*super().__getitem__(index), index)

    class Blank(v1.CenterCrop):
        def forward(self, image):
            return super().forward(image).point(lambda _: 7)

    assert "Indexed has its own __getitem__" in assert_like_stock(Indexed(folder, v1.ToTensor(), size=(8, 8)))
    assert "Blank runs as written" in assert_like_stock(
        ImageFolder(folder, v1.Compose([Blank(8), v1.ToTensor()]))
    )


@pytest.mark.parametrize("module", [v1, v2])
def test_grayscale_of_a_gray_tensor_has_torchvisions_channels(module, name):
    dataset = cache(Photos(v1.PILToTensor(), mode="L"), name, transform=module.Grayscale(3))
    assert_like_stock(dataset, workers=0)


@pytest.mark.parametrize("degrees", [90, -90, 270])
def test_a_quarter_turn_of_a_tensor_with_uneven_sides_has_torchvisions_pixels(degrees, name):
    source = Values([v1.PILToTensor()(photo(0, 61, 80))])
    assert_like_stock(cache(source, name, transform=v1.RandomRotation((degrees, degrees))), workers=0)


def test_a_collate_fn_gets_the_datasets_own_samples(folder):
    def describe(samples):
        return [(type(image).__name__, np.asarray(image).tolist(), label) for image, label in samples]

    for last in ([], [v2.ToImage()], [v1.PILToTensor()]):
        assert_like_stock(ImageFolder(folder, v1.Compose([v1.CenterCrop(4), *last])), collate_fn=describe)


BIG = np.arange(3000, dtype=np.float16)


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (BIG + i, i, "name", 0.5),
        lambda i: {"x": torch.full((50, 50), i, dtype=torch.bfloat16), "y": {"z": BIG + i}},
        lambda i: [torch.full((2000,), i), np.float32(i)],
        lambda i: Pair(BIG + i, i),
        lambda i: BIG + i,
        lambda i: (BIG.astype(np.float32) if i == 3 else BIG, tv_tensors.Mask(torch.full((70, 70), i))),
    ],
)
def test_any_cached_samples_are_gathered_and_belong_to_the_caller(sample, name):
    dataset = cache(source := Values([sample(i) for i in range(11)]), name)
    assert "threads take over" in Loader(dataset).explain()
    first = list(data.DataLoader(source, 5))
    assert len(list(Loader(dataset, 5, num_workers=1))) == 3
    assert "gathered from the cache" in assert_like_stock(dataset)
    for leaf in tree_flatten(list(Loader(dataset, 1)))[0]:
        if isinstance(leaf, torch.Tensor):
            leaf.zero_()
    assert_same(list(Loader(dataset, 5)), first)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_users_own_dataset_is_fused_and_gives_the_same_from_processes_and_threads(mode, name):
    steps = [v1.Resize(40), v1.RandomCrop(32, padding=4), v1.ToTensor(), v1.Normalize([0.5], [0.5])]
    dataset = cache(Photos(v1.Compose(steps), mode=mode), name)
    cold = list(Loader(dataset, 5, seed=1, num_workers=2))
    loader = Loader(dataset, 5, seed=1, num_workers=2)
    assert "Every step is fused" in loader.explain()
    assert_same(list(loader), cold, exact=True)
    assert cold[0][0].shape == (5, len(mode), 32, 32)


def test_odd_samples_and_late_misses_run_on_the_loops_own_thread(name):
    threads = set()

    class Odd(Values):
        def __getitem__(self, index):
            threads.add(threading.current_thread())
            return Pair(photo(index, 8, 8).convert("HSV" if index == 1 else "RGB"), index)

    dataset = cache(Odd(range(200)), name, transform=v1.ToTensor())
    warm(data.Subset(dataset, range(199)), workers=0, progress=False)
    loader = Loader(dataset, 50, num_workers=2)
    assert "Every step is fused" in loader.explain()
    assert_same(list(loader), list(data.DataLoader(dataset, 50)))
    assert {each.name for each in threads} == {threading.main_thread().name, "onecopy-check"}


@pytest.mark.parametrize("store", ["file", "pixels"])
def test_an_unknown_step_still_sees_the_images_exif_data(tmp_path, store, name):
    (tmp_path / "a").mkdir()
    (turned := Image.Exif())[0x0112] = 6
    photo(0).save(tmp_path / "a/turned.jpg", exif=turned)
    steps = v1.Compose([v1.CenterCrop((8, 16)), ImageOps.exif_transpose, v1.ToTensor()])
    own = cache(datasets.ImageFolder(tmp_path), name, transform=steps)
    for dataset in (ImageFolder(tmp_path, steps, store=store), own):
        assert next(iter(Loader(dataset, num_workers=0)))[0].shape == (1, 3, 16, 8)


def test_an_image_that_is_in_its_sample_twice_stays_an_image(name):
    image, steps = photo(0), v1.Compose([CROP, v1.ToTensor()])
    options = {"transform": steps, "sample_transform": lambda sample: (sample[0], steps(sample[1]["same"]))}
    assert_like_stock(cache(Values([(image, {"same": image})]), name, **options), workers=0)


def test_batches_that_move_themselves_are_asked_to():
    sequences = [torch.ones(3), torch.ones(2)]
    (batch,) = Loader(sequences, 2, num_workers=0, collate_fn=torch.nn.utils.rnn.pack_sequence, device="meta")
    assert batch.data.is_meta and batch.batch_sizes.tolist() == [2, 2, 1]


def test_dataloaders_other_arguments(folder):
    dataset = ImageFolder(folder, v1.Compose([CROP, v1.ToTensor()]))
    assert_like_stock(dataset, None)
    assert_like_stock(dataset, 1, batch_sampler=[[3, 1], [-1], [2, 2, 0]])
    assert_like_stock(dataset, sampler=[4, 4, np.int64(2)])
    assert_like_stock(Values(["a", "b", "c"]), 2)


def _tag(worker):
    data.get_worker_info().dataset.target_transform = lambda label: os.getpid()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_stay_and_see_the_users_dataset(folder, method):
    options = {"multiprocessing_context": method, "persistent_workers": True, "worker_init_fn": _tag}
    loader = Loader(ImageFolder(folder, MIXED), 6, num_workers=1, **options)
    first, second = list(loader), list(loader)
    assert first[0][1][0] == second[1][1][0] != os.getpid()
    assert not torch.equal(first[0][0], second[0][0])


@pytest.mark.parametrize("transform", [FUSED, MIXED])
def test_the_seed_decides_everything(folder, transform):
    def epochs(workers, seed=5):
        loader = Loader(ImageFolder(folder, transform), 5, shuffle=True, num_workers=workers, seed=seed)
        return [list(loader), list(loader)]

    before, expected = torch.get_rng_state(), epochs(0)
    assert torch.equal(torch.get_rng_state(), before)
    for workers in (1, 3):
        assert_same(epochs(workers), expected, exact=True)
    assert not torch.equal(expected[0][0][0], expected[1][0][0])
    assert not torch.equal(epochs(0, seed=6)[0][0][0], expected[0][0][0])
    drawn = [(torch.manual_seed(seed), epochs(0, None))[1][0][0][0] for seed in (1, 1, 2)]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])


def test_ranks_and_positions_get_their_own_randomness(folder):
    dataset = data.Subset(ImageFolder(folder, FUSED), [0] * 8)
    loaders = [Loader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank), seed=0) for rank in (0, 1)]
    assert len({image.numpy().tobytes() for loader in loaders for image in next(iter(loader))[0]}) == 8


@pytest.mark.parametrize("kind", [DistributedSampler, data.DistributedSampler])
def test_each_pass_is_a_new_epoch_and_set_epoch_still_counts(kind):
    sampler = kind(range(40), 2, 0)
    loader = Loader(range(40), 20, sampler=sampler, num_workers=0)
    passes = [list(loader)[0].tolist() for _ in range(3)]  # noqa: RUF015
    assert len(set(map(tuple, passes))) == 3
    for epoch in (2, 2, 0):
        sampler.set_epoch(epoch)
        assert next(iter(loader)).tolist() == passes[epoch]


def test_a_peek_without_set_epoch_warns_where_ranks_could_part():
    sampler = DistributedSampler(range(40), 2, 0)
    loader = Loader(range(40), 4, sampler=sampler, num_workers=0)
    next(iter(loader))
    with pytest.warns(UserWarning, match="samples now overlap"):
        list(loader)
    assert type(sampler.epoch) is int and sampler.epoch == 1


def test_samplers_of_any_make(folder):
    class Balanced(data.Sampler):
        def __init__(self):
            self.indices, self.epoch = {"cats": [3, 1]}, None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def state_dict(self):
            return {"epoch": self.epoch}

        def __iter__(self):
            return iter(self.indices["cats"])

        def __len__(self):
            return 2

    dataset = ImageFolder(folder, v1.ToTensor(), size=(8, 8))
    for sampler in (torch.randperm(12), Balanced()):
        assert_like_stock(dataset, sampler=sampler)
    loader = Loader(dataset, sampler=sampler)
    sampler.set_epoch(2)
    next(iter(loader))
    torch.save(loader.state_dict(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["epoch"] == 2


@pytest.mark.parametrize("transform", [v1.ToTensor(), v1.Compose([v1.RandomCrop(8), v1.ToTensor()])])
def test_a_source_that_worker_init_fn_opens_loads_in_workers_only(transform, name):
    class Opened(Photos):
        is_open = True

        def open(self):
            self.is_open = True

        def __getitem__(self, index):
            assert self.is_open
            return super().__getitem__(index)

    dataset = cache(source := Opened(transform, 101), name)
    source.is_open = False
    options = {"num_workers": 1, "worker_init_fn": lambda _: data.get_worker_info().dataset.open()}
    loader = Loader(dataset, 50, True, drop_last=True, seed=0, **options)
    assert len(list(loader) + list(loader)) == 4 and stats(dataset).cached == 101


ORDERS = {
    "sequential": lambda dataset: {"batch_size": 2},
    "shuffle": lambda dataset: {"batch_size": 2, "shuffle": True},
    "ours": lambda dataset: {"batch_size": 2, "sampler": DistributedSampler(dataset, 2, 1)},
    "torchs": lambda dataset: {"batch_size": 2, "sampler": data.DistributedSampler(dataset, 2, 1)},
    "generator": lambda dataset: {
        "batch_sampler": data.BatchSampler(data.RandomSampler(dataset, generator=torch.Generator()), 2, False)
    },
}


@pytest.mark.parametrize("transform", [FUSED, MIXED])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("steps", [1, 3])
def test_it_resumes_exactly_in_mid_epoch(folder, transform, order, steps):
    dataset = ImageFolder(folder, transform)
    loader, resumed = (Loader(dataset, num_workers=workers, **ORDERS[order](dataset)) for workers in (1, 0))
    list(loader)
    batches = iter(loader)
    list(islice(batches, steps))
    torch.save(loader.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same([list(resumed), list(resumed)], [list(batches), list(loader)], exact=True)


def test_a_state_between_epochs_starts_the_next(folder):
    loader, resumed = (Loader(ImageFolder(folder, FUSED), 5, shuffle=True) for _ in range(2))
    for _ in range(2):
        resumed.load_state_dict(loader.state_dict())
        assert_same(list(resumed), list(loader), exact=True)


def test_samplers_that_use_the_global_generator_resume_and_others_are_refused():
    class Unrepeatable(data.Sampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(99).tolist())

    def resume(sampler):
        loader, resumed = (Loader(range(99), 9, sampler=sampler, num_workers=0) for _ in range(2))
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(loader.state_dict())
        assert_same(list(batches), list(resumed))

    resume(data.WeightedRandomSampler(range(99), 50))
    with pytest.raises(OnecopyError, match="does not repeat the order"):
        resume(Unrepeatable())


def test_a_loaders_state_loads_on_other_ranks_and_the_samplers_is_exact():
    def loaders(count):
        samplers = [DistributedSampler(range(96), count, rank) for rank in range(count)]
        return [Loader(range(96), 4, sampler=sampler, num_workers=0) for sampler in samplers]

    before, after = loaders(4), loaders(2)
    seen = [batch for loader in before for batch in islice(loader, 2)]
    assert before[0].sampler.state_dict()["steps"] == 8
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert sorted(torch.cat([*seen, *after[0], *after[1]]).tolist()) == list(range(96))


def test_a_state_of_another_dataset_or_batch_size_is_refused(source, name):
    dataset = cache(source, name)
    state = Loader(dataset, 4).state_dict()
    others = {"batch_size 4": Loader(dataset, 5), "dataset length 24": Loader(range(5), 4)}
    for message, loader in {**others, "dataset 'test-": Loader(cache(source, "other"), 4)}.items():
        with pytest.raises(OnecopyError, match=message):
            loader.load_state_dict(state)


def test_a_state_of_another_random_split_is_warned_of(source, name, recwarn):
    dataset = cache(source, name)
    first, same, other = (
        Loader(data.random_split(dataset, [20, 4], torch.Generator().manual_seed(seed))[0], 4)
        for seed in (0, 0, 1)
    )
    same.load_state_dict(first.state_dict())
    assert not recwarn
    with pytest.warns(UserWarning, match="Subset with other indices.*fixed seed"):
        other.load_state_dict(first.state_dict())


def test_kept_batches_and_views_never_change_and_dropped_ones_are_recycled(folder):
    loader = Loader(data.ConcatDataset([ImageFolder(folder, FUSED)] * 100), 40, num_workers=2)
    kept, addresses = [], set()
    for step, (images, _) in enumerate(loader):
        addresses.add(images.data_ptr())
        if step < 3:
            view = (images, images[1:, 0], images.numpy()[2])[step]
            kept.append((view, np.array(view.tolist())))
    assert all(np.array_equal(view, copy) for view, copy in kept)
    assert len(addresses) < 15


@pytest.mark.parametrize("transform", [FUSED, MIXED])
def test_an_abandoned_pass_leaves_no_thread_or_process(folder, transform):
    gc.collect()
    loader, before = Loader(ImageFolder(folder, transform), 1, num_workers=2), set(threading.enumerate())
    children = set(torch.multiprocessing.active_children())
    batches = iter(loader)
    next(batches)
    assert set(threading.enumerate()) - before
    del batches
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "onecopy"]
    assert set(torch.multiprocessing.active_children()) <= children


def test_passes_that_are_unfinished_at_exit_end_in_silence(folder):
    script = """
        import sys
        import onecopy
        from torchvision import transforms as T

        known = T.Compose([T.CenterCrop(8), T.ToTensor()])
        datasets = [onecopy.ImageFolder(sys.argv[1], steps) for steps in (known, lambda image: known(image))]
        loaders = [onecopy.Loader(each, num_workers=2, multiprocessing_context="fork") for each in datasets]
        onecopy.errors.held = list(map(iter, loaders))
        print(sum(len(next(batches)) for batches in onecopy.errors.held))
    """
    assert start(script, folder, stderr=subprocess.PIPE).communicate() == ("4\n", "")


def test_datasets_nest_to_the_stated_depth_and_no_further(name):
    part = data.TensorDataset(torch.arange(1))
    deep = sum([part] * 200, part)
    assert_like_stock(cache(deep, name), workers=0)
    for use in (lambda dataset: cache(dataset, name), Loader, stats):
        with pytest.raises(OnecopyError, match="nested more than 200 deep.*one ConcatDataset"):
            use(deep + part)


@pytest.mark.parametrize("transform", [FUSED, MIXED])
def test_an_error_reaches_the_loop_once_in_its_place(folder, transform):
    dataset = ImageFolder(folder, transform)
    path = dataset.samples[5][0]
    os.rename(path, folder / "away")
    loader = Loader(dataset, 2, num_workers=2)
    batches = iter(loader)
    assert len(list(islice(batches, 2))) == 2
    with pytest.raises(SampleError, match="004.jpg"):
        next(batches)
    assert not [thread for thread in threading.enumerate() if thread.name == "onecopy"]
    assert torch.cat([labels for _, labels in batches]).tolist() == dataset.targets[6:]
    os.rename(folder / "away", path)
    assert len(list(loader)) == 6


def test_a_killed_worker_is_an_error_and_the_next_pass_works(folder, tmp_path):
    def dies_once(image):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        return image

    loader = Loader(
        ImageFolder(folder, v1.Compose([dies_once, FUSED])), 4, num_workers=1, persistent_workers=True
    )
    with pytest.raises(SampleError, match="killed"):
        list(loader)
    assert len(list(loader)) == 3


def test_misses_are_read_ahead_many_at_a_time(tmp_path, monkeypatch):
    together = threading.Barrier(16, timeout=60)
    dataset = ImageFolder(make_folder(tmp_path / "many", 2, 17), FUSED)
    batches = iter(Loader(dataset, 2, shuffle=True, num_workers=1))
    next(batches)  # It shows how large the samples are.
    read_file = LocalFolder.read
    monkeypatch.setattr(
        LocalFolder,
        "read",
        lambda *arguments, **options: (together.wait(), read_file(*arguments, **options))[1],
    )
    assert len(list(batches)) == 16
    assert stats(dataset).cached == 34


@pytest.mark.parametrize("first", [[], [mirror]])
def test_samples_of_unequal_size_name_the_sizes(folder, first):
    with pytest.raises(SampleError, match=r"differ in size.*\(3, 60, 80\).*crop"):
        list(Loader(ImageFolder(folder, v1.Compose([*first, v1.ToTensor()])), 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True, "sampler": [0]}, "exclude each other"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "toaster"}, "cannot be used"),
        ({"batch_size": 0}, "batch_size"),
        ({"memory_format": torch.preserve_format}, "channels_last"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(OnecopyError, match=message):
        Loader([1], **options)


def test_the_default_threads_are_this_ranks_share(monkeypatch):
    assert Loader([1]).num_workers == min(cpus_for_process(), 32)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert Loader([1]).num_workers == 1


def test_explain_says_what_runs_where_and_why(folder):
    lines = Loader(ImageFolder(folder, MIXED), num_workers=2).explain().splitlines()
    assert lines[0].startswith("Samples are made in 2 worker processes, because shaken runs as written")
    assert [line.split(None, 1) for line in lines[2:6]] == [
        ["RandomResizedCrop", "fused"],
        ["shaken", "runs as written: onecopy does not know it"],
        ["RandomHorizontalFlip", "fused"],
        ["ToTensor", "fused"],
    ]


def test_explain_gives_the_stored_form_and_the_bytes_of_a_sample(folder, name):
    images, own = ImageFolder(folder, FUSED, size=(100, 100)), cache(Photos(FUSED), name)
    warm(images + own, workers=0, progress=False)
    text = Loader(images + own).explain()
    assert "stored as pixels at 100x100, about 30.1 kB a sample:" in text
    assert "stored as (RGB image 80x60, int), about 14.5 kB a sample:" in text
    assert repr(text) == text


def test_explain_gives_one_block_and_one_mean_for_leaves_that_are_read_alike(name):
    leaves = [Values([bytes(size)] * 4) for size in (100_000, 200_000, 600_000)]
    dataset = cache(data.ConcatDataset(leaves), name)
    warm(dataset, workers=0, progress=False)
    block, count = Loader(dataset).explain().splitlines()[1:3]
    assert "about 300.0 kB a sample: gathered from the cache" in block and count == "  (3 times)"


ERASING = v1.Compose([FUSED, v1.RandomErasing(), v1.RandomErasing(value="random")])


GRAY_HALVES = v1.Compose([CROP, v1.Grayscale(), v1.PILToTensor(), v1.ConvertImageDtype(torch.bfloat16)])


@pytest.mark.parametrize(
    "transform", [FUSED, ERASING, GRAY_HALVES, MIXED, v1.Compose([CROP, v1.PILToTensor()])]
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("device", ["cpu", "remote", pytest.param("cuda", marks=cuda)])
def test_devices_and_memory_formats_give_the_same_values(folder, transform, memory_format, device):
    dataset = ImageFolder(folder, transform)
    loader = Loader(dataset, 5, seed=0, device=device.replace("remote", "cpu"), memory_format=memory_format)
    if device == "remote":  # The path that a GPU takes, less its streams, on a device that every machine has.
        loader._jobs.destination.is_host = False
    batches = list(loader)
    assert all(images.is_contiguous(memory_format=memory_format) for images, _ in batches)
    assert all(leaf.is_cuda == (device == "cuda") for leaf in tree_flatten(batches)[0])
    expected = list(Loader(dataset, 5, seed=0))
    assert_same([[leaf.cpu() for leaf in batch] for batch in batches], expected, exact=True)


@pytest.mark.parametrize("batch_size", [5, 24], ids=["one by one", "from a table"])
def test_a_batch_for_a_device_may_mix_erased_images_and_other_floats(folder, batch_size):
    halved = v1.Compose([FUSED, v1.Normalize([0.0] * 3, [2.0] * 3)])
    erased = v1.Compose([FUSED, v1.RandomErasing(p=1)])
    for second in (halved, erased):
        dataset = ImageFolder(folder, FUSED) + ImageFolder(folder, second)
        on_host, for_device = (Loader(dataset, batch_size, seed=0) for _ in range(2))
        for_device._jobs.destination.is_host = False
        for _ in range(2):
            assert_same(list(for_device), list(on_host), exact=True)


def test_a_gray_mask_reaches_the_device_with_torchvisions_very_floats(name):
    mask = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))
    loader = Loader(cache(Values([mask] * 2), name, transform=v1.ToTensor()), 2, num_workers=0)
    loader._jobs.destination.is_host = False
    assert torch.equal(next(iter(loader))[0], v1.ToTensor()(mask))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=cuda)])
def test_nested_batches_reach_the_device(device, name):
    dataset = cache(Values([{"a": [BIG, Pair(1, 2.0)], "b": BIG, "c": "text"}] * 4), name, thread_safe=True)
    (batch,) = Loader(dataset, 4, device=device)
    assert {leaf.device.type for leaf in (batch["a"][0], *batch["a"][1], batch["b"])} == {device}
    assert batch["c"] == ["text"] * 4


@cuda
def test_no_buffer_is_reused_while_a_slow_kernel_may_read_it(name):
    dataset = cache(Values([np.full(100_000, i, np.float32) for i in range(400)]), name, thread_safe=True)
    sums = []
    for batch in Loader(dataset, 4, device="cuda"):
        torch.cuda._sleep(5_000_000)
        sums.append(batch.mean(1))
    assert torch.cat(sums).round().tolist() == list(range(400))
