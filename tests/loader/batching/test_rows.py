"""Small rows are gathered as whole batches, which are exactly `default_collate`'s."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Values
from support.batches import assert_same
from torch.utils import data
from torch.utils._pytree import tree_leaves

import onecopy
from onecopy import Loader, cache, share
from onecopy.loader.batching import routes
from onecopy.loader.batching.readers import BatchReads
from onecopy.loader.batching.rows.forms import Unfit
from onecopy.loader.batching.rows.gathering import Gatherer
from onecopy.loader.batching.rows.layouts import RecordLayout
from onecopy.memory import codec
from onecopy.memory.stores.log import Located
from onecopy.system.torch_internals import default_collate_fn_map

COUNT = 40
ORDER = np.random.default_rng(0).permutation(COUNT).tolist()


class Pair(NamedTuple):
    features: object
    name: object


class Noted(data.TensorDataset):
    classes = 3


class Doubling(data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] * 2


@pytest.fixture
def one_by_one(monkeypatch):
    """The indices of each batch that this process has read one by one."""
    seen, original = [], BatchReads.__init__

    def noting(reads, task, *rest):
        seen.append(list(task.indices))
        original(reads, task, *rest)

    monkeypatch.setattr(BatchReads, "__init__", noting)
    return seen


def numbers(*shape):
    return torch.arange(COUNT * int(np.prod(shape)), dtype=torch.float32).reshape(COUNT, *shape)


def pairs():
    return data.TensorDataset(numbers(5), torch.arange(COUNT))


def filled(source, name, **options):
    dataset = cache(source, name, **options)
    for index in range(len(dataset)):
        dataset[index]
    return dataset


def assert_exactly(batches, expected):
    assert_same(batches, expected, exact=True)
    for ours, theirs in zip(tree_leaves(batches), tree_leaves(expected)):
        if isinstance(ours, torch.Tensor):
            assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)
            assert ours.untyped_storage().nbytes() == ours.nbytes


def assert_like_stock(dataset, source=None, sampler=ORDER, workers=0):
    loader = Loader(dataset, 7, sampler=sampler, num_workers=workers)
    assert_exactly(
        list(loader), list(data.DataLoader(dataset if source is None else source, 7, sampler=sampler))
    )
    return loader.explain()


SAMPLES = {
    "tensors": lambda i: (torch.full((2, 1, 3), i / 3), torch.tensor(i), torch.tensor([i % 2 == 0])),
    "bare": lambda i: np.arange(3, dtype=np.uint8) + i,
    "bfloat16": lambda i: [torch.full((3,), i, dtype=torch.bfloat16), torch.tensor(i * 1j)],
    "integers": lambda i: (i, 3**i * (-1) ** (i // 2), i * 1000, -i),
    "scalars": lambda i: {
        "a": i / 7,
        "b": i % 3 == 0,
        "c": np.float32(i),
        "d": np.int16(-i),
        "e": np.bool_(i % 2),
    },
    "text": lambda i: {"id": f"é{i}" * i, "pair": Pair(np.float64(i), f"row {i}"), 3: (f"{i}.", i)},
    "nested": lambda i: OrderedDict(x=[[i, 0.5 * i], ()], y={"z": np.full((2, 2), i), "none": {}}),
    "one tensor twice": lambda i: (torch.full((2,), i),) * 2,
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_cached_samples_of_one_form_are_gathered(kind, name, one_by_one):
    source = Values([SAMPLES[kind](i) for i in range(COUNT)])
    dataset = filled(source, name)
    for workers in (0, 2):
        assert "gathered as whole batches" in assert_like_stock(dataset, source, workers=workers)
    assert not one_by_one


ODD = {
    "another dtype": (torch.zeros(2, dtype=torch.int32), 1, "a"),
    "a float for an integer": (torch.zeros(2), 0.5, "a"),
    "a boolean for an integer": (torch.zeros(2), True, "a"),
    "a gradient": (torch.zeros(2, requires_grad=True), 1, "a"),
    "long text": (torch.zeros(2), 1, "a" * 300),
}


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("place", [0, 17])
def test_only_the_batch_of_an_odd_record_is_read_one_by_one(kind, place, name, one_by_one):
    samples = [(torch.full((2,), 1.0 * i), i, f"{i}") for i in range(COUNT)]
    samples[place] = ODD[kind]
    assert_like_stock(filled(Values(samples), name), Values(samples), range(COUNT))
    assert len(one_by_one) == 1 and place in one_by_one[0]


@pytest.mark.parametrize(
    ("odd", "error"), [((torch.zeros(3), 1), "differ in size"), ((torch.zeros(2), 2**63), "verflow")]
)
def test_a_record_that_cannot_be_collated_fails_in_its_batch(odd, error, name):
    samples = [odd if i == 20 else (torch.zeros(2), i) for i in range(COUNT)]
    batches = iter(Loader(filled(Values(samples), name), 8, num_workers=0))
    assert [next(batches)[1][0] for _ in range(2)] == [0, 8]
    with pytest.raises(Exception, match=error):
        next(batches)
    assert [labels[0] for _, labels in batches] == [24, 32]


VALUES = [
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-300, 70000),
    st.floats(),
    st.booleans(),
    st.text(max_size=9),
]


@given(st.data(), st.lists(st.sampled_from(VALUES), min_size=2, max_size=5))
def test_records_are_read_as_they_unpickle_or_refused(drawn, kinds):
    rows = drawn.draw(st.lists(st.tuples(*kinds), min_size=1, max_size=6))
    rows += drawn.draw(st.lists(st.tuples(*[st.one_of(VALUES)] * len(kinds)), max_size=1))
    payloads = [codec.join(codec.encode(row)) for row in rows]
    lengths = np.array([len(payload) for payload in payloads])
    mapping = np.concatenate([np.pad(payload, (0, 512 - len(payload))) for payload in payloads])
    located = Located(mapping, 512 * np.arange(len(rows)), lengths)
    is_alike = len({tuple(map(type, row)) for row in rows}) == 1
    try:
        batch = RecordLayout(rows[0]).read(located).batch()
    except Unfit:  # A pickle holds an object once.
        texts = [[id(value) for value in row if type(value) is str] for row in rows]
        assert not is_alike or any(len(set(each)) < len(each) for each in texts)
    else:
        columns = [column if type(column) is tuple else tuple(column.tolist()) for column in batch]
        assert is_alike and repr(columns) == repr(list(zip(*rows)))


def test_misses_are_loaded_and_the_other_batches_gathered(name, one_by_one):
    dataset = cache(pairs(), name, thread_safe=True)
    onecopy.warm(data.Subset(dataset, range(COUNT - 1)), progress=False)
    for _ in range(2):
        assert_like_stock(dataset, pairs(), range(COUNT), workers=2)
        assert one_by_one == [list(range(35, COUNT))]


def test_records_that_are_dropped_in_mid_pass_are_loaded_again(name, one_by_one):
    dataset = filled(pairs(), name)
    batches = iter(Loader(dataset, 4, num_workers=0))
    first = next(batches)
    dataset._inner._machine_cache.store.drop(1)
    assert_exactly([first, *batches], list(data.DataLoader(pairs(), 4)))
    assert len(one_by_one) == 9


def test_a_cached_tensor_that_is_edited_shows_in_the_next_pass(name):
    source = pairs()
    loader = Loader(filled(source, name), 7, num_workers=0)
    for _ in range(2):
        assert_exactly(list(loader), list(data.DataLoader(source, 7)))
        source.tensors[0][33] += 1


@pytest.mark.parametrize("wrap", [lambda table: table, data.TensorDataset])
def test_a_hit_that_differs_from_its_table_is_never_gathered(wrap, name):
    source = wrap(numbers(5))
    dataset = filled(source, name)
    store = dataset._inner._machine_cache.store
    store.remove(0)
    store.put(0, codec.encode(source[1]))
    with pytest.warns(onecopy.OnecopyWarning, match="differs from what was stored"):
        assert_like_stock(dataset, source, range(COUNT))


PLAIN = {
    "TensorDataset": pairs,
    "subclass": lambda: Noted(numbers(2, 1), numbers().bool(), numbers(3).bfloat16()),
    "rare dtypes": lambda: data.TensorDataset(numbers().to(torch.uint16), numbers(2).to(torch.complex64)),
    "strided": lambda: data.TensorDataset(
        numbers(4, 6).permute(0, 2, 1)[:, ::2], torch.ones(1).expand(COUNT)
    ),
    "channels last": lambda: numbers(3, 2, 2).contiguous(memory_format=torch.channels_last),
    "shared": lambda: data.TensorDataset(share(numbers(5)), share(torch.arange(COUNT))),
    "shared tensor": lambda: share(numbers(2)),
    "array": lambda: numbers(2, 3).double().numpy(),
    "flat array": lambda: np.arange(COUNT, dtype=np.float16),
    "Fortran array": lambda: np.asfortranarray(numbers(1, 3, 2).numpy()),
    "shared array": lambda: share(numbers(2).numpy()),
    "split": lambda: data.random_split(pairs() + pairs(), [COUNT, COUNT])[1],
    "subsets": lambda: data.Subset(data.Subset(pairs(), range(COUNT - 1, -1, -1)), -1 - torch.tensor(ORDER)),
    "stack": lambda: data.StackDataset(x=pairs(), y=data.Subset(np.arange(50), np.arange(COUNT) + 3)),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", PLAIN)
def test_plain_tensors_and_arrays_are_gathered(kind, one_by_one):
    dataset = PLAIN[kind]()
    for workers, sampler in [(0, ORDER), (2, None), (0, np.array(ORDER) - 20), (2, torch.tensor(ORDER))]:
        assert "gathered as whole batches" in assert_like_stock(dataset, None, sampler, workers)
    assert not one_by_one


def test_caches_are_gathered_through_subsets_and_concatenations(name, one_by_one):
    parts = [Values([(np.full(2, i), f"{i}", i * step) for i in range(COUNT)]) for step in (1, 999)]
    source = data.Subset(data.ConcatDataset(parts), [2 * i - COUNT for i in ORDER])
    batches = list(Loader(filled(source, name), 20, num_workers=2))
    assert_exactly(batches, list(data.DataLoader(source, 20)))
    assert not one_by_one


AS_WRITTEN = {
    "own __getitem__": lambda: Doubling(numbers(2)),
    "gradient": lambda: data.TensorDataset(numbers(2).requires_grad_()),
    "text": lambda: np.array([f"{i}" for i in range(COUNT)]),
    "empty rows": lambda: numbers(0),
    "two dtypes": lambda: data.ConcatDataset([numbers(2)[:20], numbers(2).double()[:20]]),
    "rows of videos": lambda: numbers(2, 2, 2, 3).permute(0, 1, 4, 2, 3),
}


@pytest.mark.parametrize("kind", AS_WRITTEN)
def test_other_datasets_are_read_as_written(kind):
    dataset = AS_WRITTEN[kind]()
    loader = Loader(dataset, 7, sampler=ORDER, num_workers=0)
    assert_exactly(list(loader), list(data.DataLoader(dataset, 7, sampler=ORDER)))
    assert "whole batches" not in loader.explain()


def test_a_collate_function_that_the_user_has_registered_is_called(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: torch.stack(batch).flip(0))
    assert_like_stock(pairs())


@pytest.mark.parametrize("indices", [[True, True], [[1, 2], [3, 4]], list(torch.tensor([[1], [2]]))])
def test_an_index_that_is_no_integer_means_what_it_does_to_the_tensor(indices):
    assert_like_stock(pairs(), sampler=indices)


@pytest.mark.parametrize("kind", ["TensorDataset", "array", "split", "cached"])
@pytest.mark.parametrize("bad", [COUNT, -COUNT - 1, 2**70])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_index_fails_in_its_own_batch(kind, bad, workers, name):
    dataset = filled(pairs(), name) if kind == "cached" else PLAIN[kind]()
    batches = iter(Loader(dataset, 2, sampler=[0, -1, 2, bad, 4, 5], num_workers=workers))
    with pytest.raises(Exception) as expected:
        dataset[bad]
    assert_exactly(next(batches), data.default_collate([dataset[0], dataset[-1]]))
    with pytest.raises(expected.type) as raised:
        next(batches)
    assert str(raised.value) == str(expected.value)
    assert_exactly(list(batches), [data.default_collate([dataset[4], dataset[5]])])


@pytest.mark.parametrize("edit", ["in place", "assigned"])
@pytest.mark.parametrize(("workers", "most_copied"), [(0, 0), (2, 10**6), (2, 0)])
def test_an_edit_shows_when_it_does_under_dataloader(edit, workers, most_copied, monkeypatch):
    monkeypatch.setattr(routes, "_MOST_FROZEN_BYTES", most_copied)

    def labels(kind):
        dataset, seen = pairs(), []
        loader = kind(dataset, 8, num_workers=workers)
        for _ in range(2):
            for _, batch in loader:
                seen += batch.tolist()
                features, old = dataset.tensors
                dataset.tensors = features, old.add_(100) if edit == "in place" else old + 100
        return seen

    assert labels(Loader) == labels(data.DataLoader)
    text = Loader(pairs(), 8, num_workers=workers).explain()
    assert ("worker processes" in text) == (workers and not most_copied)
    assert ("reads a copy" in text) == bool(most_copied)


def test_workers_gather_from_the_dataset_that_worker_init_fn_leaves(monkeypatch):
    def negate(_):
        data.get_worker_info().dataset.tensors[1].neg_()

    monkeypatch.setattr(BatchReads, "__init__", None)
    options = {"batch_size": 8, "num_workers": 1, "worker_init_fn": negate}
    assert_same(list(Loader(pairs(), **options)), list(data.DataLoader(pairs(), **options)), exact=True)


@pytest.mark.parametrize("is_cached", [False, True])
def test_large_batches_are_gathered_on_threads(is_cached, name, monkeypatch):
    threads, take = set(), Gatherer.take
    monkeypatch.setattr(
        Gatherer, "take", lambda *given: (threads.add(threading.get_ident()), take(*given))[1]
    )
    source = data.TensorDataset(numbers(3000))
    dataset, order = filled(source, name) if is_cached else source, ORDER * 10
    batches = list(Loader(dataset, 100, sampler=order, num_workers=2))
    assert_exactly(batches, list(data.DataLoader(source, 100, sampler=order)))
    assert threads - {threading.get_ident()}


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [300, 9000])
def test_a_shuffle_keeps_its_order_and_resumes(batch_size, drop_last):
    def new_loader():
        return Loader(torch.arange(20_000), batch_size, True, seed=1, num_workers=2, drop_last=drop_last)

    first, resumed = new_loader(), new_loader()
    batches = iter(first)
    start = next(batches)
    resumed.load_state_dict(first.state_dict())
    expected = list(data.BatchSampler(first.sampler, batch_size, drop_last))
    assert [batch.tolist() for batch in (start, *resumed)] == expected
    assert [batch.tolist() for batch in batches] == expected[1:]


@pytest.mark.parametrize(("is_cached", "most_ahead"), [(False, 0), (True, 256)])
def test_a_users_sampler_is_not_read_far_ahead(is_cached, most_ahead, name):
    given = []

    class Adaptive:
        def __iter__(self):
            for index in ORDER * 100:
                given.append(index)
                yield index

    dataset = filled(pairs(), name) if is_cached else pairs()
    for step, _ in enumerate(Loader(dataset, 32, sampler=Adaptive(), num_workers=0), 1):
        assert len(given) <= 32 * step + most_ahead


@pytest.mark.parametrize("is_cached", [False, True])
def test_gathered_batches_reach_their_device_and_memory_format(is_cached, name, one_by_one):
    source = data.TensorDataset(numbers(3, 2, 2), torch.arange(COUNT))
    dataset = filled(source, name) if is_cached else source
    assert all(each.is_meta for each in tree_leaves(list(Loader(dataset, 8, device="meta"))))
    (images, _), *_ = Loader(dataset, 8, memory_format=torch.channels_last)
    assert images.is_contiguous(memory_format=torch.channels_last) and images.equal(source.tensors[0][:8])
    assert not one_by_one
