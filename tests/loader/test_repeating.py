"""Where the user has fixed the randomness, passes and runs repeat just where those of `DataLoader` do."""

import copy
import io
import random
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import albumentations
import monai
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from support.drawing import Draws, draw
from timm.data import RandomResizedCropAndInterpolation
from torch.utils import data
from torchvision import transforms as v1

from onecopy import DistributedSampler, ImageFolder, Loader
from onecopy.loader.randomness.generator_states import is_fresh, is_seeded


def albumented(**seed):
    return albumentations.Compose([albumentations.OneOf([albumentations.GaussNoise()] * 2, p=1)], **seed)


def monais():
    noise = monai.transforms.RandGaussianNoise(prob=1)
    return monai.transforms.Compose([monai.transforms.Compose([noise])])


def monais_with_determinism():
    monai.utils.set_determinism(3)
    try:
        return monais()
    finally:
        monai.utils.set_determinism(None)


def seed_all(seed):
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(seed)


def unseed():
    torch.seed()
    random.seed()
    np.random.set_bit_generator(np.random.MT19937())


@pytest.fixture(autouse=True)
def _unseeded():
    unseed()


class Way(NamedTuple):
    sources: Callable = lambda: ("torch", "numpy", "python")
    options: Callable = dict
    at_start: Callable = lambda: None
    before_pass: Callable = lambda loader, number: None


NOTHING = Way()


def held(make, before_pass=NOTHING.before_pass):
    return Way(lambda: [make()], before_pass=before_pass)


def initialized(function, sources=NOTHING.sources, **more):
    return Way(sources, lambda: {"worker_init_fn": function}, **more)


def with_generator(before_pass=NOTHING.before_pass):
    return Way(options=lambda: {"generator": torch.Generator().manual_seed(1)}, before_pass=before_pass)


def seed_and_draw(loader, number):
    torch.manual_seed(0)
    torch.rand(700)


def seed_from_worker(worker):
    seed_all(torch.initial_seed() % 2**32)


def seed_held(worker):
    data.get_worker_info().dataset.sources[0] = np.random.default_rng(worker)


def used_random():
    (generator := random.Random(5)).shuffle(list(range(5000)))
    return generator


STATE = torch.Generator().manual_seed(8).get_state()
WAYS = {
    "nothing": NOTHING,
    "at the start": Way(at_start=lambda: seed_all(0)),
    "numpy at the start": Way(lambda: ["numpy"], at_start=lambda: np.random.seed(0)),
    "all before each pass": Way(before_pass=lambda *_: seed_all(0)),
    "all by the pass's number": Way(before_pass=lambda _, number: seed_all(number % 2)),
    "all before later passes": Way(before_pass=lambda _, number: number and seed_all(0)),
    "torch before each pass": Way(before_pass=lambda *_: torch.manual_seed(0)),
    "torch, which then draws": Way(lambda: ["torch"], before_pass=seed_and_draw),
    "torch's state": Way(lambda: ["torch"], before_pass=lambda *_: torch.set_rng_state(STATE)),
    "numpy before each pass": Way(before_pass=lambda *_: np.random.seed(0)),
    "python before each pass": Way(before_pass=lambda *_: random.seed(0)),
    "generator=": with_generator(),
    "generator=, seeded again": with_generator(lambda loader, _: loader.generator.manual_seed(2)),
    "generator=, and all others": with_generator(lambda *_: seed_all(0)),
    "RandomState": held(lambda: np.random.RandomState(42)),
    "RandomState, seeded again": held(
        lambda: np.random.RandomState(42), lambda loader, _: loader.dataset.sources[0].seed(42)
    ),
    "RandomState, by the pass's number": held(
        np.random.RandomState, lambda loader, number: loader.dataset.sources[0].seed(number % 2)
    ),
    "Generator": held(lambda: np.random.default_rng(42)),
    "Random": held(lambda: random.Random("text")),
    "Random that has drawn": held(used_random),
    "torch.Generator": held(lambda: torch.Generator().manual_seed(42)),
    "Albumentations": held(lambda: albumented(seed=7)),
    "Albumentations, seeded again": held(
        albumented, lambda loader, _: loader.dataset.sources[0].set_random_seed(7)
    ),
    "MONAI": held(lambda: monais().set_random_state(7)),
    "MONAI's determinism": held(monais_with_determinism),
    "worker_init_fn for numpy": initialized(np.random.seed),
    "worker_init_fn for all": initialized(seed_all),
    "worker_init_fn from the worker's seed": initialized(seed_from_worker, at_start=lambda: seed_all(0)),
    "Lightning's worker_init_fn": initialized(pl_worker_init_function, before_pass=lambda *_: seed_all(0)),
    "worker_init_fn for a held one": initialized(seed_held, lambda: [np.random.default_rng(1)]),
    "MONAI's worker_init_fn": initialized(
        monai.data.utils.worker_init_fn,
        lambda: [monais().set_random_state(7)],
        at_start=lambda: seed_all(0),
    ),
}
PLACES = {
    "no workers": {"num_workers": 0},
    "workers": {"num_workers": 1},
    "persistent": {"num_workers": 1, "persistent_workers": True},
}
OF_EACH_KIND = ["all by the pass's number", "RandomState, seeded again", "worker_init_fn for numpy"]
# With no workers, DataLoader's seed does not reach the other generators. Loader's does, so more runs repeat.
REPEATS_IN_MORE_RUNS = {"torch before each pass", "generator=", "generator=, seeded again"}


