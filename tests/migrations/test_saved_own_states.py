"""A subclass that chooses its own state, and a dataset's parts, load with their kept images."""

import pytest
from support.cached_datasets import ROOT, rows
from support.own_states import Choosing, Reading, Restoring, describe_all, make_all
from support.stored import load, samples_of, save
from torch.utils.data import DataLoader

import onecopy


def save_all():
    save(made := make_all())
    return describe_all(made)[0]


def load_all():
    return describe_all(load())


@pytest.mark.parametrize("writer", ["second_release", "today"])
def test_they_load_whole(writer, request, today):
    expected = request.getfixturevalue(writer)(save_all)
    assert today(load_all) == today(load_all) == (expected, set())


def test_they_load_whole_from_the_first_release(run_first_release, project, today):
    program = """
        from support import own_states, stored
        stored.save(made := own_states.make_all())
        print(own_states.describe_all(made)[0], end="")
    """
    expected = run_first_release(program, cwd=project)
    assert today(load_all) == today(load_all) == (expected, set())


def save_from_an_archive():
    made = [Restoring("data/photos.zip"), Restoring("data/photos.tar")]
    save(made := [*made, Choosing([(path[:-4], label) for path, label in rows()], ROOT, suffix=".jpg")])
    return list(map(samples_of, made))


def load_samples():
    return list(map(samples_of, load()))


def test_archives_and_suffixes_load(second_release, today):
    expected = second_release(save_from_an_archive)
    assert today(load_samples) == today(load_samples) == expected


def fill_in_a_spawned_worker():
    save(Reading())
    dataset = load()
    count = len(list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")))
    return count, onecopy.stats(dataset).cached


def test_a_loaded_one_shares_its_cache_with_a_spawned_worker(today):
    count, cached = today(fill_in_a_spawned_worker)
    assert count == cached > 0
