"""A `Compose` is fused wherever it is called, and is otherwise just what its library makes it."""

import copy
import functools
import gc
import pickle
import random
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from support import photo
from support.transforms import IMAGES, INPUTS, assert_like_library, image_errors, seeded
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from onecopy.identity.hashing import fingerprint
from onecopy.system.patches import storing
from onecopy.tally import Tally
from onecopy.transforms import everywhere
from onecopy.transforms.imaging import agreement, extension, resize
from onecopy.transforms.steps import color as color_steps

IMAGE = IMAGES[0]
BOTH = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
RESIZES_EXACTLY = pytest.mark.skipif(extension.kernels is None, reason="needs the C extension")


class Notes(Tally):
    def __init__(self):
        super().__init__()
        self.problems = set()

    def problem(self, message):
        self.problems.add(message)

    def of(self, kind):
        return {name: count for (each, name), count in self.counts.items() if each == kind}


@pytest.fixture
def notes():
    everywhere.PATCHES.hold()
    yield Notes()
    everywhere.PATCHES.release()


@pytest.fixture
def fused(notes):
    """Wraps a function, so that it runs as under `onecopy run`."""
    fusing = everywhere.Fusing(is_exact=True, tally=notes)

    def wrap(function):
        def call(*args, **kwargs):
            with fusing.in_place():
                return function(*args, **kwargs)

        return call

    return wrap


def augment(t=v1, side=40):
    floats = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return t.Compose([t.RandomCrop(side), t.RandomHorizontalFlip(), *floats])


def assert_equal(function, fast, *args, seed=0):
    (ours, our_draws), (theirs, their_draws) = seeded(fast, seed, *args), seeded(function, seed, *args)
    assert our_draws == their_draws and not any(image_errors(ours, theirs))


def in_a_closure(t):
    steps = augment(t)
    return lambda image: steps(image)


PLACES = {
    "closure": in_a_closure,
    "built at each call": lambda t: lambda image: augment(t)(image),
    "nested": lambda t: t.Compose([t.Lambda(in_a_closure(t))]),
    "subclass": lambda t: type("Steps", (t.Compose,), {})(augment(t).transforms),
    "chosen": lambda t: t.RandomChoice([augment(t), augment(t, 20)]),
}


@BOTH
@pytest.mark.parametrize("place", PLACES)
def test_a_compose_is_fused_wherever_it_is_called(place, t, fused, notes):
    function = PLACES[place](t)
    assert_equal(function, fused(function), IMAGE)
    assert notes.of("fused")["RandomCrop"] == 1 and not notes.problems


@RESIZES_EXACTLY
def test_presets_of_torchvision_and_timm_are_fused(fused, notes):
    recipe = timm.data.create_transform(48, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.25)
    for preset in models.ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=40), recipe:
        assert_like_library(preset, IMAGES, fast=fused(preset), level=1 / 255 / 0.225, mean=2, worst=8)
    assert {"Resize", "RandAugment"} <= set(notes.of("fused")) and not notes.of("as written")


@pytest.mark.parametrize(
    "step",
    [v1.RandomResizedCrop(30), v2.ColorJitter(0.3), timm.data.RandomResizedCropAndInterpolation(30)],
    ids=["v1", "v2", "timm"],
)
@RESIZES_EXACTLY
def test_a_slow_step_is_fused_on_its_own(step, fused, notes):
    assert_like_library(step, IMAGES, fast=fused(step), seeds=1)
    assert notes.of("fused") == {type(step).__name__: len(IMAGES)}


