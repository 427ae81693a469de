"""Loaders and samplers that the first release saved go on where they were."""

COMMON = """
import itertools, json, pickle, sys, torch, onecopy
from torch.utils import data

def loaders():
    rows = range(30)
    samplers = [
        None,
        onecopy.DistributedSampler(rows, 2, 1, seed=4),
        onecopy.DistributedSampler(rows, 2, 1, order="torch"),
        onecopy.MachineSampler(rows, 4, 3, ranks_per_machine=2),
        data.DistributedSampler(rows, 2, 0),
        data.RandomSampler(rows, generator=torch.Generator()),
    ]
    return [onecopy.Loader(rows, 2, each is None, each, num_workers=0) for each in samplers]

def rest(batches):
    return [torch.as_tensor(batch).tolist() for batch in batches]
"""

WRITE = """
states, whole, samplers, expected = [], [], [], []
for loader in loaders():
    list(loader)
    whole.append(pickle.dumps(loader))
    batches = iter(loader)
    rest(itertools.islice(batches, 2))
    states.append(loader.state_dict())
    expected.append([rest(batches), rest(loader), rest(pickle.loads(whole[-1]))])
    if isinstance(loader.sampler, onecopy.DistributedSampler):
        indices = iter(loader.sampler)
        next(indices)
        state = loader.sampler.state_dict()
        samplers.append((loader.sampler, state, list(indices), list(loader.sampler)))
torch.save((states, whole, samplers, expected), sys.argv[1])
"""

READ = """
states, whole, samplers, expected = torch.load(sys.argv[1], weights_only=False)
for loader, state, pickled, (later, next_epoch, this_epoch) in zip(loaders(), states, whole, expected):
    loader.load_state_dict(state)
    assert [rest(loader), rest(loader)] == [later, next_epoch], state
    assert rest(pickle.loads(pickled)) == this_epoch, state
for sampler, state, later, epoch in samplers:
    assert list(sampler) == epoch
    sampler.load_state_dict(state)
    assert list(sampler) == later
print(len(states), len(samplers))
"""


def test_what_the_release_saved_goes_on_where_it_was(run_first_release, run_today, tmp_path):
    run_first_release(COMMON + WRITE, tmp_path / "saved.pt")
    assert run_today(COMMON + READ, tmp_path / "saved.pt") == "6 3\n"
