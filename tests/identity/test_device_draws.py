"""Draws on an accelerator are seen. Without one, a generator on the CPU stands where CUDA's would."""

from contextlib import nullcontext

import pytest
import support
import torch

import onecopy
from onecopy.identity.draws.watching import DrawWatch, GeneratorWatch


class StandIn(torch.overrides.TorchFunctionMode):
    """Serves `torch.rand(device="cuda")`, and starts the device at its first use, as torch does."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.set = monkeypatch.setattr

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.rand or kwargs != {"device": "cuda"}:
            return function(*args, **kwargs or {})
        if not torch.cuda.is_initialized():
            self.set(torch.cuda, "default_generators", (torch.Generator(), torch.Generator()))
            self.set(torch.cuda, "_initialized", True)
        return torch.rand(*args, generator=torch.cuda.default_generators[1])


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    with StandIn(monkeypatch) if request.param == "stand-in" else nullcontext():
        yield


def draw(count=1):
    return torch.rand(count, device="cuda").cpu()


@pytest.mark.parametrize("kind", [DrawWatch, GeneratorWatch])
def test_a_draw_is_seen_also_in_the_call_that_starts_the_device(kind, device):
    first, second = kind().call(draw), kind().call(draw)
    assert all(not each.repeats and "generator on cuda:" in each.drew for each in (first, second))
    assert not first.result.equal(second.result)


@pytest.mark.parametrize("kind", [DrawWatch, GeneratorWatch])
def test_starting_the_device_is_no_draw(kind, device):
    assert kind().call(lambda: draw(0)).repeats


def test_each_batch_gets_other_numbers(device):
    loader = onecopy.Loader(range(4), collate_fn=lambda _: draw().item(), num_workers=0)
    assert len(set(loader)) == 4


def test_looking_starts_nothing_and_a_plug_ins_generator_is_seen():
    script = """if True:
        import types, torch
        from onecopy.identity.draws.watching import DrawWatch

        own, toy = torch.Generator(), types.ModuleType("toy")
        toy.is_initialized, toy.device_count = lambda: True, lambda: 1
        toy.get_rng_state = lambda device: own.get_state()
        torch.utils.rename_privateuse1_backend("toy")
        torch._register_device_module("toy", toy)
        torch.cuda._lazy_init = torch.cuda.random._lazy_init = torch.cuda.device_count = None
        print(DrawWatch().call(int).repeats, DrawWatch().call(lambda: own.seed()).drew)
    """
    assert support.run("-W", "error::UserWarning", "-c", script) == "True torch's generator on toy:0\n"


def noise(index):
    """The probes of a source with 40 samples leave out the one that draws."""
    return draw() if index == 3 else torch.zeros(1)


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return noise(index)


@pytest.mark.parametrize("tool", ["cache", "memoize"])
def test_a_result_that_drew_on_the_device_is_not_stored(tool, device, name):
    load = onecopy.cache(Noisy(), name).__getitem__ if tool == "cache" else onecopy.memoize(noise)
    with pytest.warns(onecopy.OnecopyWarning, match="generator on cuda:"):
        assert len({load(3).item() for _ in range(8)}) == 8