def random_step(t, pick):
    mode, side = pick.choice(list(Mode)), pick.randint(1, 150)
    padding = {"padding_mode": pick.choice(["constant", "edge", "reflect", "symmetric"])}
    return pick.choice(
        [
            t.Resize(side, mode),
            t.Resize((pick.randint(1, 150), side), mode),
            t.RandomResizedCrop(side, interpolation=mode),
            t.RandomCrop(side // 3 + 1, pick.randint(0, 5), pad_if_needed=True, **padding),
            t.CenterCrop((pick.randint(1, 99), side)),
            t.Pad((1, 2, 3, pick.randint(0, 9)), **padding),
            t.RandomHorizontalFlip(),
            t.RandomVerticalFlip(),
            t.PILToTensor(),
            v1.ToTensor() if t is v1 else v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
        ]
    )


def assert_same_outcome(steps, fast, seed, *args):
    try:
        seeded(steps, seed, *args)
    except Exception as error:
        with pytest.raises(type(error)):
            seeded(fast, seed, *args)
    else:
        assert_equal(steps, fast, *args, seed=seed)


@BOTH
@pytest.mark.parametrize("kernels", ["as built", "missing", "unlike Pillow"])
def test_random_crops_resizes_and_flips_give_the_librarys_very_values(t, kernels, fused, notes, monkeypatch):
    if kernels == "missing":
        monkeypatch.setattr(extension, "kernels", None)
    elif kernels == "unlike Pillow":
        monkeypatch.setattr(resize, "_agree_on_noise", lambda: False)
    noise = np.random.default_rng(0).integers(0, 256, (700, 130, 3), np.uint8)
    for seed in range(400 if kernels == "as built" else 60):
        pick = random.Random(seed)
        height, width = pick.choice(
            [(pick.randint(20, 130), pick.randint(20, 130))] * 5 + [(700, 5), (4, 130)]
        )
        image = pick.choice(list(INPUTS.values()))(Image.fromarray(noise[:height, :width]))
        steps = t.Compose([random_step(t, pick) for _ in range(pick.randint(1, 5))])
        mask = [tv_tensors.Mask(noise[:height, :width, 0].copy())] * (t is v2 and seed % 3 == 0)
        assert_same_outcome(steps, fused(steps), seed, image, *mask)
    refused = [name for name in notes.of("as written") if "stock Pillow" in name]
    assert "RandomCrop" in notes.of("fused") and not notes.problems
    assert bool(refused) == (kernels != "as built" or extension.kernels is None)


def test_only_this_thread_fuses_and_not_for_a_cache(fused, notes):
    def elsewhere(image):
        thread = threading.Thread(target=augment(), args=(image,))
        thread.start(), thread.join()
        with storing():
            augment()(image)

    fused(elsewhere)(IMAGE), augment()(IMAGE)
    assert not notes.counts


@BOTH
def test_a_compose_pickles_copies_and_is_keyed_as_before(t, fused):
    steps = augment(t)
    before = pickle.dumps(steps), fingerprint(steps)
    fused(steps)(IMAGE)
    assert (pickle.dumps(steps), fingerprint(steps)) == before
    assert fingerprint(copy.deepcopy(steps)) == before[1]


@BOTH
def test_edits_count_at_the_next_call(t, fused):
    steps = augment(t)
    steps.transforms.append(normalize := t.Normalize(torch.zeros(3), [1.0] * 3))

    def edit_between_calls(image):
        steps(image), steps(image)
        steps.transforms[0].size = (24, 24)
        steps.transforms.insert(0, t.Resize(30))
        normalize.mean[0] = -8
        return steps(image)

    result = fused(edit_between_calls)(IMAGE)
    assert result.shape == (3, 24, 24) and result[0].min() >= 8


def test_composes_that_are_built_for_each_sample_are_not_kept(fused):
    def build_and_run(image):
        steps = v1.Compose([own := lambda image: image, crop := v1.RandomCrop(8), v1.ToTensor()])
        steps(image)
        return [weakref.ref(each) for each in (steps, own, crop)]

    first = fused(build_and_run)(IMAGE)
    assert [each() is None for each in first[:2]] == [True, True]
    for _ in range(300):
        fused(build_and_run)(IMAGE)
    gc.collect()
    assert first[2]() is None


def brighten(image, amount=1):
    return image.point(lambda value: value + amount)


class Own:
    def __call__(self, image):
        return image


def test_the_tally_names_the_users_steps_and_why_each_ran_as_written(fused, notes):
    own = [v1.Lambda(brighten), functools.partial(brighten, amount=2), Own()]
    fused(v1.Compose([*own, v1.ToTensor(), v1.Resize(9)]))(IMAGE)
    fused(v1.Compose([Own(), v1.CenterCrop(9), np.array]))(IMAGE)
    assert notes.of("fused") == {"ToTensor": 1}
    assert notes.of("as written") == {
        f"brighten (test_everywhere.py:{brighten.__code__.co_firstlineno}): onecopy does not know it": 2,
        "Own: onecopy does not know it": 2,
        "array: onecopy does not know it": 1,
        "Resize: a fused resize of a tensor would round otherwise": 1,
    }


def test_a_subclass_that_overrides_the_call_keeps_its_own(fused):
    class Backwards(v1.Compose):
        def __call__(self, image):
            return functools.reduce(lambda image, step: step(image), reversed(self.transforms), image)

    class Twice(v2.Compose):
        def forward(self, image):
            return super().forward(super().forward(image))

    class Cropped(v1.Resize):
        def forward(self, image):
            return super().forward(image).crop((0, 0, 3, 3))

    for steps in Backwards([v1.ToTensor(), v1.Resize(9)]), Twice([v2.Resize(50), v2.Pad(2)]), Cropped(9):
        assert_equal(steps, fused(steps), IMAGE)


def test_module_hooks_run(fused):
    steps, seen = v2.Compose([v2.Resize(9), v2.ToImage()]), []
    everyones = torch.nn.modules.module.register_module_forward_hook
    for register, count in (
        (steps.register_forward_hook, 1),
        (steps.transforms[0].register_forward_hook, 1),
        (everyones, 3),
    ):
        fused(steps)(IMAGE), fused(steps)(IMAGE), seen.clear()
        with register(lambda *_: seen.append(1)):
            fused(steps)(IMAGE)
        assert len(seen) == count


@BOTH
def test_odd_calls_give_the_librarys_own_result_or_error(t, fused):
    steps, once = augment(t), v1.Compose(iter([v1.Resize(9), v1.ToTensor()]))
    assert fused(once)(IMAGE).shape == (3, 9, 12)
    assert fused(augment())(img=IMAGE).shape == (3, 40, 40)
    for args, kwargs in ((), {}), ((IMAGE, 3), {"x": 1}), ((photo(0, 8, 8),), {}), (("a text",), {}):
        with pytest.raises(Exception) as theirs:
            steps(*args, **kwargs)
        with pytest.raises(theirs.type) as ours:
            fused(steps)(*args, **kwargs)
        assert str(ours.value) == str(theirs.value) and ours.value.__context__ is None


@pytest.mark.filterwarnings("ignore")
def test_torch_still_scripts_traces_and_compiles_them(fused):
    image = v1.PILToTensor()(IMAGE)
    preset = models.ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=40)
    sequence = torch.nn.Sequential(v1.Resize([20]), v2.Resize([10]))
    steps = v1.Compose([v1.Resize([20]), v1.ConvertImageDtype(torch.float32)])
    made = [(each, torch.jit.script(each)) for each in (preset, sequence)]
    made += [(steps, fused(torch.jit.trace)(steps.__call__, torch.zeros_like(image)))]
    made += [(steps, torch.compile(steps, backend="eager", fullgraph=True))]
    made += [(sequence[0], torch.compile(sequence[0], backend="eager", fullgraph=True))]
    for original, other in made:
        assert torch.equal(fused(other)(image), original(image))