def made(kind, way, dataset=None, **options):
    unseed()
    way.at_start()
    if dataset is None:
        dataset = Draws(*way.sources())
        way.at_start() if way.at_start is not NOTHING.at_start else unseed()
    return kind(dataset, 4, **way.options(), **options)


def passes(loader, way, numbers=range(3)):
    """Return for each pass the values of each source of randomness, and the labels."""
    results = []
    for number in numbers:
        way.before_pass(loader, number)
        results.append(columns(loader))
    return results


def columns(batches):
    values, labels = map(torch.cat, zip(*batches))
    return [*(values.T.tolist() if values.ndim == 2 else [values.flatten().tolist()]), labels.tolist()]


def repeats(results):
    """For each source, give each pass the number of the first that equals it."""
    return [[column.index(each) for each in column] for column in zip(*results)]


def repeats_in_two_runs(kind, way, **options):
    first, second = (passes(made(kind, way, **options), way, range(count)) for count in (3, 2))
    return repeats(first), [one == other for one, other in zip(first[1], second[1])]


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, place) for name in WAYS for place in PLACES if place != "persistent" or name in OF_EACH_KIND],
)
def test_it_repeats_where_dataloader_does(name, place):
    (ours, our_runs), (theirs, their_runs) = (
        repeats_in_two_runs(kind, WAYS[name], **PLACES[place]) for kind in (Loader, data.DataLoader)
    )
    assert ours == theirs
    if name in REPEATS_IN_MORE_RUNS and place == "no workers":
        assert all(our_runs)
    else:
        assert our_runs == their_runs


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "name",
    ["at the start", "all by the pass's number", "generator=, seeded again"],
)
def test_the_shuffle_repeats_where_dataloaders_does(name, workers):
    ours, theirs = (
        repeats_in_two_runs(kind, WAYS[name], shuffle=True, num_workers=workers)
        for kind in (Loader, data.DataLoader)
    )
    assert (ours[0], ours[1][-1]) == (theirs[0], theirs[1][-1])


def test_seeding_reaches_the_shuffle_of_persistent_workers_and_not_their_draws():
    way = WAYS["all before each pass"]
    loader = made(Loader, way, shuffle=True, **PLACES["persistent"])
    assert repeats(passes(loader, way)) == [[0, 1, 2]] * 3 + [[0, 0, 0]]


@pytest.mark.parametrize("name", ["RandomState", "RandomState, seeded again", "Albumentations"])
def test_with_the_default_workers_a_seeded_generator_goes_on_as_with_dataloaders_default(name):
    assert repeats_in_two_runs(Loader, WAYS[name]) == repeats_in_two_runs(data.DataLoader, WAYS[name])


def test_a_new_loader_for_each_epoch_does_not_start_a_seeded_generator_anew_without_workers():
    dataset = Draws(np.random.default_rng(0))
    assert repeats([columns(Loader(dataset, 4, num_workers=0)) for _ in range(3)])[0] == [0, 1, 2]


def test_nor_a_global_one_while_torch_has_no_seed():
    def run():
        np.random.seed(0)
        return [columns(Loader(Draws("numpy"), 4, num_workers=0)) for _ in range(4)]

    assert repeats(first := run())[0] == [0, 1, 2, 3]
    assert run() == first


