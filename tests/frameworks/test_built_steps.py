"""Steps that the user's code builds at each call, with generators that live no longer."""

import albumentations
import numpy as np
import pytest
from monai import transforms as monai

from onecopy import OnecopyWarning, RandomSourceError, cache, memoize, stats

PIXELS = np.arange(64, dtype=np.uint8).reshape(8, 8)
RARE = 1e-9


def imported_inside(index):
    from albumentations import HorizontalFlip

    return HorizontalFlip(RARE)(image=PIXELS)["image"]


RANDOM = {
    "a step": lambda i: albumentations.HorizontalFlip(RARE)(image=PIXELS)["image"],
    "a sure step": lambda i: albumentations.Compose([albumentations.Rotate(0.1, p=1)])(image=PIXELS)["image"],
    "a rare whole": lambda i: albumentations.Compose([albumentations.VerticalFlip(1)], p=RARE)(image=PIXELS),
    "an import": imported_inside,
    "MONAI's step": lambda i: np.asarray(monai.RandFlip(RARE)(PIXELS[None])),
    "MONAI's whole": lambda i: np.asarray(monai.Compose([monai.RandFlip(RARE)])(PIXELS[None])),
}
REPEATING = {
    "no draw": lambda i: albumentations.Compose([albumentations.Resize(4, 4)])(image=PIXELS),
    "a seed": lambda i: albumentations.Compose([albumentations.HorizontalFlip()], seed=i)(image=PIXELS),
    "MONAI's, no draw": lambda i: np.asarray(monai.Compose([monai.Flip(0)])(PIXELS[None])),
    "MONAI's seed": lambda i: np.asarray(monai.RandFlip(0.5).set_random_state(i)(PIXELS[None])),
}


def source_of(load):
    class Source:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return load(index)

    return Source()


@pytest.mark.parametrize("case", RANDOM)
def test_their_draws_are_never_frozen(case, name):
    load = memoize(RANDOM[case])
    with pytest.warns(OnecopyWarning, match="draws from the generator of a .* that it makes"):
        load(0)
    assert stats(load).cached == 0
    with pytest.raises(RandomSourceError, match="that it makes"):
        cache(source_of(RANDOM[case]), name)


@pytest.mark.parametrize("case", REPEATING)
def test_those_that_repeat_are_stored(case, name):
    load, dataset = memoize(REPEATING[case]), cache(source_of(REPEATING[case]), name)
    load(0), list(dataset)
    assert (stats(load).cached, stats(dataset).cached) == (1, 12)