def test_a_release_that_is_not_known_runs_as_written_with_one_warning(fused, notes, monkeypatch):
    steps = fused(augment())
    steps(IMAGE), steps(IMAGE), notes.counts.clear()
    monkeypatch.setattr(v1.functional, "crop", lambda image, *_: image.resize((5, 5)))
    monkeypatch.setattr(v1.functional, "hflip", lambda image: image)
    assert steps(IMAGE).shape == (3, 5, 5)
    assert len(notes.of("as written")) == 2 and ["does not know" in each for each in notes.problems] == [True]


def test_a_wrapper_around_our_hook_runs_once(fused, monkeypatch):
    calls, inner = [], v1.Compose.__call__
    monkeypatch.setattr(v1.Compose, "__call__", lambda self, image: calls.append(1) or inner(self, image))
    assert fused(augment())(IMAGE).shape == (3, 40, 40) and calls == [1]


@pytest.mark.parametrize("part", ["known_node.make_step", "known_node._make_plan", "live_calls.libraries"])
def test_a_fault_of_ours_leaves_it_to_the_library_with_one_warning(part, fused, notes, monkeypatch):
    monkeypatch.setattr(f"onecopy.transforms.{part}", lambda *_: 1 / 0)
    for steps in augment(), v1.Compose([v1.RandomApply([augment(v2)], 1.0)]):
        assert_equal(steps, fused(steps), IMAGE)
    assert ["ZeroDivisionError" in each for each in notes.problems] == [True]