def test_with_the_default_workers_what_worker_init_fn_seeds_goes_on_and_runs_repeat():
    by_pass, by_run = repeats_in_two_runs(Loader, WAYS["worker_init_fn for all"])
    assert by_pass[:3] == [[0, 1, 2]] * 3 and all(by_run)


CROPS = {"torch": v1.RandomResizedCrop(8), "python": RandomResizedCropAndInterpolation(8)}


@pytest.mark.parametrize("library", CROPS)
@pytest.mark.parametrize(
    "way",
    [
        WAYS["all by the pass's number"],
        WAYS["worker_init_fn from the worker's seed"],
        initialized(torch.manual_seed),
    ],
)
def test_fused_steps_repeat_where_the_originals_do_on_threads_and_in_workers(folder, way, library):
    dataset = ImageFolder(folder, v1.Compose([CROPS[library], v1.ToTensor()]))
    options = {"dataset": dataset, "num_workers": 1}
    assert "Every step is fused" in made(Loader, way, **options).explain()
    expected = repeats_in_two_runs(data.DataLoader, way, **options)
    assert repeats_in_two_runs(Loader, way, **options) == expected
    if expected[1][0]:
        in_workers = made(Loader, way, collate_fn=lambda samples: data.default_collate(samples), **options)
        assert passes(in_workers, way, [0]) == passes(made(Loader, way, **options), way, [0])


def test_threads_go_on_if_worker_init_fn_fails_and_do_not_try_it_again(folder, tmp_path):
    def fail(worker):
        with open(tmp_path / "calls", "a") as file:
            file.write("x")
        raise OSError

    loader = Loader(ImageFolder(folder, v1.ToTensor(), size=(8, 8)), 4, num_workers=2, worker_init_fn=fail)
    assert len([*loader, *loader]) == 6 and (tmp_path / "calls").read_text() == "x"


def test_a_seeded_target_transform_repeats_on_threads(folder):
    generator = np.random.default_rng(0)
    dataset = ImageFolder(folder, v1.ToTensor(), lambda label: generator.random(), size=(8, 8))
    assert repeats(passes(Loader(dataset, 4, num_workers=2), NOTHING))[1] == [0, 0, 0]


UNSEEDED = [albumented, monais, np.random.RandomState, np.random.default_rng, random.Random, torch.Generator]


@pytest.mark.parametrize(
    "options", [PLACES["no workers"], PLACES["persistent"], {"num_workers": 2, "worker_init_fn": seed_all}]
)
def test_unseeded_generators_vary_by_epoch_and_worker_and_follow_torchs_seed(options):
    def run():
        dataset = Draws(*(make() for make in UNSEEDED))
        dataset[0]
        torch.manual_seed(0)
        return passes(Loader(dataset, 4, **options), NOTHING)

    results = run()
    for column in list(zip(*results))[:-1]:
        assert len({value for values in column for value in values}) == 36
    assert run() == results


def test_spawned_workers_tell_seeded_generators_from_others():
    dataset = Draws(np.random.RandomState(0), np.random.RandomState(), random.Random(0), random.Random())
    loader = Loader(dataset, 4, num_workers=1, multiprocessing_context="spawn")
    assert repeats(passes(loader, NOTHING, range(2)))[:-1] == [[0, 0], [0, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize("name", ["all before each pass", "RandomState", "worker_init_fn for all"])
def test_seed_decides_everything_and_set_epoch_names_a_pass(name):
    way = WAYS[name]
    loader = made(Loader, way, shuffle=True, num_workers=1, seed=0)
    results = passes(loader, way)
    assert all(each == [0, 1, 2] for each in repeats(results))
    assert passes(made(Loader, way, shuffle=True, num_workers=0, seed=0), way) == results

    loader = made(Loader, way, shuffle=True, num_workers=1)
    results = passes(loader, way, range(2))
    for epoch in (1, 5, 0, 5):
        loader.set_epoch(epoch)
        torch.manual_seed(len(results))
        results.append(columns(loader))
    assert all(each[2:] == [each[1], 3, 0, 3] for each in repeats(results))


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *((name, place) for name in OF_EACH_KIND for place in PLACES),
        *(
            (name, "no workers")
            for name in ("nothing", "at the start", "torch, which then draws", "generator=")
        ),
        ("Generator", "no workers"),
        ("MONAI's worker_init_fn", "persistent"),
    ],
)
def test_resuming_is_exact_within_and_between_epochs(name, place):
    way, options = WAYS[name], {"shuffle": True, **PLACES[place]}
    loader = made(Loader, way, **options)
    passes(loader, way, range(2))
    between = saved_and_loaded(loader.state_dict())
    way.before_pass(loader, 2)
    batches = iter(loader)
    first = next(batches)
    within = saved_and_loaded(loader.state_dict())
    rest = list(batches)
    later = passes(loader, way, [3])
    for state, expected in (between, [first, *rest]), (within, rest):
        (resumed := made(Loader, way, **options)).load_state_dict(state)
        assert passes(resumed, way, [2, 3]) == [columns(expected), *later]


