"""Which results pass for those that an earlier release rounded otherwise."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import photo
from torchvision import transforms as T

import onecopy
from onecopy.identity.rounding import or_stored

IMAGE = photo(0)
FLOATS = T.ToTensor()(IMAGE)
DARKER = Image.fromarray(np.maximum(np.asarray(IMAGE), 1) - 1)


def fusing(result):
    return lambda: (onecopy.fuse(T.ToTensor())(IMAGE), result)[1]


@pytest.mark.parametrize(
    ("result", "stored", "passes"),
    [
        ((FLOATS, 3), (FLOATS + 0.01, 3), True),
        ({"image": IMAGE, "mean": 0.5}, {"image": DARKER, "mean": 0.501}, True),
        (FLOATS.bfloat16(), (FLOATS + 0.01).bfloat16(), True),
        ((FLOATS, 1000), (FLOATS, 1001), False),
        ((FLOATS, torch.tensor(1000)), (FLOATS, torch.tensor(1001)), False),
        (FLOATS, FLOATS + 0.05, False),
        (FLOATS[:1], FLOATS[:1].expand(3, -1, -1), False),
        ((FLOATS, "a"), (FLOATS,), False),
        (IMAGE, ImageOps.mirror(IMAGE), False),
    ],
)
def test_only_shades_may_differ_and_only_a_little(result, stored, passes):
    assert or_stored(fusing(result), stored) is (stored if passes else result)


def test_nothing_may_differ_if_the_load_did_not_call_fuse():
    fusing(None)()
    assert or_stored(lambda: FLOATS, FLOATS + 1e-6) is FLOATS
