import os
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import photo
from support.faults import Bell, Child, forked, own_files, private_tmpfs
from support.pools import results_of
from torch.utils.data import default_collate
from torchvision import tv_tensors

from onecopy.workers.pool import WorkerPool
from onecopy.workers.worker import result_array

LARGE = 100_000
Pair = namedtuple("Pair", "image label")


@dataclass
class Custom:
    values: torch.Tensor


def through_a_worker(make):
    with WorkerPool(lambda _: make(), 1, seed=0, timeout=60) as pool:
        return pool.result(pool.submit(0, 0))


def mapped_buffers():
    """Return the inodes of the buffers that this process has mapped, by the addresses that they cover."""
    lines = [
        line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:batch" in line
    ]
    return {range(*(int(end, 16) for end in line[0].split("-"))): line[4] for line in lines}


def buffer_of(array):
    return next((inode for span, inode in mapped_buffers().items() if array.ctypes.data in span), None)


@pytest.mark.parametrize("size", [0, 12, 4 * LARGE])
def test_tensors_of_every_kind_arrive_as_they_were(size):
    def make():
        plain = torch.arange(size, dtype=torch.float32).view(1, 4, size // 4, 1)
        return [
            plain,
            plain.bfloat16(),
            plain > 5,
            plain.transpose(1, 2),
            plain[0, 1],
            plain[:, :1].expand(3, 2, -1, 2),
            plain.clone().requires_grad_(),
            plain.to_sparse(),
            tv_tensors.Mask(plain[0].long()),
            torch.tensor(size),
        ]

    for arrived, expected in zip(through_a_worker(make), make(), strict=True):
        assert (type(arrived), arrived.requires_grad) == (type(expected), expected.requires_grad)
        torch.testing.assert_close(arrived, expected, atol=0, rtol=0)


def test_any_structure_arrives_and_its_arrays_can_be_written():
    def make():
        large, fixed = np.arange(LARGE * 2.0).reshape(2, -1), np.frombuffer(bytes(4 * LARGE), np.uint8)
        boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYWH", canvas_size=(4, 5))
        return {
            "arrays": [large, large.T, large[:, ::2], fixed, fixed[:3], np.array(["a", None])],
            "pair": Pair(photo(0, 400, 400), boxes),
            "custom": Custom(torch.ones(LARGE)),
            "names": [f"{number}.jpg" for number in range(LARGE)],
        }

    arrived, expected = through_a_worker(make), make()
    for array, other in zip(arrived["arrays"], expected["arrays"], strict=True):
        assert np.array_equal(array, other) and array.flags.writeable
    assert arrived["pair"].image == expected["pair"].image and arrived["pair"].label.canvas_size == (4, 5)
    assert arrived["custom"].values.sum() == LARGE and arrived["names"] == expected["names"]


def test_a_row_of_a_large_tensor_travels_alone():
    table = torch.zeros(1000, 1000)
    assert through_a_worker(lambda: table[3]).untyped_storage().nbytes() == 4000


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.from_numpy(result_array((2, LARGE), np.float32)),
        lambda: default_collate([np.ones(LARGE)] * 2),
    ],
)
def test_result_arrays_and_collated_tensors_are_not_copied(allocate):
    def make():
        tensor = allocate().fill_(7)
        return {"nested": [tensor.T]}, buffer_of(tensor.numpy())

    batch, inode = through_a_worker(make)
    assert inode is not None and buffer_of(batch["nested"][0].numpy()) == inode
    assert batch["nested"][0].eq(7).all()


def test_mixed_dtypes_are_promoted_as_in_the_loops_process():
    samples = [torch.ones(LARGE, dtype=torch.int64), torch.full((LARGE,), 0.5)]
    torch.testing.assert_close(through_a_worker(lambda: default_collate(samples)), default_collate(samples))


def numbered(number):
    return torch.full((LARGE + number % 7 * 1000,), number), torch.tensor([number])


def test_kept_views_never_change_and_cost_no_descriptor_while_dropped_results_are_recycled():
    kept, labels, inodes = {}, [], set()
    with WorkerPool(numbered, 2, seed=0) as pool:
        descriptors = len(own_files())
        for number, (values, label) in enumerate(results_of(pool, range(200), ahead=4)):
            assert values.eq(number).all()
            labels.append(label)
            inodes.add(buffer_of(values.numpy()))
            if number % 50 == 0:
                kept[number] = values[5:9].numpy()
        assert len(own_files()) == descriptors
    assert all((view == number).all() for number, view in kept.items())
    assert torch.cat(labels).tolist() == list(range(200)) and len(inodes) < 50


def test_buffers_are_freed_with_the_last_result_that_uses_them():
    before = len(mapped_buffers())
    with WorkerPool(numbered, 1, seed=0) as pool:
        kept = list(results_of(pool, range(40), ahead=2))
        assert [values[-1] for values, _ in kept] == list(range(40))
        del kept[1:]
        assert len(mapped_buffers()) - before <= 8
    assert len(mapped_buffers()) - before == 1
    kept.clear()
    assert len(mapped_buffers()) == before


def test_a_result_that_a_forked_child_has_inherited_stays_as_it_is():
    go_on = Bell()
    with WorkerPool(numbered, 1, seed=0) as pool:
        held = [pool.result(pool.submit(6, 0))[0]]
        child = Child(lambda: (go_on.wait(), held[0].unique().tolist())[1])
        held.clear()
        assert sum(1 for _ in results_of(pool, range(20), ahead=1)) == 20
    go_on.ring()
    assert child.result() == [6]


def collate_with_a_small_dev_shm():
    private_tmpfs("/dev/shm", "1m")
    images, masks = through_a_worker(
        lambda: default_collate([(torch.ones(10 * LARGE), tv_tensors.Mask(torch.ones(1000, 1000)))] * 2)
    )
    assert images.sum() == masks.sum() == 20 * LARGE and not os.listdir("/dev/shm")


def test_results_need_no_room_in_dev_shm():
    forked(collate_with_a_small_dev_shm)