LIGHT = """
import sys

def loaded(*names):
    return [name for name in names if name in sys.modules]

import onecopy
from onecopy.tally import Tally
from onecopy.transforms import everywhere
everywhere.PATCHES.hold(), everywhere.prepare()
assert not loaded("numpy", "PIL", "torch")
everywhere.PATCHES.release()

from onecopy.transforms.imaging import decode, extension, jpeg, render, resize
assert not loaded("torchvision", "cv2", "simplejpeg")

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
members, before = dict(vars(v2.Compose)), set(sys.modules)
import onecopy.transforms.pipeline
assert vars(v2.Compose) == members

everywhere.PATCHES.hold(), everywhere.prepare()
image, mask, tally = Image.new("RGB", (50, 40)), tv_tensors.Mask(torch.zeros(40, 50).byte()), Tally()
crop, floats = v2.RandomCrop(20, 2, padding_mode="reflect"), v2.ToDtype(torch.float32, scale=True)
steps = v2.Compose([v2.Resize(30), crop, v2.RandomHorizontalFlip(1), v2.ToImage(), floats])
steps.transforms = [v2.ColorJitter(0.5), *steps.transforms, v2.Normalize([0], [2])]
with everywhere.Fusing(is_exact=False, tally=tally).in_place():
    steps(image, mask), steps(v2.functional.pil_to_tensor(image).contiguous())
    assert {kind for kind, _ in tally.counts} == {"fused"}
    heavy = loaded("simplejpeg", "pyarrow", "pandas", "timm", "rich", "fsspec", "psutil")
    assert not set(heavy) - before and not (extension.kernels and loaded("cv2"))
"""


def test_no_library_is_imported_or_patched_before_it_is_needed():
    done = subprocess.run([sys.executable, "-c", LIGHT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def whole_recipes(t):
    floats = t.Compose([t.PILToTensor(), t.ConvertImageDtype(torch.float32), t.Normalize([0.4], [0.3])])
    crop = t.RandomResizedCrop(48)
    bicubic = v1.InterpolationMode.BICUBIC
    yield t.Compose([crop, t.ColorJitter(0.4, 0.4, 0.4, 0.1), t.RandomGrayscale(), floats])
    yield t.Compose([crop, t.RandAugment(4, interpolation=bicubic), floats, t.RandomErasing(value="random")])
    yield t.Compose(
        [t.PILToTensor(), t.RandomCrop(48), t.TrivialAugmentWide(), t.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    )
    yield t.Compose([crop, floats, t.GaussianBlur(5), t.RandomRotation(20, v1.InterpolationMode.BILINEAR)])


@pytest.mark.parametrize("t", [v1, v2])
def test_whole_recipes_give_the_librarys_very_values(t, fused, notes):
    for recipe in whole_recipes(t):
        for seed in range(12):
            results = []
            for call in recipe, fused(recipe):
                torch.manual_seed(seed)
                results.append(call(photo(seed, 70, 90)))
            assert torch.equal(*results)
    assert notes.counts["fused", "ColorJitter"] and notes.counts["fused", "RandAugment"]


def test_colours_are_left_to_a_library_that_rounds_otherwise(fused, notes, monkeypatch):
    blend = Image.blend
    monkeypatch.setattr(Image, "blend", lambda first, second, share: blend(first, second, share + 0.01))
    monkeypatch.setattr(color_steps, "colors_agree", agreement.colors_agree.__wrapped__)
    jitter = v1.ColorJitter((0.7, 0.7))
    assert fused(jitter)(photo(0)).tobytes() == jitter(photo(0)).tobytes()
