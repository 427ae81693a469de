"""`fuse` as users call it: on their own objects, with edits, hooks, pickles and errors."""

import copy
import dataclasses
import functools
import pickle
import threading
from collections.abc import Iterable, Sized
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support.transforms import IMAGES, assert_like_library, image_errors, seeded
from torchvision import transforms as v1
from torchvision.transforms import v2

import onecopy
from onecopy.identity.hashing import fingerprint
from onecopy.transforms.lazy_image import LazyImage, finished
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.random_source import RandomSource


def augment(side=40):
    return v1.Compose([v1.RandomResizedCrop(side), v1.RandomHorizontalFlip(), v1.ToTensor()])


class Preset:
    def __init__(self):
        self.transforms = augment()

    def __call__(self, image):
        return self.transforms(image)


class Views:
    def __init__(self, *transforms):
        self.transforms = list(transforms)
        self.calls = 0

    def __call__(self, image):
        self.calls += 1
        return [transform(image) for transform in self.transforms]


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.views = torch.nn.ModuleDict(
            {"small": v2.RandomResizedCrop(20), "large": v2.RandomResizedCrop(50)}
        )

    def forward(self, image):
        return {name: view(image) for name, view in self.views.items()}


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    transform: object

    def __call__(self, image):
        return self.transform(image), self.transform(image)


class Uncopyable(Preset):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __reduce_ex__(self, protocol):
        raise TypeError("it cannot be copied")

    def __call__(self, image):
        with self.lock:
            return self.transforms(image)


class Cyclic(Preset):
    def __init__(self):
        super().__init__()
        self.itself, self.method = self, self.__call__


class Inspecting(Preset):
    def __call__(self, image):
        assert isinstance(self.transforms, v1.Compose) and self.transforms.transforms[0].size == (40, 40)
        return self.transforms(image)


class Sorting:
    """Moves a mask by one of its steps, which it tells by its identity."""

    def __init__(self):
        self.crop = v1.RandomResizedCrop(20)
        self.steps = [self.crop, v1.ColorJitter(0.3)]

    def __call__(self, image):
        mask = image.convert("L")
        for step in self.steps:
            state, image = torch.get_rng_state(), step(image)
            if step is self.crop and type(step) is v1.RandomResizedCrop:
                torch.set_rng_state(state)
                mask = step(mask)
        return image, mask


