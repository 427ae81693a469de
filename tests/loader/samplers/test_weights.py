import json
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ranks import succeed
from torch.utils import data

from onecopy import DistributedSampler, Loader, OnecopyError
from onecopy.loader.samplers.weights import WeightTable


def test_samples_come_in_proportion_to_their_weights():
    weights = np.random.default_rng(0).exponential(size=600) * (np.arange(600) % 3 > 0)
    drawn = np.fromiter(DistributedSampler(range(600), weights=weights, num_samples=400_000), np.int64)
    counts, expected = np.bincount(drawn, minlength=600), weights / weights.sum() * len(drawn)
    assert len(drawn) == 400_000 and not counts[::3].any()
    statistic = ((counts - expected)[weights > 0] ** 2 / expected[weights > 0]).sum()
    assert abs(statistic - 399) < 5 * (2 * 399) ** 0.5


@given(st.lists(st.sampled_from([0, 0, 1e-30, 0.25, 1, 7, 1e308]), min_size=1, max_size=40).filter(any))
def test_the_search_agrees_with_numpys_and_never_gives_a_weight_of_zero(pattern):
    weights = np.repeat(pattern, 50)
    table = WeightTable.of(weights, len(weights))
    shares = np.r_[np.arange(64) / 64, 1 - 2.0**-53, np.random.default_rng(0).random(500)]
    found = table.indices_at(shares)
    assert weights[found].all()
    assert found.tolist() == np.searchsorted(table.sums, table._targets(shares), "right").tolist()


def test_ranks_and_epochs_draw_apart_from_one_sequence():
    options = {"weights": np.ones(10_000), "num_samples": 999}
    whole = list(DistributedSampler(range(10_000), **options))
    ranks = [DistributedSampler(range(10_000), 3, rank, **options) for rank in range(3)]
    assert [list(sampler) for sampler in ranks] == [whole[rank::3] for rank in range(3)]
    assert [len(sampler) for sampler in ranks] == [333] * 3
    ranks[0].set_epoch(1)
    assert len(set(ranks[0]) & set(whole[::3])) < 40


@pytest.mark.parametrize("ranks", [2, 5])
def test_it_resumes_exactly_and_at_once_on_any_number_of_ranks(ranks):
    options = {"weights": [1, 5, 2, 0, 9], "num_samples": 10**15}
    before = DistributedSampler(range(5), 2, 0, **options)
    list(islice(before, 10))
    after = DistributedSampler(range(5), ranks, 1, **options)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())))
    assert (
        list(islice(after, 50)) == list(islice(DistributedSampler(range(5), **options), 999))[21::ranks][:50]
    )
    after.load_state_dict({**before.state_dict(), "steps": 10**14})
    assert next(iter(after)) in (0, 1, 2, 4)


def test_a_loader_resumes_it_and_refuses_a_state_of_other_weights():
    def loader(weights):
        return Loader(range(9), 2, sampler=DistributedSampler(range(9), weights=weights), num_workers=0)

    first, resumed = loader(range(9)), loader(range(9))
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    with pytest.raises(OnecopyError, match="saved with other weights"):
        loader(range(1, 10)).load_state_dict(first.state_dict())
    assert torch.cat(list(resumed)).equal(torch.cat(list(batches)))


def test_there_is_no_limit_at_two_to_the_24():
    weights = np.zeros(2**24 + 3, np.uint8)
    weights[-2:] = 1
    drawn = DistributedSampler(range(len(weights)), weights=weights, num_samples=100)
    assert set(drawn) == {2**24 + 1, 2**24 + 2}


def test_ranks_hold_one_table():
    weights = np.random.default_rng().random(100_000)

    def mapping(rank):
        sampler = DistributedSampler(range(len(weights)), weights=weights)
        torch.distributed.barrier()
        address = sampler._weights.sums.ctypes.data
        with open("/proc/self/maps") as maps:
            for span, _, _, device, inode, *_ in map(str.split, maps):
                if address in range(*(int(end, 16) for end in span.split("-"))):
                    return device, int(inode)
        return None

    first, second = succeed(2, mapping)
    assert first == second and first[1] > 0


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        lambda values: np.array(values, object),
        lambda values: np.array(values, ">f4")[::-1][::-1],
        lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        lambda values: list(torch.tensor(values)),
        lambda values: pd.Series(values, index=[7, 3, 9, 1]),
    ],
)
def test_weights_of_any_form_give_the_same_draws(form):
    expected = list(DistributedSampler(range(4), weights=[1, 0, 2, 4], num_samples=50))
    assert list(DistributedSampler(range(4), weights=form([1, 0, 2, 4]), num_samples=50)) == expected


def test_without_weights_num_samples_goes_through_whole_shuffles():
    drawn = list(DistributedSampler(range(10), num_samples=25))
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == list(range(10)) and len(set(drawn[20:])) == 5
    assert drawn[:10] != drawn[10:20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1, 1]}, r"weights\[1\] is -1"),
        ({"weights": [1, 1, float("nan")]}, r"weights\[2\] is nan"),
        ({"weights": [float("inf"), 1, 1]}, r"weights\[0\] is inf"),
        ({"weights": [0, 0, 0]}, "all weights are zero"),
        ({"weights": [1, 2]}, "2 weights for 3 samples"),
        ({"weights": np.ones((3, 1))}, r"shape \(3, 1\)"),
        ({"weights": ["a", "b", "c"]}, "plain numbers"),
        ({"weights": {0: 1, 1: 1, 2: 1}}, "plain numbers"),
        ({"weights": [1, 1, 1], "shuffle": False}, "shuffle is False"),
        ({"weights": [1, 1, 1], "order": "torch"}, "Leave order out"),
        ({"num_samples": 0}, "num_samples is 0"),
        ({"num_samples": 2.5}, "whole number"),
    ],
)
def test_bad_weights_are_refused(options, message):
    with pytest.raises(OnecopyError, match=message):
        DistributedSampler(range(3), **options)


def test_a_sampler_as_the_dataset_is_refused_with_the_way_out():
    with pytest.raises(OnecopyError, match=r"DistributedSampler\(dataset, weights=sampler.weights"):
        DistributedSampler(data.WeightedRandomSampler([1, 2], 2))
    with pytest.raises(OnecopyError, match="its own choice of samples would be lost"):
        DistributedSampler(data.SubsetRandomSampler([1, 2]))
