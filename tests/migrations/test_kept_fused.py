"""Keys count a fused module by its original. Those of the second release held our objects, and are found."""

import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from PIL import Image, ImageOps
from support import photo
from support import user_code as user
from support.cached_datasets import ROOT, use
from support.memoized_functions import call_all, paths
from support.stored import KEEP, described, files_read, no_second_copy
from torchvision import transforms as T
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import onecopy

HELD = FLOATS = None


class Own(torch.nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.first, self.others = steps[0], torch.nn.ModuleList(steps[1:])

    def forward(self, image):
        for step in (self.first, *self.others):
            image = step(image)
        return image


class Suspicious(Own):
    """The release made no stand-in for code that could have noticed one."""

    def forward(self, image):
        return image if type(image) is str else super().forward(image)


class Preset:
    def __init__(self, step):
        self.steps = {"resize": step}

    def __call__(self, image):
        return self.steps["resize"](image)


def apply(steps, image):
    return steps[0](image)


def floats(side):
    return v2.Resize(side), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])


def hooked(side):
    steps = v2.Compose([v2.Resize(side)])
    steps.register_forward_hook(lambda module, arguments, result: result.rotate(180))
    return steps


MAIN = {
    "Compose": lambda side: v2.Compose(floats(side)),
    "Sequential": lambda side: torch.nn.Sequential(T.Resize(side), T.CenterCrop(8)),
    "step": v2.Resize,
    "own module": lambda side: Own(v2.Compose(floats(side))),
}
MODULES = MAIN | {
    "crop": v2.CenterCrop,
    "step with a kernel": lambda side: v2.RandomEqualize(1),
    "own module of steps": lambda side: Own(v2.CenterCrop(30), v2.Grayscale(3), *floats(side)),
    "own module of a Sequential": lambda side: Own(torch.nn.Sequential(*floats(side))),
    "own module in another": lambda side: Own(onecopy.fuse(v2.Resize(30)), Own(v2.Resize(side))),
    "own module with weights": lambda side: Own(T.ToTensor(), torch.nn.PReLU(init=side)),
    "own module that asks for types": lambda side: Suspicious(v2.Resize(side)),
    "preset": lambda side: ResNet18_Weights.DEFAULT.transforms(crop_size=8, resize_size=side),
    "hooked": hooked,
    "own code in a Compose": lambda side: v2.Compose(
        [
            Preset(T.Compose([T.Resize(side)])),
            Preset(v2.Resize(12)).__call__,
            partial(apply, [v2.Resize(10)]),
            v2.Lambda(lambda image: image),
            onecopy.fuse(v2.Compose([v2.CenterCrop(8)])),
            user.np.array,
        ]
    ),
    "random containers": lambda side: v2.Compose(
        [
            v2.RandomApply([v2.Resize(side)], p=1),
            v2.RandomChoice([T.RandomApply([T.Grayscale()], p=0)]),
            v2.RandomOrder([v2.RandomHorizontalFlip(1)]),
        ]
    ),
}


def every_step(side):
    """Keys held our version of each step too, so a change to its attributes or functions shows here."""
    from timm.data import create_transform

    steps = [
        *(v2.RandomResizedCrop(side), v2.RandomResize(20, 30), v2.RandomShortestSize(30)),
        *(v2.ScaleJitter((40, 40), (1, 2)), v2.RandomCrop(16, 2), v2.Pad(2, 5), v2.RandomZoomOut()),
        *(v2.RandomVerticalFlip(), v2.RandomRotation(9), v2.RandomAffine(9), v2.RandomPerspective()),
        *(v2.ColorJitter(0.1, 0.1), v2.RandomPhotometricDistort(), v2.RandomChannelPermutation()),
        *(v2.RandomGrayscale(), v2.RGB(), v2.GaussianBlur(3), v2.RandomInvert(), v2.RandomPosterize(4)),
        *(v2.RandomSolarize(9), v2.RandomAdjustSharpness(2), v2.RandomAutocontrast(), v2.RandomEqualize()),
        *(v2.AutoAugment(), v2.RandAugment(), T.TrivialAugmentWide(), v2.Identity(), v2.PILToTensor()),
        *(v2.ToPureTensor(), v2.RandomErasing(), v2.ToPILImage()),
    ]
    timms = create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=0.5)
    return v2.Compose([*steps, timms])


def fused(name, mode, side=20):
    """With a `mode`, it is used once on such an image."""
    made = onecopy.fuse(every_step(side) if name == "every step" else MODULES[name](side))
    if mode:
        made(photo(0).convert(mode))
    return made


def read_with(steps, path):
    return steps[0](user.open_rgb(path))


def read_with_global(path):
    return HELD[0](user.open_rgb(path))


def hold(steps):
    global HELD
    HELD = steps
    return read_with_global


def closure(step):
    return lambda path: step(user.open_rgb(path))


class Rows(user.Files):
    """Its table has a transform for each sample."""

    def __init__(self, step):
        super().__init__()
        self.rows = [(path, step) for path in self.paths]

    def __getitem__(self, index):
        path, step = self.rows[index]
        return step(user.open_rgb(path))


class Noisy(user.Files):
    """It cannot be split at its transform, which therefore stands in the key."""

    def __getitem__(self, index):
        return user.np.asarray(self.transform(user.open_rgb(self.paths[index]))).sum() + torch.rand(2).numpy()


def once(function, *arguments):
    with files_read() as loaded:
        result = onecopy.once(function, allow_random=True, **KEEP)(*arguments, "data/photos/class0/003.jpg")
    return loaded, described(result)


