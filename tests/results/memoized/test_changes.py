"""`memoize` gives what the function would, whatever changes between calls and passes."""

import random
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import onecopy
from onecopy import OnecopyWarning, stats

COUNT = 8


class Scenes:
    """Reads a setting, a row, a large table, a model, and files that a row and a setting name."""

    def __init__(self, folder):
        self.paths = [str(Path(folder, f"{number}.txt")) for number in range(COUNT)]
        self.offset_file = str(Path(folder, "offset.txt"))
        self.scale, self.labels, self.table = 1, list(range(COUNT)), np.zeros(50_000)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(40)))
        for path in (*self.paths, self.offset_file):
            Path(path).write_text("0")

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(index)

    def load(self, index):
        in_files = [int(Path(path).read_text()) for path in (self.paths[index], self.offset_file)]
        features = self.model(torch.ones(1)).item()
        return np.array([*in_files, self.scale, self.labels[index], self.table.sum(), features])


def change(scenes, rng, *, is_between_passes):
    index, value = rng.randrange(COUNT), rng.randrange(3)
    match rng.randrange(5 + is_between_passes):
        case 0:
            scenes.scale = value
        case 1:
            scenes.labels[index] = value
        case 2:
            Path(scenes.paths[index]).write_text(str(value))
        case 3:
            Path(scenes.offset_file).write_text(str(value))
        case 4:
            with torch.no_grad():
                scenes.model[-1].bias.fill_(value)
        case 5:
            scenes.table[rng.randrange(50_000)] += 1


@pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")  # No check may have to put it right.
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_random_changes_give_what_the_plain_function_gives(seed, workers, tmp_path):
    rng, scenes = random.Random(seed), Scenes(tmp_path)
    scenes.load = onecopy.memoize(scenes.load)
    for _ in range(5):
        for _ in range(rng.randrange(3)):
            change(scenes, rng, is_between_passes=True)
        samples = torch.cat(list(DataLoader(scenes, 4, num_workers=workers)))
        assert samples.tolist() == [Scenes.load(scenes, index).tolist() for index in range(COUNT)]
        for _ in range(rng.randrange(3)):
            for index in [rng.randrange(COUNT)] * 2:
                assert scenes[index].tolist() == Scenes.load(scenes, index).tolist()
            change(scenes, rng, is_between_passes=False)
        assert scenes[0].tolist() == scenes[0].tolist() == Scenes.load(scenes, 0).tolist()
    assert stats(scenes.load).cached > 0


class Squares:
    side = 100

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return len(self.load(index))

    def load(self, index):
        return np.zeros((self.side, self.side))


def squares(is_decorated=False):
    if is_decorated:
        return type("Decorated", (Squares,), {"load": onecopy.memoize(Squares.load)})()
    dataset = Squares()
    dataset.load = onecopy.memoize(dataset.load)
    return dataset


def one_pass(dataset, workers=0):
    return set(DataLoader(dataset, None, num_workers=workers))


@pytest.mark.filterwarnings("ignore:.*starts afresh")
class TestOutdatedResults:
    @pytest.mark.parametrize(("workers", "is_decorated"), [(0, False), (1, False), (1, True)])
    def test_they_give_their_room_back(self, workers, is_decorated):
        dataset = squares(is_decorated)
        for dataset.side in (200, 100):
            assert one_pass(dataset, workers) == {dataset.side}
        assert stats(dataset.load).cached == COUNT and stats(dataset.load).nbytes < COUNT * 8 * 110**2

    def test_settings_that_take_turns_both_stay(self):
        dataset = squares()
        for dataset.side in (1, 2) * 3:
            assert one_pass(dataset) == {dataset.side}
        assert stats(dataset.load).cached == 2 * COUNT

    def test_they_stay_while_another_instance_has_that_setting(self):
        first = squares(is_decorated=True)
        second = type(first)()
        assert one_pass(first) == one_pass(second) == {100}
        second.side = 5
        assert one_pass(second) == {5} and stats(first.load).cached == 2 * COUNT

    def test_a_setting_that_changes_in_every_pass_ends_the_storing(self):
        dataset = squares()
        with pytest.warns(OnecopyWarning, match="not memoized any more"):
            for dataset.side in range(1, 7):
                assert one_pass(dataset) == {dataset.side}
        assert (stats(dataset.load).cached, stats(dataset.load).nbytes) == (0, 0)

    def test_so_does_the_seed_of_the_workers(self):
        class Seeded(Squares):
            def load(self, index):
                return np.zeros(torch.initial_seed() % 1000)

        dataset = Seeded()
        dataset.load, cached = onecopy.memoize(dataset.load), []
        for _ in range(5):
            one_pass(dataset, workers=1)
            cached.append(stats(dataset.load).cached)
        assert cached == [COUNT] * 4 + [0]


class TestSideEffects:
    @pytest.mark.parametrize("buffer", [[], deque([-1, -2], maxlen=2)])
    def test_a_buffer_of_the_instance_is_filled_by_every_call(self, buffer):
        class Mosaics:
            def load(self, index):
                self.buffer.append(index)
                return index

        mosaics = Mosaics()
        mosaics.buffer, load = buffer, onecopy.memoize(mosaics.load, version=len(buffer))
        with pytest.warns(OnecopyWarning, match="changes self.buffer") as caught:
            assert [(load(index), buffer[-1]) for index in (1, 2) * 3] == [(1, 1), (2, 2)] * 3
        assert len(caught) == 1 and stats(load).cached == 0

    def test_what_a_dataset_reads_afterwards_is_set_by_every_call(self):
        recent = []

        @onecopy.memoize
        def remember(index):
            recent.append(index)
            return index

        class Shapes:
            shape = 1

            @onecopy.memoize
            def load(self, index):
                self.shape = index
                return index

            def __getitem__(self, index):
                return self.load(index), self.shape, remember(index), recent[-1]

        shapes = Shapes()
        with pytest.warns(OnecopyWarning, match="changes (self.shape|recent)"):
            assert [shapes[index] for index in (1, 2) * 3] == [(1,) * 4, (2,) * 4] * 3

    def test_a_counter_that_nothing_reads_is_no_change(self):
        class Counted(Squares):
            loads = 0

            @onecopy.memoize
            def load(self, index):
                self.loads += 1
                return [index]

        dataset = Counted()
        assert one_pass(dataset) == one_pass(dataset) == {1} and dataset.loads == COUNT + 1

    def test_arguments_are_changed_by_every_call(self):
        def add_area(box):
            box["area"] = box["side"] ** 2
            return box["side"]

        load, boxes = onecopy.memoize(add_area), [{"side": 3} for _ in range(5)]
        with pytest.warns(OnecopyWarning, match="changes its arguments"):
            assert list(map(load, boxes)) == [3] * 5
        assert boxes == [{"side": 3, "area": 9}] * 5