class Sequence(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.nn.Sequential(v1.RandomResizedCrop(30), v1.Grayscale())

    def forward(self, image):
        return self.steps(image), self.steps[:1](image)


def twice(image, transform):
    return transform(image), transform(image)


WRAPPERS = {
    "preset": Preset,
    "views": lambda: Views(augment(), augment(20), augment(20)),
    "nested": lambda: v1.Compose([v1.Resize(60), Views(Preset(), Preset())]),
    "module": Named,
    "frozen": lambda: Frozen(augment()),
    "uncopyable": Uncopyable,
    "cyclic": Cyclic,
    "inspecting": Inspecting,
    "sorting": Sorting,
    "method": lambda: Preset().__call__,
    "partial": lambda: functools.partial(twice, transform=augment()),
    "sequential": Sequence,
    "fused_already": lambda: Views(onecopy.fuse(augment()), augment()),
}


@pytest.mark.parametrize("case", WRAPPERS)
def test_the_transforms_inside_an_object_are_fused(case, monkeypatch):
    wrapper = WRAPPERS[case]()
    assert_like_library(wrapper, IMAGES, wholly=False)
    fast = onecopy.fuse(wrapper)
    assert any("RandomResizedCrop" in line and line.endswith("fused") for line in fast.explain().splitlines())
    monkeypatch.delattr(Image.Image, "resize")  # The original could not do without it.
    fast(IMAGES[0])


def test_a_compose_is_fused_inside_a_function_too(monkeypatch):
    steps = augment()
    monkeypatch.delattr(Image.Image, "resize")
    for transform in lambda image: steps(image), v1.Compose([v1.Lambda(lambda image: steps(image))]):
        assert onecopy.fuse(transform)(IMAGES[0]).shape == (3, 40, 40)


def test_an_object_keeps_its_state_and_its_transforms():
    views = Views(first := augment())
    fast = onecopy.fuse(views)
    fast(IMAGES[0]), views(IMAGES[0]), fast(IMAGES[0])
    assert views.calls == fast.calls == 3 and views.transforms == [first]


def test_code_that_looks_at_a_fused_transform_sees_the_original():
    steps = [v1.Resize(30), v1.CenterCrop(20)]
    fast = onecopy.fuse(torch.nn.Sequential(*steps))
    assert isinstance(fast, torch.nn.Sequential) and list(fast) == steps and fast[1] is steps[1]
    assert onecopy.fuse(augment()) and not onecopy.fuse(torch.nn.Sequential())
    model = torch.nn.ModuleDict({"transform": fast}).eval().to("cpu")
    assert not steps[0].training and copy.deepcopy(model)["transform"](IMAGES[0]).size == (20, 20)


def test_a_fused_transform_equals_its_original_and_has_items_only_if_that_does():
    fast = onecopy.fuse(original := augment())
    assert fast == original and original in {fast} and fast != augment()
    assert not isinstance(fast, Iterable | Sized) and not hasattr(fast, "__getitem__")


def test_editing_a_copy_leaves_the_original():
    twin = copy.copy(onecopy.fuse(original := v1.RandomResizedCrop(20)))
    twin.size = 8, 8
    assert (twin(IMAGES[0]).size, original.size) == ((8, 8), (20, 20))


def test_later_edits_count():
    views = Views(augment())
    fast = onecopy.fuse(views)
    fast(IMAGES[0])
    views.transforms[0].transforms[0].size = (24, 24)
    views.transforms[0].transforms.insert(1, v1.Grayscale())
    views.transforms.append(augment(16))
    assert [view.shape for view in fast(IMAGES[0])] == [(1, 24, 24), (3, 16, 16)]
    fast.transforms = [augment(8)]
    assert [view.shape for view in fast(IMAGES[0])] == [(3, 8, 8)]


def test_a_subclass_a_hook_and_a_patch_run_as_written():
    class Upright(v1.RandomVerticalFlip):
        def forward(self, image):
            return image

    hooked, patched = v1.Resize(30), v1.CenterCrop(10)
    patched.forward = lambda image: image.rotate(90)
    transform = v1.Compose([Upright(1.0), hooked, patched])
    fast = onecopy.fuse(transform)
    fast(IMAGES[0])
    hooked.register_forward_hook(lambda _, __, image: image.convert("L"))
    assert fast.explain().count("runs as written") == 3
    assert fast(IMAGES[0]) == transform(IMAGES[0])


def test_the_key_of_a_fused_compose_follows_its_settings_alone():
    fast = onecopy.fuse(v2.Compose([v2.Resize(9)]))
    before = fingerprint(fast)
    fast(IMAGES[0])
    assert before == fingerprint(fast) != fingerprint(onecopy.fuse(v2.Compose([v2.Resize(8)])))


def test_a_step_of_the_users_own_gets_a_real_image_with_its_info():
    seen, image = [], IMAGES[0].copy()
    image.info["exif"] = b"data"
    transform = v1.Compose([v1.Resize(30), lambda image: seen.append(image) or image, v1.ToTensor()])
    assert_like_library(transform, [image], seeds=1, wholly=False)
    assert [(type(each), each.info) for each in seen] == [(Image.Image, image.info)] * 2


def test_an_error_in_a_step_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        onecopy.fuse(v1.Compose([v1.Resize(30), lambda image: 1 / 0]))(IMAGES[0])
    with pytest.raises(ValueError, match="Required crop size"):
        onecopy.fuse(v1.Compose([v1.Resize(30), v1.RandomCrop(50)]))(IMAGES[0])
    with pytest.raises(onecopy.OnecopyError, match="given a list"):
        onecopy.fuse([v1.Resize(30)])


def test_keywords_reach_the_transform():
    assert_like_library(augment(), IMAGES, fast=lambda image: onecopy.fuse(augment())(img=image))
    assert_like_library(augment(), IMAGES, fast=lambda image: onecopy.fuse(Preset())(image=image))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))]
)
def test_a_copy_or_a_pickle_is_fused_too(duplicate):
    fast = onecopy.fuse(Preset())
    assert duplicate(fast).explain() == fast.explain()
    assert_like_library(Preset(), IMAGES, fast=duplicate(fast))


def test_explain_names_each_step():
    transform = v1.Compose([v1.Resize(9), v1.RandomApply([v1.GaussianBlur(3)]), v1.Lambda(abs)])
    assert onecopy.fuse(transform).explain().splitlines() == [
        "Resize          fused",
        "RandomApply:",
        "  GaussianBlur  fused",
        "Lambda          runs as written: onecopy does not know it",
    ]
    assert "not an 8-bit" in onecopy.fuse(v1.Resize(9)).explain(torch.rand(3, 20, 20))


def test_explain_names_what_an_object_holds():
    views = Views(Preset(), v1.ColorJitter(0.3), v1.CenterCrop(9))
    views.transforms[0].transforms.transforms[:2] = []
    assert [" ".join(line.split()) for line in onecopy.fuse(views).explain().splitlines()] == [
        "Views runs as written: it is your own code, but the transforms that it calls are fused",
        "transforms[1]:",
        "ColorJitter fused",
        "transforms[0].transforms:",
        "ToTensor fused",
    ]


def test_threads_that_share_a_pipeline_get_what_one_thread_would():
    pipeline = Pipeline(v1.Compose([v1.TrivialAugmentWide(), augment()]))

    def run(position):
        return finished(pipeline.run(RandomSource(b"key", position), LazyImage(np.asarray(IMAGES[0]))))

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, range(200)), map(run, range(200))))


def test_a_lazy_image_reaches_the_users_code_as_a_real_one():
    for transform in Views(augment(), augment()), v1.Compose([v1.Lambda(np.array), v1.ToTensor()]):
        run = functools.partial(Pipeline(transform).run, RandomSource(b"key", 0))
        ours, theirs = seeded(run, 0, LazyImage(np.asarray(IMAGES[0]))), seeded(transform, 0, IMAGES[0])
        assert max(image_errors(finished(ours[0]), theirs[0])) <= 1