def memoize(function, *arguments):
    calls = [(*arguments, *call) for call in paths()()]
    found = call_all(onecopy.memoize(function, **KEEP), calls)
    return found["loaded"], found["results"]


def dataset(make, *arguments, **options):
    found = use(make, *arguments, **options, **KEEP)
    return found["loaded"], found["samples"]


def cache(source, **options):
    return dataset(onecopy.cache, source, "train", **options)


def loader(function):
    return dataset(onecopy.ImageFolder, ROOT, loader=function)


# Each returns the files that it has read, and its results.
CALLS = {
    "once of an argument": lambda step: once(read_with, [step]),
    "once of a global": lambda step: once(hold([step])),
    "once of a closure": lambda step: once(closure(step)),
    "memoize of an argument": lambda step: memoize(read_with, [step]),
    "memoize of a global": lambda step: memoize(hold([step])),
    "memoize of a closure": lambda step: memoize(closure(step)),
    "memoize of a partial": lambda step: memoize(partial(read_with, [step])),
    "cache of a transform": lambda step: cache(user.Files(step)),
    "cache of a global": lambda step: cache(user.Files(read=hold([step]))),
    "cache of a table": lambda step: cache(Rows(step)),
    "cache of frozen draws": lambda step: cache(Noisy(step), allow_random=True),
    "loader of a closure": lambda step: loader(closure(step)),
    "loader of a table": lambda step: loader(partial(read_with, [step] * 9)),
}


def call(how, *fusing):
    return CALLS[how](fused(*fusing))


def keep(*calls):
    """Make each call under a folder of its own, and with transforms of its own."""
    from onecopy.transforms.operations import BLACK

    found = {}
    for number, each in enumerate(calls):
        BLACK._colors.clear()  # as in a new process, since the release's keys held this too
        with mock.patch.dict(KEEP, directory=f"kept/{number}"):
            found[each] = call(*each)
    return found


def keep_slowly(*calls):
    """The release hashed a fused module again once a tenth of a second had passed."""
    with mock.patch("onecopy.memoization.context.time", monotonic=lambda: math.inf):
        return keep(*calls)


def assert_found(calls, project, second_release, today, keep_before=keep):
    for number in range(len(calls)):
        (project / f"kept/{number}").mkdir()
    written = second_release(keep_before, *calls)
    assert all(loaded for loaded, _ in written.values())
    # A source's transform runs after the cache, and so with today's rounding.
    written |= {each: today(call, *each) for each in calls if each[0] == "cache of a transform"}
    with no_second_copy(project):
        for _ in range(2):  # The first run claims the files.
            assert today(keep, *calls) == {each: (set(), results) for each, (_, results) in written.items()}


@pytest.mark.parametrize("how", CALLS)
def test_each_kind_of_call_finds_all_that_was_kept(how, project, second_release, today):
    assert_found([(how, "Compose", ""), (how, "own module", "RGB")], project, second_release, today)


def test_memoize_finds_what_was_kept_while_the_modules_key_changed(project, second_release, today):
    calls = [
        ("memoize of a partial", "own module in another", ""),
        ("memoize of a partial", "Compose", "RGB"),
    ]
    assert_found(calls, project, second_release, today, keep_slowly)


@pytest.mark.parametrize("mode", ["", "RGB", "L"], ids=["unused", "RGB", "gray"])
def test_each_kind_of_module_is_found_whatever_it_was_used_on(mode, project, second_release, today):
    names = [name for name in [*MODULES, "every step"] if (name, mode) != ("preset", "L")]
    assert_found([("once of an argument", name, mode) for name in names], project, second_release, today)


@pytest.mark.parametrize("how", ["once of a global", "memoize of a partial", "cache of frozen draws"])
def test_another_module_is_not_served_what_was_kept(how, second_release, today):
    _, theirs = second_release(call, how, "own module", "RGB", 20)
    loaded, ours = today(call, how, "own module", "RGB", 21)
    assert loaded and ours != theirs


def fused_floats(path):
    return FLOATS(user.open_rgb(path))


def keep_floats():
    global FLOATS
    FLOATS = onecopy.fuse(T.Compose([T.Resize((20, 20)), T.ToTensor(), T.Normalize([0.5], [0.2])]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return *cache(user.Files(read=fused_floats)), [str(each.message) for each in caught]


def test_rounding_is_all_that_kept_results_of_fused_steps_may_differ_by(project, second_release, today):
    _, before, _ = second_release(keep_floats)
    assert today(keep_floats) == (set(), before, [])
    for path in (project / "data/photos").glob("*/*.jpg"):
        ImageOps.invert(Image.open(path)).save(path)
    _, after, (warning,) = today(keep_floats)
    assert "differs from what was stored" in warning
    assert not any(old == new for old, new in zip(before, after))


ORIGINALS = MAIN | {
    "v1": lambda side: T.Compose([T.Resize(side)]),
    "function": lambda side: lambda image: image.resize((side, side)),
    "method": lambda side: Preset(v2.Resize(side)).__call__,
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_todays_keys_follow_the_original_and_not_the_use(name):
    from onecopy.identity.arguments import plain
    from onecopy.identity.dependencies import Dependencies
    from onecopy.identity.hashing import fingerprint

    def keys(step):
        readers = step, step.__call__, closure(step), partial(read_with, [step])
        return [fingerprint(step), plain(step, [], []), *(Dependencies(each).digest for each in readers)]

    step = onecopy.fuse(ORIGINALS[name](20))
    before = keys(step)
    step(photo(0))
    assert keys(step) == keys(onecopy.fuse(ORIGINALS[name](20))) == before
    assert all(ours != other for ours, other in zip(before, keys(onecopy.fuse(ORIGINALS[name](21)))))
