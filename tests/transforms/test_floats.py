"""The steps to floats and `Normalize` give torchvision's very bits."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import onecopy
from onecopy.transforms import everywhere

HALVES = torch.float16, torch.bfloat16
EVERY_BYTE = Image.fromarray((np.arange(16 * 35 * 3) % 256).astype(np.uint8).reshape(16, 35, 3))
TO_FLOATS = {
    "ToTensor": lambda dtype: [v1.ToTensor(), v1.ConvertImageDtype(dtype)],
    "v1": lambda dtype: [v1.PILToTensor(), v1.ConvertImageDtype(dtype)],
    "v2": lambda dtype: [v2.ToImage(), v2.ToDtype(dtype, scale=True)],
    "v2's ConvertImageDtype": lambda dtype: [v2.PILToTensor(), v2.ConvertImageDtype(dtype)],
    "unscaled": lambda dtype: [v2.ToImage(), v2.ToDtype(dtype)],
}


def bits(tensor):
    return tensor.dtype, tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("name", TO_FLOATS)
def test_every_byte_becomes_the_librarys_float(name, dtype, mode):
    random = np.random.default_rng(0)
    image = EVERY_BYTE if mode == "RGB" else EVERY_BYTE.getchannel(0)

    def normalize(module):
        mean, std = random.uniform([[-1], [0.01]], 2, (2, random.choice([1, len(mode)]))).tolist()
        return module.Normalize(mean, std)

    endings = [[], [normalize(v1)], [normalize(v2)], [normalize(v1), normalize(v2)]]
    for half in HALVES:
        endings.append([normalize(v2), v2.ToDtype(half)])
        endings.append([normalize(v2), v2.ToDtype(half), v2.ToDtype(torch.float32), normalize(v1)])
    for ending in endings:
        steps = v1.Compose([*TO_FLOATS[name](dtype), *ending])
        fused = onecopy.fuse(steps)
        assert "as written" not in fused.explain(image)
        assert bits(fused(image)) == bits(steps(image)), ending


def test_a_std_that_rounds_to_zero_gets_the_librarys_error_or_infinities():
    with pytest.raises(ValueError, match="division by zero"):
        onecopy.fuse(v1.Compose([v1.ToTensor(), v1.Normalize([0.5], [1e-60])]))(EVERY_BYTE)
    steps = v2.Compose([*TO_FLOATS["v2"](torch.float16), v2.Normalize([0.0], [1e-9])])
    assert bits(onecopy.fuse(steps)(EVERY_BYTE)) == bits(steps(EVERY_BYTE))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_what_was_erased_is_normalised_exactly_under_run(dtype):
    steps = v2.Compose(
        [*TO_FLOATS["v2"](dtype), v2.RandomErasing(1, value=0.7), v2.Normalize([0.69], [0.23])]
    )
    torch.manual_seed(0)
    expected = steps(EVERY_BYTE)
    torch.manual_seed(0)
    everywhere.hold_for_good()
    with everywhere.Fusing(is_exact=True, tally=None).in_place():
        assert bits(steps(EVERY_BYTE)) == bits(expected)
