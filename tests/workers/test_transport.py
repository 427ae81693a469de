import ctypes
import gc
import io
import resource
import signal
import threading
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import photo
from support.faults import Bell, Child, forked, own_files, private_tmpfs, wait_until
from torch import multiprocessing
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import tv_tensors

import onecopy
from onecopy.workers import lending, transport

LARGE = 100_000
PR_SET_DUMPABLE = 4
Pair = namedtuple("Pair", "image label")

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse invariant", "ignore:.set_vital", "ignore:batches travel"
)


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's would spin while the workers want the cores.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def installed():
    installation = onecopy.install(quiet=True)
    yield
    installation.uninstall()


class Made:
    def __init__(self, make, length=1):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def numbered(index):
    return torch.full((LARGE,), index, dtype=torch.int32), index


def loader_of(make=numbered, length=1, **options):
    return DataLoader(Made(make, length), **{"num_workers": 1, "timeout": 60, **options})


def as_it_is(value):
    return value


def sent(make):
    (batch,) = loader_of(lambda _: make(), batch_size=None, collate_fn=as_it_is)
    return batch


def buffers(pid="self"):
    """Return the inodes of the buffers that a process has mapped, by the addresses that they cover."""
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {
        range(*(int(end, 16) for end in line[0].split("-"))): line[4]
        for line in lines
        if "/memfd:batch" in line
    }


def buffer_of(tensor):
    return next((inode for span, inode in buffers().items() if tensor.data_ptr() in span), None)


def described(values):
    """Return all that a program can see of some tensors and arrays, with which of them share memory."""
    addresses, found = {}, []
    for value in values:
        if isinstance(value, np.ndarray):
            flags = value.flags.writeable, value.flags.aligned
            same = [value is other for other in values]
            found.append((type(value), value.dtype.str, value.strides, flags, same, value.tolist()))
        elif value.layout != torch.strided:
            found.append((value.layout, value.to_dense().tolist()))
        else:
            storage = value.untyped_storage()
            layout = value.dtype, value.shape, value.stride(), value.storage_offset(), value.requires_grad
            memory = storage.nbytes(), storage.is_shared(), storage.resizable()
            alias = addresses.setdefault(storage.data_ptr(), len(addresses))
            found.append((type(value), layout, memory, alias, value.tolist()))
    return found


def alone_and_installed(function):
    alone = function()
    installation = onecopy.install(quiet=True)
    try:
        return alone, function()
    finally:
        installation.uninstall()


