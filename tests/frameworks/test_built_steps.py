"""Steps that the user's code builds at each call, with generators that live no longer."""

import albumentations
import numpy as np
import pytest
from monai import transforms as monai
from torch.utils.data import DataLoader

from onecopy import OnecopyWarning, RandomSourceError, cache, memoize, stats
from onecopy.identity.hashing import fingerprint

PIXELS = np.arange(64, dtype=np.uint8).reshape(8, 8)


def imported_inside(index):
    from albumentations import HorizontalFlip

    return HorizontalFlip(0.5)(image=PIXELS)["image"]


RANDOM = {
    "a step": lambda i: albumentations.HorizontalFlip(0.5)(image=PIXELS)["image"],
    "a sure step": lambda i: albumentations.Compose([albumentations.Rotate(90, p=1)])(image=PIXELS)["image"],
    "a whole": lambda i: albumentations.Compose([albumentations.VerticalFlip(1)], p=0.5)(image=PIXELS),
    "an import": imported_inside,
    "MONAI's step": lambda i: np.asarray(monai.RandFlip(0.5)(PIXELS[None])),
    "MONAI's whole": lambda i: np.asarray(monai.Compose([monai.RandFlip(0.5)])(PIXELS[None])),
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
    with pytest.warns(OnecopyWarning):
        for _ in range(60):  # Each pass checks a hit.
            list(DataLoader(source_of(load), 12, collate_fn=len))
    assert len({fingerprint(load(0)) for _ in range(40)}) > 1
    with pytest.raises(RandomSourceError):
        for _ in range(5):  # Eight probes all agree by chance once in 256 times.
            cache(source_of(RANDOM[case]), name)


@pytest.mark.parametrize("case", REPEATING)
def test_those_that_repeat_are_stored(case, name):
    load, dataset = memoize(REPEATING[case]), cache(source_of(REPEATING[case]), name)
    load(0), list(dataset)
    assert (stats(load).cached, stats(dataset).cached) == (1, 12)
