"""A loader claims the RAM that its batches take on the host."""

from contextlib import nullcontext

import pytest
import torch
from torchvision import transforms

from onecopy import ImageFolder, Loader, cache
from onecopy.fill import window
from onecopy.loader import prefetch
from onecopy.loader.batching import device


@pytest.fixture
def claim(monkeypatch):
    """Return the function that runs a pass, and gives the least bytes that it has claimed in the end."""
    needed = []

    class Noted(prefetch.InFlight):
        def __init__(self, wanted_bytes, needed_bytes=0):
            super().__init__(wanted_bytes, needed_bytes)
            needed.append(needed_bytes)

    def claim(*arguments, **options):
        assert list(Loader(*arguments, **options))
        return needed[-1]

    monkeypatch.setattr(prefetch, "InFlight", Noted)
    return claim


@pytest.mark.parametrize("workers", [0, 1])
def test_floats_that_exist_only_on_the_device_are_not_counted(claim, folder, workers):
    steps = [transforms.Resize((200, 200)), transforms.ToTensor()]
    dataset = ImageFolder(folder, transforms.Compose(steps))
    on_host, for_device = (claim(dataset, 4, num_workers=workers, device=each) for each in ("cpu", "meta"))
    assert on_host / for_device == pytest.approx(4, rel=0.01)


def test_what_the_users_code_makes_on_the_device_is_not_counted(claim):
    assert claim(range(2), collate_fn=lambda _: torch.empty(1 << 40, device="meta"), num_workers=0) < 100


def ragged(_):
    return [torch.zeros(1025, dtype=torch.uint8), torch.zeros(4096, dtype=torch.uint8)]


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def pinning(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(device, "pinning_device", lambda: torch.device("cuda:0"))
        monkeypatch.setattr(device, "working_on", lambda _: nullcontext())
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self.as_subclass(Pinned))


class Pinned(torch.Tensor):
    def is_pinned(self):
        return True


@pytest.mark.parametrize("workers", [0, 1])
def test_each_pinned_copy_counts_as_torch_rounds_it(claim, pinning, workers):
    plain, pinned = (
        claim(range(2), collate_fn=ragged, num_workers=workers, pin_memory=p) for p in (False, True)
    )
    assert pinned - plain == 3 * (2048 + 4096)


def test_a_batch_that_is_made_in_pinned_memory_counts_once(claim, pinning):
    def made_pinned(samples):
        return [each.pin_memory() for each in ragged(samples)]

    assert claim(range(2), collate_fn=made_pinned, num_workers=0, pin_memory=True) == 4 * (1 + 2048 + 4096)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_room_for_many_misses_is_kept_only_where_they_are_read_ahead(monkeypatch, name, thread_safe):
    wanted, claim = [], window.InFlight
    monkeypatch.setattr(
        window, "InFlight", lambda nbytes, **more: wanted.append(nbytes) or claim(nbytes, **more)
    )

    class Volumes:
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return torch.full([100_000], index, dtype=torch.uint8)

    list(Loader(cache(Volumes(), name, thread_safe=thread_safe), 4, num_workers=0))
    assert (max(wanted) > 1_000_000) == thread_safe
