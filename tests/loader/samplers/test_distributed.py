import json
from itertools import islice, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from onecopy import DistributedSampler, OnecopyError, OnecopyWarning
from onecopy.loader.samplers.permutation import Permutation

lengths = st.one_of(st.integers(0, 40), st.integers(4090, 4100), st.integers(8000, 40_000))


def ranks_of(length, count, **options):
    return [DistributedSampler(range(length), count, rank, **options) for rank in range(count)]


def assert_uniform(counts):
    """Chi-square within five standard deviations of its mean, on either side."""
    counts = np.ravel(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


@given(lengths, st.integers(1, 9), st.integers(-5, 2**63), st.booleans())
def test_ranks_are_disjoint_and_complete(length, count, seed, shuffle):
    samplers = ranks_of(length, count, seed=seed, shuffle=shuffle, pad=False)
    parts = [list(sampler) for sampler in samplers]
    assert sorted(index for part in parts for index in part) == list(range(length))
    assert [len(part) for part in parts] == [len(sampler) for sampler in samplers]


@given(lengths.filter(bool), st.integers(1, 9), st.booleans(), st.booleans(), st.integers(0, 5))
def test_torchs_order_is_exact_and_ours_has_its_lengths(length, count, shuffle, drop_last, epoch):
    options = {"shuffle": shuffle, "drop_last": drop_last, "seed": 3}
    theirs = data.DistributedSampler(range(length), count, count - 1, **options)
    exact = DistributedSampler(range(length), count, count - 1, order="torch", **options)
    computed = DistributedSampler(range(length), count, count - 1, **options)
    for sampler in (theirs, exact, computed):
        sampler.set_epoch(epoch)
    assert list(exact) == list(theirs)
    assert len(computed) == len(list(computed)) == len(theirs)


def test_every_order_of_a_tiny_dataset_is_equally_likely():
    sampler, counts = DistributedSampler(range(4)), dict.fromkeys(permutations(range(4)), 0)
    for epoch in range(4800):
        sampler.set_epoch(epoch)
        counts[tuple(sampler)] += 1
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("length", [4800, 10**6, 10**9])
def test_positions_and_neighbours_are_uniform(length):
    drawn = np.array([Permutation(length, 0, epoch)(np.arange(20)) for epoch in range(1500)])
    for bins in (drawn * 20 // length, drawn % 20):
        assert_uniform([np.bincount(column, minlength=20) for column in bins.T])
        assert_uniform(np.bincount((bins[:, ::2] * 20 + bins[:, 1::2]).ravel(), minlength=400))
    assert_uniform(np.bincount((np.diff(drawn) % length * 100 // length).ravel(), minlength=100))


def test_a_billion_samples_give_distinct_well_mixed_indices():
    first = np.fromiter(islice(DistributedSampler(range(10**9), 8, 3), 200_000), np.int64)
    assert len(set(first)) == len(first) and first.min() >= 0 and first.max() < 10**9
    bins = first * 30 // 10**9
    assert_uniform(np.bincount(bins[::2] * 30 + bins[1::2]))


@given(lengths, st.floats(0, 1), st.sampled_from(["computed", "torch"]))
def test_a_state_resumes_exactly(length, share, order):
    sampler, resumed = (DistributedSampler(range(length), 3, 1, order=order) for _ in range(2))
    sampler.set_epoch(4)
    whole, indices = list(sampler), iter(sampler)
    seen = list(islice(indices, int(share * len(whole))))
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    resumed.set_epoch(4)
    iter(resumed)
    assert seen + list(resumed) == whole
    assert list(resumed) == whole


@given(
    lengths, st.lists(st.tuples(st.integers(1, 8), st.floats(0, 1)), min_size=1, max_size=3), st.booleans()
)
def test_other_numbers_of_ranks_get_exactly_the_unseen_samples(length, stages, pad):
    unseen, state = set(range(length)), None
    for count, share in [*stages, (5, None)]:
        samplers = ranks_of(length, count, pad=pad)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        steps = None if share is None else int(share * (len(unseen) // count))
        taken = [index for sampler in samplers for index in islice(sampler, steps)]
        padding = len(taken) - len(set(taken) & unseen)
        assert padding <= (count - 1 if pad and share is None else 0)
        unseen, state = unseen - set(taken), samplers[-1].state_dict()
    assert not unseen


def test_a_rank_outside_the_ranks_is_refused():
    with pytest.raises(ValueError, match="rank is 2"):
        DistributedSampler(range(6), 2, 2)


def test_a_state_of_another_dataset_is_refused():
    with pytest.raises(OnecopyError, match="dataset length 6, and this sampler has 7"):
        DistributedSampler(range(7)).load_state_dict(DistributedSampler(range(6)).state_dict())


def test_samples_that_were_added_later_are_not_left_out_in_silence():
    sampler = DistributedSampler(rows := [0] * 8)
    rows += [0] * 4
    with pytest.warns(OnecopyWarning, match="12 samples now.* first 8"):
        assert sorted(sampler) == list(range(8))
