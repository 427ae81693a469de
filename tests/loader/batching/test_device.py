"""Getting batches to a device. The tests marked `cuda` run under `pytest -m cuda`."""

import collections
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from support import Values, run, start
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from onecopy import Loader, cache
from onecopy.loader.batching.device import _pinnable
from onecopy.system import accelerators


def test_a_tensor_whose_elements_share_memory_is_copied_before_it_is_pinned():
    dense = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert _pinnable(dense) is dense
    for shared in (torch.arange(3).expand(4, 3), torch.arange(9).unfold(0, 3, 1)):
        like_pinned = torch.empty_strided(shared.shape, _pinnable(shared).stride(), dtype=shared.dtype)
        assert (
            like_pinned.copy_(shared).equal(shared)
            and like_pinned.untyped_storage().nbytes() == shared.nbytes
        )


class MovedInPlace:
    def __init__(self, samples):
        self.values = torch.tensor(samples)

    def to(self, device):
        self.values = self.values.to(device)


def test_a_batch_that_moves_in_place_arrives():
    (batch,) = Loader(range(4), 4, collate_fn=MovedInPlace, num_workers=0, device="meta")
    assert batch.values.is_meta


class Frozen(Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class FrozenByKeywords(Frozen):
    def __init__(self, **items):
        super().__init__(items)


class Row(Sequence):
    def __init__(self, items):
        self._items = list(items)

    def __getitem__(self, index):
        return self._items[index]

    def __len__(self):
        return len(self._items)


class Views(list):
    def __init__(self, items, note):
        super().__init__(items)
        self.note = note


class Record(dict):
    pass


class Pair(tuple):
    pass


Named = collections.namedtuple("Named", "x")
CONTAINERS = {
    "immutable mapping": lambda x: Frozen({0: x}),
    "mapping proxy": lambda x: MappingProxyType({0: x}),
    "dict subclass": lambda x: Record({0: x}),
    "OrderedDict": lambda x: collections.OrderedDict({0: x}),
    "defaultdict": lambda x: collections.defaultdict(list, {0: x}),
    "UserDict": lambda x: collections.UserDict({0: x}),
    "ChainMap": lambda x: collections.ChainMap({}, {0: x}),
    "list subclass": lambda x: Views([x], "note"),
    "UserList": lambda x: collections.UserList([x]),
    "deque": lambda x: collections.deque([x]),
    "immutable sequence": lambda x: Row([x]),
    "tuple subclass": lambda x: Pair([x]),
    "named tuple": Named,
}


def first(samples):
    return samples[0]


@pytest.mark.parametrize("collate_fn", [None, first])
@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_tensors_move_in_every_container_which_keeps_its_type(wrap, collate_fn):
    samples = [wrap([wrap(torch.ones(2))]) for _ in range(2)]
    (expected,) = DataLoader(samples, 2, collate_fn=collate_fn)
    (batch,) = Loader(samples, 2, collate_fn=collate_fn, num_workers=0, device="meta")
    assert type(batch) is type(expected) is type(batch[0][0])
    assert batch[0][0][0].is_meta and batch[0][0][0].shape == expected[0][0][0].shape
    assert getattr(batch, "note", None) == getattr(expected, "note", None)
    assert samples[0][0][0][0].is_cpu


@dataclasses.dataclass(frozen=True, slots=True)
class Fields:
    x: object


class OnlyPins:
    """The custom batch of DataLoader's manual."""

    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return self


def moved(batch):
    return next(iter(Loader([0], collate_fn=lambda _: batch, num_workers=0, device="meta")))


@pytest.mark.parametrize("kind", [Fields, OnlyPins, SimpleNamespace])
def test_tensors_move_in_attributes(kind):
    batch = kind(x=[torch.ones(2)])
    assert type(moved(batch)) is kind and moved(batch).x[0].is_meta and batch.x[0].is_cpu


def test_a_container_that_cannot_be_made_again_becomes_a_plain_one_only_if_it_holds_tensors():
    others = [FrozenByKeywords(a=[1]), range(10**12), collections.UserString("text"), torch.Size([2]), Fields]
    batch, *rest = moved([FrozenByKeywords(a=torch.ones(2)), *others])
    assert type(batch) is dict and batch["a"].is_meta
    assert list(map(id, rest)) == list(map(id, others))


def test_a_packed_sequence_leaves_its_sizes_on_the_host():
    batch = moved(pack_sequence([torch.ones(2)]))
    assert batch.data.is_meta and batch.batch_sizes.is_cpu


def test_pinning_follows_the_accelerator():
    pytest.importorskip("torch.accelerator")
    script = """if True:
        import torch, onecopy
        from torch.utils import backend_registration

        class Batch(list):
            def pin_memory(self):
                return "pinned"

        def pinned():
            kinds = torch.utils.data.DataLoader, onecopy.Loader
            loaders = [kind([0], collate_fn=Batch, pin_memory=True, num_workers=0) for kind in kinds]
            return [list(loader) == ["pinned"] for loader in loaders]

        print(*pinned())
        backend_registration._setup_privateuseone_for_python_backend("toy")
        print(*pinned(), torch.cuda.is_initialized())
    """
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("needs a torch that makes accelerators in Python")
    assert run("-c", script).split() == ["False", "False", "True", "True", "False"]


def test_a_torch_without_accelerators_pins_for_cuda(monkeypatch):
    monkeypatch.delattr(torch, "accelerator", raising=False)
    assert accelerators.pinning_device() is None
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert accelerators.pinning_device() == torch.device("cuda:3")


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that was built for CUDA")
def test_the_runtime_that_torch_has_loaded_can_swap_a_threads_capture_mode():
    assert accelerators._capture_mode_swap() is not None


@pytest.mark.cuda
@pytest.mark.parametrize("on_threads", [True, False])
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_graph_is_captured_while_batches_are_pinned(on_threads, options, name):
    rows = Values([torch.full((1 << 20,), float(index)) for index in range(64)])
    dataset = cache(rows, name, thread_safe=True) if on_threads else rows
    static, sums = torch.zeros(4, 1 << 20, device="cuda"), []
    for batch in Loader(dataset, 4, num_workers=2, **options):
        # Each capture first empties torch's pinned memory, so our threads must allocate meanwhile.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(200):
                firsts = static[:, 0] + 0
        static.copy_(batch)
        graph.replay()
        sums += firsts.tolist()
    assert sums == list(range(64))


def expanded(samples):
    return torch.tensor(samples)[:, None].expand(-1, 5)


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_an_expanded_tensor_is_pinned_and_sent(workers):
    (pinned,) = Loader(range(4), 4, collate_fn=expanded, num_workers=workers, pin_memory=True)
    (sent,) = Loader(range(4), 4, collate_fn=expanded, num_workers=workers, device="cuda")
    assert pinned.is_pinned() and pinned.equal(expanded(range(4))) and sent.cpu().equal(pinned)


class Pinnable:
    def __init__(self, samples):
        self.thread = None

    def pin_memory(self):
        self.thread = threading.current_thread()
        return self


@pytest.mark.cuda
def test_workers_batches_are_not_pinned_on_the_training_thread():
    (batch,) = Loader(range(4), 4, collate_fn=Pinnable, num_workers=1, pin_memory=True)
    assert batch.thread not in (None, threading.current_thread())


@pytest.mark.cuda
def test_what_the_users_code_makes_on_the_gpu_is_waited_for():
    class Slow(Values):
        def __getitem__(self, index):
            torch.cuda._sleep(5_000_000)
            return torch.ones(9), torch.zeros((), device="cuda") + index

    labels = [labels for _, labels in Loader(Slow(range(20)), 4, num_workers=0, device="cuda")]
    assert torch.cat(labels).tolist() == list(range(20))


@pytest.mark.cuda
def test_new_loaders_strand_no_memory():
    reserved = []
    for _ in range(12):
        assert len(list(Loader(torch.ones(2, 1 << 22), num_workers=0, device="cuda"))) == 2
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]


@pytest.mark.cuda
def test_the_constructor_spoils_no_fork_and_a_pass_touches_one_gpu():
    script = """
        import os, torch, onecopy

        last = torch.cuda.device_count() - 1
        loader = onecopy.Loader(torch.ones(4, 9999), 2, num_workers=1, device=last, pin_memory=True)
        if os.fork() == 0:
            print(sum(batch.is_cuda for batch in loader))
            print([gpu for gpu in range(last) if torch._C._cuda_hasPrimaryContext(gpu)], flush=True)
            os._exit(0)
        os.wait()
    """
    assert start(script).communicate()[0] == "2\n[]\n"
