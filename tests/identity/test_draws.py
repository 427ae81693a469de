"""Draws are noticed wherever the generator is held, and private generators can be seeded."""

import pickle
import random
import threading
import time
from contextlib import contextmanager
from random import choice
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import wrapt
from torchvision import transforms

from onecopy.identity.dependencies import Dependencies
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import DrawWatch, GeneratorWatch
from onecopy.identity.guard import Guard

MODULE_GENERATOR = np.random.default_rng()
IMAGE, FRAME = torch.zeros(1, 2, 2), pd.DataFrame({"label": [1, 2]})


class Holder:
    def __init__(self, generator, draw):
        self.parts, self.draw = {"steps": [generator]}, draw

    def __call__(self):
        return self.draw(self.parts["steps"][0])


DRAWS = {
    "random": lambda: random.random(),
    "gauss": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.rand(),
    "numpy normal": lambda: np.random.normal(),
    "torch": lambda: torch.rand(1),
    "torch in place": lambda: torch.empty(1).uniform_(),
    "module": lambda: MODULE_GENERATOR.random(),
    "Random": Holder(random.Random(), random.Random.random),
    "Generator": Holder(np.random.default_rng(), lambda own: own.integers(2, dtype="u4")),
    "Philox": Holder(np.random.Generator(np.random.Philox()), lambda own: own.random()),
    "RandomState": Holder(np.random.RandomState(), lambda own: own.normal()),
    "torch.Generator": Holder(torch.Generator(), lambda own: torch.rand(1, generator=own)),
}


@contextmanager
def in_another_thread(work):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0002):
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_every_draw_is_noticed(draw):
    watch = DrawWatch(draw)
    assert not any(watch.call(draw).repeats for _ in range(5))
    assert watch.call(draw).drew
    assert watch.call(len, "abc").repeats


def test_the_users_sequence_goes_on():
    random.seed(1)
    expected = [random.random() for _ in range(3)]
    random.seed(1)
    assert [DrawWatch().call(random.random).result for _ in range(3)] == expected


def test_a_replaced_generator_is_still_watched():
    step = Holder(None, None)
    step.own = random.Random()
    watch = DrawWatch([step])
    assert watch.call(int).repeats
    step.own = random.Random()
    assert not watch.call(step.own.random).repeats


def test_another_threads_draws_do_not_keep_results_out():
    watch = DrawWatch(may_draw=False)
    with in_another_thread(lambda: (random.random(), np.random.rand(), torch.rand(1))):
        assert sum(watch.call(time.sleep, 0.002).repeats for _ in range(40)) >= 20


@pytest.mark.parametrize("name", ["random", "numpy", "torch", "torch in place"])
def test_another_thread_hides_no_draw(name):
    def rewind():
        with GeneratorWatch():
            DRAWS[name]()
            time.sleep(0.001)

    def load():
        DRAWS[name]()
        time.sleep(0.002)

    watch = DrawWatch()
    with in_another_thread(rewind):
        assert not any(watch.call(load).repeats for _ in range(40))


@pytest.mark.parametrize("name", ["random", "numpy", "numpy normal", "torch"])
@pytest.mark.parametrize("thread_ends", [False, True])
def test_a_draw_that_another_thread_undoes_at_once_is_not_stored(name, thread_ends):
    def rewind():
        with GeneratorWatch():
            began.set()
            while not turn.drew:
                time.sleep(0.001)
        turn.rewound = True
        if not thread_ends:
            call_ended.wait()

    def load():
        DRAWS[name]()
        turn.drew = True
        while not turn.rewound:
            pass
        if thread_ends:
            thread.join()

    turn = SimpleNamespace(drew=False, rewound=False)
    began, call_ended = threading.Event(), threading.Event()
    thread = threading.Thread(target=rewind)
    thread.start()
    began.wait()
    watched = DrawWatch().call(load)
    call_ended.set()
    thread.join()
    assert not watched.repeats


class RareStep:
    def __init__(self, step):
        self.step = step

    def __call__(self, index):
        return self.step(IMAGE) if index == 101 else index


@pytest.mark.parametrize(
    "load",
    [
        lambda index: index == 101 and np.random.rand(),
        lambda index: index == 101 and choice([1, 2]),
        lambda index: index == 101 and FRAME.sample(),
        RareStep(transforms.RandomChoice([abs])),
        RareStep(transforms.RandomHorizontalFlip()),
    ],
)
def test_a_draw_after_many_calls_without_one_is_noticed(load):
    guard = Guard(Dependencies(load).functions, [load], allow_random=False)
    assert [index for index in range(110) if not guard.run(load, index).repeats] == [101]


def albumentations_flips():
    library = pytest.importorskip("albumentations")
    transform = library.Compose([library.OneOf([library.HorizontalFlip(), library.VerticalFlip()])])
    return transform, lambda image: transform(image=image)["image"]


def monai_flips():
    library = pytest.importorskip("monai.transforms")
    transform = library.Compose([library.RandFlipd("image", prob=0.5)])
    return transform, lambda image: np.asarray(transform({"image": image})["image"])


@pytest.mark.parametrize("make", [albumentations_flips, monai_flips])
def test_real_transforms_are_seeded_and_put_back(make):
    transform, apply = make()
    generators, image = PrivateGenerators(transform), np.arange(27, dtype="u1").reshape(3, 3, 3)

    def results(seed=None):
        with generators.restored():
            if seed is not None:
                generators.seed(seed)
            return [apply(image).tobytes() for _ in range(40)]

    assert results() == results(None) != results(1) == results(1) != results(2)
    assert not DrawWatch(transform).call(apply, image).repeats


def test_many_annotations_hide_no_generator():
    dataset = Holder(Holder(Holder(random.Random(), None), None), None)
    dataset.annotations = {image: [{"box": [0]} for _ in range(100)] for image in range(200)}
    assert PrivateGenerators(dataset)
    assert PrivateGenerators(pickle.loads(pickle.dumps(dataset)))  # as a spawned worker gets it


def test_a_proxy_for_a_class_hides_no_generator():
    assert PrivateGenerators(Holder(wrapt.ObjectProxy(Holder), random.Random()))


def test_generators_in_step_stay_in_step():
    image, mask, other = random.Random(1), random.Random(1), random.Random(2)
    PrivateGenerators([image, mask, other]).seed(7)
    assert image.random() == mask.random() != other.random()