def test_a_resumed_pass_leaves_the_restored_generators_alone():
    loader, resumed = (Loader(Draws("torch"), 4, shuffle=True, num_workers=0) for _ in range(2))
    next(iter(loader))
    before = torch.get_rng_state()
    resumed.load_state_dict(loader.state_dict())
    list(resumed)
    assert torch.get_rng_state().equal(before)


def test_a_pass_takes_one_number_from_torch_and_none_from_the_others():
    drawn = []
    for loader in Loader(Draws("torch", "numpy", "python"), num_workers=0), data.DataLoader(range(1)):
        seed_all(0)
        list(loader)
        drawn.append([draw(name) for name in ("torch", "numpy", "python") * 400])
    assert drawn[0] == drawn[1]


def test_the_seed_is_taken_as_the_iterator_is_made():
    def seeded_iterator(loader):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return iter(loader)

    loader = Loader(Draws("torch"), 4, shuffle=True, num_workers=0)
    assert columns(seeded_iterator(loader)) == columns(seeded_iterator(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_rank_0s_state_serves_ranks_with_generators_of_their_own(workers):
    def of_rank(rank):
        dataset = Draws(np.random.default_rng(rank), "torch")
        torch.manual_seed(0)
        options = {"num_workers": workers, "worker_init_fn": seed_from_worker}
        loader = Loader(dataset, 2, sampler=DistributedSampler(dataset, 2, rank), **options)
        loader.state_dict()
        return loader

    ranks = [of_rank(rank) for rank in range(2)]
    iterators = [(list(loader), iter(loader))[1] for loader in ranks]
    firsts = [columns(islice(batches, 1)) for batches in iterators]
    state, expected = ranks[0].state_dict(), [columns(iterators[1]), columns(ranks[1])]
    (resumed := of_rank(1)).load_state_dict(state)
    assert [columns(resumed), columns(resumed)] == expected
    assert all(one != other for one, other in zip(*firsts))


@pytest.mark.parametrize(
    "way", [WAYS["RandomState"], WAYS["Albumentations"], initialized(np.random.seed, lambda: ["numpy"])]
)
def test_ranks_that_seed_alike_draw_alike_only_for_the_same_samples(way, monkeypatch):
    def draws(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        return columns(made(Loader, way, num_workers=1, **options))[0]

    assert draws(0) == draws(1)
    first, second = (draws(rank, sampler=DistributedSampler(range(12), 2, rank)) for rank in range(2))
    assert set(first).isdisjoint(second)


def test_seeding_one_rank_leaves_the_ranks_shares_apart():
    dataset = Draws("torch")
    ranks = [Loader(dataset, 2, sampler=DistributedSampler(dataset, 2, n), num_workers=0) for n in range(2)]
    for _ in range(3):
        others = columns(ranks[1])[-1]
        torch.manual_seed(0)
        assert sorted(columns(ranks[0])[-1] + others) == list(range(12))


def test_a_copy_of_a_loader_keeps_its_default_workers():
    loader = copy.deepcopy(Loader(Draws(np.random.default_rng(0)), 4))
    assert repeats(passes(loader, NOTHING, range(2)))[0] == [0, 1]


@pytest.mark.parametrize("draws", [0, 1, 311, 312, 313, 30_000])
@pytest.mark.parametrize("seed", [None, 0, 2**70, "text"])
def test_pythons_generator_shows_its_seed_after_many_draws(seed, draws):
    generator = random.Random(seed)
    for _ in range(draws):
        generator.random()
    assert (is_seeded(generator), is_fresh(generator)) == (seed is not None, not draws)
