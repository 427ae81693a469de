import json
from collections import Counter
from itertools import islice

import pytest
import support
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.ranks import error_of, succeed
from torch.utils import data

import onecopy
from onecopy import MachineSampler, OnecopyError


def ranks_of(length, count, each, **options):
    return [MachineSampler(range(length), count, r, ranks_per_machine=each, **options) for r in range(count)]


@given(st.one_of(st.integers(0, 40), st.integers(9000, 30_000)), st.integers(1, 9), st.integers(1, 4))
def test_equal_steps_cover_everything_from_fixed_shares(length, count, each):
    samplers = ranks_of(length, count, each, seed=3)
    for epoch in range(2):
        seen = set()
        for sampler in samplers:
            sampler.set_epoch(epoch)
            indices = list(sampler)
            assert len(indices) == len(sampler) == -(-length // count)
            assert set(indices) <= set(sampler.machine_indices().tolist())
            seen.update(indices)
        assert seen == set(range(length))
    if length >= count:
        assert sum(len(sampler.machine_indices()) for sampler in samplers[::each]) == length


def test_shares_are_random_and_their_samples_move_between_ranks():
    sampler = ranks_of(8000, 8, 2)[0]
    assert all(400 < count < 600 for count in Counter(sampler.machine_indices() // 2000).values())
    first = set(sampler)
    sampler.set_epoch(1)
    assert 400 < len(first & set(sampler)) < 600


def test_a_state_needs_the_same_layout_only_in_mid_epoch():
    sampler, resumed, other = ranks_of(100, 4, 2)[1], ranks_of(100, 4, 2)[1], ranks_of(100, 2, 1)[0]
    whole, indices = list(sampler), iter(sampler)
    seen = list(islice(indices, 7))
    state = json.loads(json.dumps(sampler.state_dict()))
    resumed.load_state_dict(state)
    assert seen + list(resumed) == whole
    with pytest.raises(OnecopyError, match="mid-epoch by 4 ranks on 2 machines"):
        other.load_state_dict(state)
    other.load_state_dict(resumed.state_dict())
    assert list(other) == []
    other.set_epoch(1)
    assert len(list(other)) == 50


def test_bad_arguments_are_refused(source, name):
    with pytest.raises(OnecopyError, match="ranks_per_machine is 0"):
        ranks_of(4, 2, 0)
    with pytest.raises(OnecopyError, match="sampler is over 4 samples"):
        onecopy.warm(onecopy.cache(source, name), sampler=ranks_of(4, 2, 1)[0])


def test_the_ram_of_uneven_machines_adds_up(tmp_path):
    source, machines = support.Logged(tmp_path, 203), "abcad"

    def rank_main(rank):
        budget = 440_000 if machines[rank] == "a" else 220_000  # for 42% and 21% of the samples
        dataset = onecopy.cache(source, "data", directory=tmp_path / machines[rank], max_bytes=budget)
        sampler = MachineSampler(dataset)
        dist.barrier()
        if rank == 0:
            source.take_loads()
        dist.barrier()
        share = onecopy.warm(dataset, sampler=data.BatchSampler(sampler, 8, False), workers=0, progress=False)
        loader = onecopy.Loader(dataset, 8, sampler=sampler, num_workers=1)
        epochs = [[index for _, batch in loader for index in batch.tolist()] for _ in range(3)]
        refusals = [
            error_of(MachineSampler, dataset, seed=rank // 4),
            error_of(MachineSampler, dataset, 2, 0),
        ]
        return share.cached, epochs, len(MachineSampler(range(50)).machine_indices()), refusals

    shares, epochs, uncached, refusals = zip(*succeed(5, rank_main))
    assert shares == (81, 41, 41, 81, 40) and uncached == (50,) * 5
    loads = source.take_loads()
    assert len(loads) == 203 and loads.total() == 203 + 5 * 3  # Each rank checks one hit in each epoch.
    for epoch in zip(*epochs):
        assert {len(indices) for indices in epoch} == {41} and set().union(*epoch) == set(range(203))
    assert epochs[1][0] != epochs[1][1]
    assert all(
        "rank 4 has 203 samples and seed 1" in a and "Pass ranks_per_machine" in b for a, b in refusals
    )


@pytest.mark.parametrize("kind", [onecopy.DistributedSampler, data.DistributedSampler])
def test_a_loaders_state_from_four_ranks_resumes_on_two_or_eight(kind):
    def loaders(count):
        samplers = (kind(range(96), count, rank) for rank in range(count))
        return [onecopy.Loader(range(96), 4, sampler=sampler, num_workers=0) for sampler in samplers]

    before = loaders(4)
    seen = [index for loader in before for batch in islice(loader, 2) for index in batch.tolist()]
    for count in (2, 8):
        rest = []
        for loader in loaders(count):
            loader.load_state_dict(before[0].state_dict())
            rest += [index for batch in loader for index in batch.tolist()]
        assert sorted(seen + rest) == list(range(96))