@pytest.mark.parametrize("size", [0, 12, LARGE])
def test_tensors_and_arrays_of_every_kind_arrive_as_from_torch(size):
    def make():
        plain = torch.arange(size, dtype=torch.float32).view(1, 4, size // 4)
        array = np.arange(float(size)).reshape(4, -1 if size else 0)
        return [
            *(plain, plain, plain.transpose(1, 2), plain[0, 1], plain[:, :1].expand(3, 2, -1)),
            *(plain.bfloat16(), plain > 5, plain.clone()[0, 2], plain.clone().requires_grad_()),
            *(plain.to_sparse(), tv_tensors.Mask(plain[0].long()), torch.nn.Parameter(plain + 1)),
            *(torch.tensor(size), torch.from_numpy(array)),
            *(array, array, array.T, array[:, ::2], array[::-1], array.astype(">f8"), array.view(np.matrix)),
            *(
                np.frombuffer(bytes(4 * size), np.uint8),
                np.broadcast_to(1.5, (2, size)),
                np.array(["a", None]),
            ),
        ]

    alone, ours = alone_and_installed(lambda: described(sent(make)))
    assert [number for number, pair in enumerate(zip(alone, ours, strict=True)) if pair[0] != pair[1]] == []


def varied(size, index):
    plain = torch.arange(3.0 * size).view(1, 3, 2, -1) + index
    return [
        plain,
        plain.contiguous(memory_format=torch.channels_last),
        plain.long() if index else plain,
        plain.numpy(),
        tv_tensors.Image(plain[0]),
        plain[:0],
        torch.tensor(index),
    ]


@pytest.mark.parametrize("size", [4, LARGE // 4])
def test_default_collate_stacks_as_it_does_alone(size):
    make = partial(varied, size)
    alone, ours = alone_and_installed(lambda: described(*loader_of(make, 2, batch_size=2)))
    assert [number for number, pair in enumerate(zip(alone, ours, strict=True)) if pair[0] != pair[1]] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda index: torch.ones(LARGE + index),
        lambda index: torch.ones(LARGE - index),
        lambda index: torch.ones(LARGE, requires_grad=True),
        lambda index: torch.ones(LARGE).to_sparse(),
        lambda index: None if index else torch.ones(LARGE),
        lambda index: 1 // index,
    ],
)
def test_errors_are_torchs_own(make):
    def error():
        batches = iter(loader_of(make, 2, batch_size=2))
        with pytest.raises(Exception, match="in DataLoader worker process 0") as caught:
            next(batches)
        assert not list(batches)  # This ends the worker. The garbage collector would take five seconds.
        return caught.type, str(caught.value).strip().splitlines()[-1]

    alone, ours = alone_and_installed(error)
    assert ours == alone


@dataclass
class Custom:
    values: torch.Tensor


def test_any_structure_arrives(installed):
    names = [f"{number}.jpg" for number in range(LARGE)]
    batch = sent(lambda: {"pair": Pair(photo(0, 400, 400), names), "custom": Custom(torch.ones(LARGE))})
    assert batch["pair"] == Pair(photo(0, 400, 400), names) and type(batch["pair"]) is Pair
    assert batch["custom"].values.sum() == LARGE and buffer_of(batch["custom"].values)


def test_what_default_collate_stacks_is_not_copied(installed):
    def collate(samples):
        values, _ = default_collate(samples)
        return values.T, buffer_of(values)

    ((values, inode),) = loader_of(length=2, batch_size=2, collate_fn=collate)
    assert inode and buffer_of(values) == inode


def test_a_tensor_that_is_shared_stays_so_and_a_table_is_not_copied_for_each_row(installed):
    counter, table = torch.zeros(LARGE).share_memory_(), torch.zeros(10, LARGE)
    first, second = loader_of(lambda index: (counter, table[index]), 2, batch_size=None)
    first[0].add_(1)
    assert counter[0] == 1
    assert first[1].untyped_storage().data_ptr() == second[1].untyped_storage().data_ptr()


def test_edits_reach_neither_the_worker_nor_later_batches(installed):
    constant = torch.zeros(LARGE)
    for values in loader_of(lambda _: constant, 20, batch_size=None):
        assert not values.any()
        values.add_(1)


def through_torch_save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.fixture(params=["file_descriptor", "file_system"])
def strategy(request):
    multiprocessing.set_sharing_strategy(request.param)
    yield request.param
    multiprocessing.set_sharing_strategy("file_descriptor")


def test_what_the_loop_keeps_never_changes_while_the_rest_is_recycled(installed, strategy):
    ways = [as_it_is, lambda t: t[0, 5:9], torch.Tensor.numpy, np.from_dlpack, through_torch_save]
    ways += [lambda t: t.share_memory_().numpy(), lambda t: t.untyped_storage()]
    kept, inodes = {}, set()
    for number, (values, _) in enumerate(loader_of(length=20 * len(ways), num_workers=2)):
        assert values.eq(number).all()
        inodes.add(buffer_of(values))
        if number % 20 == 0:
            kept[number] = ways[number // 20](values)
    for number, value in kept.items():
        if isinstance(value, torch.UntypedStorage):
            value = torch.empty(0, dtype=torch.int32).set_(value)
        assert (value == number).all()
    assert None not in inodes and len(inodes) <= 12 + len(ways)


def test_a_view_outlives_torchs_moving_of_its_storage(installed, strategy):
    batches = iter(loader_of(length=20))
    values = next(batches)[0]
    view, (reader, writer) = values.numpy(), multiprocessing.Pipe()
    writer.send(values)
    reader.recv()
    del values
    assert sum(1 for _ in batches) == 19 and not view.any()


def test_all_batches_can_be_kept_and_arrays_cost_no_descriptor(installed):
    list(loader_of())
    before = len(own_files())
    kept = list(loader_of(lambda index: np.full(LARGE, index), 60, batch_size=None, collate_fn=as_it_is))
    assert all((array == number).all() for number, array in enumerate(kept))
    wait_until(lambda: len(own_files()) <= before)


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_a_batch_that_a_fork_has_inherited_stays_as_it_is(installed, kind):
    go_on = Bell()
    batches = iter(
        loader_of(lambda index: kind(numbered(index)[0]), 20, batch_size=None, collate_fn=as_it_is)
    )
    held = [next(batches)]
    child = Child(lambda: (go_on.wait(), bool(held[0].any()))[1])
    held.clear()
    assert sum(1 for _ in batches) == 19
    go_on.ring()
    assert child.result() is False


def test_a_batch_that_went_to_another_process_stays_as_it_is(installed):
    go_on, (reader, writer) = Bell(), multiprocessing.Pipe()
    child = Child(lambda: (go_on.wait(), bool(reader.recv().any()))[1])
    batches = iter(loader_of(length=20))
    writer.send(next(batches)[0])
    assert sum(1 for _ in batches) == 19
    go_on.ring()
    assert child.result() is False


def test_what_the_worker_keeps_is_not_overwritten(installed):
    kept = []

    def collate(samples):
        kept.append(default_collate(samples)[0])
        return kept[-1], [int(each[0, -1]) for each in kept]

    for number, (_, seen) in enumerate(loader_of(length=20, collate_fn=collate)):
        assert seen == list(range(number + 1))


class Stream(IterableDataset):
    def __iter__(self):
        return map(numbered, range(9))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_passes_that_are_broken_off_leave_persistent_workers_right(installed, method):
    loader = DataLoader(Stream(), 2, num_workers=1, persistent_workers=True, multiprocessing_context=method)
    firsts = [next(iter(loader))[0] for _ in range(10)]
    for values, labels in loader:
        assert buffer_of(values) and values.eq(labels[:, None]).all()
    assert all(values[:, -1].tolist() == [0, 1] for values in firsts)


def test_a_stateful_loader_resumes(installed):
    first, second = (StatefulDataLoader(Made(numbered, 6), num_workers=1, in_order=False) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [(int(values[0, -1]), bool(buffer_of(values))) for values, _ in second] == [
        (number, True) for number in range(1, 6)
    ]


def test_epochs_leave_nothing_behind(installed):
    def held():
        gc.collect()
        files = [file for file in own_files().values() if "batch" in file or "/torch_" in file]
        return len(files), len(buffers())

    before = held()
    for _ in range(5):
        list(loader_of(length=6, num_workers=2))
        next(iter(loader_of(length=6, num_workers=2)))
    assert held() == before


def worker_of(batches):
    return psutil.Process(batches._workers[0].pid)


def test_buffers_stay_few_whatever_the_sizes_and_however_many_were_kept(installed):
    def own_bytes():
        return sum(
            len(span) for span, inode in buffers(worker_of(batches).pid).items() if inode not in inherited
        )

    inherited = set(buffers().values())  # from batches that earlier tests have left
    batches = iter(loader_of(lambda index: torch.ones(LARGE * (1 + index * 7 % 5)), 200))
    kept = [next(batches) for _ in range(60)]
    assert own_bytes() < 12 * 5 * 4 * LARGE
    del kept
    for _ in range(100):
        next(batches)
    assert own_bytes() < 12 * 5 * 4 * LARGE


def wasteful(index):
    """Allocate and free 64 MB in small blocks. Return whether that took fresh pages, and a large tensor."""
    before = psutil.Process().memory_info().rss
    blocks = [np.ones(1 << 20, np.uint8) for _ in range(64)]
    return psutil.Process().memory_info().rss - before > len(blocks) << 19, torch.ones(LARGE)


@pytest.fixture
def trimmed_heap():
    """A worker inherits the heap, whose free blocks would otherwise be resident already."""
    if not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        pytest.skip("needs glibc")
    gc.collect()
    libc.malloc_trim(0)


def test_a_worker_uses_freed_memory_again_but_for_a_spike(installed, trimmed_heap):
    def make(index):
        if index == 3:
            np.ones(300 << 20, np.uint8)
        return wasteful(index)

    fresh = [is_fresh for is_fresh, _ in loader_of(make, 6, batch_size=None)]
    assert fresh[1:] == [False, False, False, True, False]


def test_a_worker_keeps_nothing_while_ram_is_short(installed, trimmed_heap, monkeypatch):
    monkeypatch.setattr(transport, "is_ram_short", lambda: True)
    assert all([is_fresh for is_fresh, _ in loader_of(wasteful, 4, batch_size=None)][1:])


def test_an_idle_worker_frees_its_buffers_and_then_goes_on(installed, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_SECONDS", 0.02)
    loader, inherited = loader_of(length=8, persistent_workers=True), set(buffers().values())
    for _ in range(2):
        batches = iter(loader)
        assert [int(values[0, -1]) for values, _ in batches] == list(range(8))
        wait_until(lambda batches=batches: inherited.issuperset(buffers(worker_of(batches).pid).values()))


def test_a_batch_of_more_tensors_than_descriptors_to_spare_arrives(installed):
    def few_descriptors(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(own_files()) + 60,) * 2)

    def make(index):
        return [np.full(LARGE, number) for number in range(100)]

    (arrays,) = loader_of(make, batch_size=None, collate_fn=as_it_is, worker_init_fn=few_descriptors)
    assert [array[-1] for array in arrays] == list(range(100))


@pytest.mark.parametrize("attempt", range(3))
def test_a_killed_worker_is_reported(installed, attempt):
    batches = iter(loader_of(length=50))
    first = next(batches)[0]
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        worker_of(batches).send_signal(signal.SIGKILL)
        list(batches)
    batches._shutdown_workers()
    assert not first.any()


def test_an_unpicklable_batch_is_reported_by_the_queue(installed, capfd):
    batches = iter(
        loader_of(lambda _: (torch.ones(LARGE), threading.Lock()), collate_fn=as_it_is, timeout=0.01)
    )
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    wait_until(lambda: "cannot pickle '_thread.lock'" in capfd.readouterr().err)
    batches._shutdown_workers()


@pytest.mark.parametrize("broken", ["_try_out", "lend", "_allocate"])
def test_after_a_fault_batches_take_torchs_way(installed, monkeypatch, broken):
    def fail(*_):
        raise OSError("broken")

    monkeypatch.setattr(lending.Lender, broken, fail)
    for number, (values, _) in enumerate(loader_of(length=4)):
        assert values.eq(number).all() and not buffer_of(values)


def test_a_worker_that_its_parent_may_not_look_into_takes_torchs_way(installed):
    def hide(_):
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)

    ((values, _),) = loader_of(worker_init_fn=hide)
    assert not values.any() and not buffer_of(values)


def with_a_small_dev_shm():
    private_tmpfs("/dev/shm", "1m")
    onecopy.install(quiet=True)
    assert [int(values.max()) for values, _ in loader_of(length=40, batch_size=20)] == [19, 39]


def test_large_batches_need_no_room_in_dev_shm():
    forked(with_a_small_dev_shm)
