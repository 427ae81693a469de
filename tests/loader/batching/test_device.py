"""Getting batches to a device. The tests marked `cuda` run under `pytest -m cuda`."""

import threading

import pytest
import torch
from support import Values, start

from onecopy import Loader
from onecopy.loader.batching.device import _pinnable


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
