"""Albumentations' `Compose` gives the library's very results, draws and errors when its ending is fused."""

import copy
import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader, default_collate

import onecopy
from onecopy.loader.batching.batch import BatchWriter
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.tally import Tally
from onecopy.transforms import albumentations_compose, everywhere, lazy_image
from onecopy.transforms.pipeline import Pipeline

pytestmark = pytest.mark.filterwarnings("ignore:Got processor")
LEAST_VALUES = albumentations_compose._LEAST_VALUES


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def usual(*more):
    return [A.RandomCrop(20, 27), A.HorizontalFlip(), A.VerticalFlip(), *more, A.Normalize(), ToTensorV2()]


class Inverted(A.Normalize):
    def apply(self, img, **params):
        return 255 - img


def edited(step, **attributes):
    vars(step).update(attributes)
    return step


# Each with whether it is fused on an RGB image.
STEPS = {
    "usual": (usual(), True),
    "resized": ([A.SmallestMaxSize(24), A.RandomResizedCrop(size=(16, 18)), *usual()[1:]], True),
    "coloured": (usual(A.RandomBrightnessContrast(), A.OneOf([A.Blur(3), A.HorizontalFlip()])), True),
    "by chance": ([A.HorizontalFlip(), A.Normalize(p=0.5), A.VerticalFlip(), ToTensorV2(p=0.5)], True),
    "one mean": ([A.Normalize(0.5, 0.3, 1.0), ToTensorV2(transpose_mask=True)], True),
    "array": ([A.HorizontalFlip(), A.Normalize()], True),
    "bytes": ([A.HorizontalFlip(), ToTensorV2()], True),
    "nested": ([A.VerticalFlip(), A.Compose([A.HorizontalFlip(), A.Normalize()], p=0.7)], True),
    "twice": ([A.Normalize(), A.Normalize(), ToTensorV2()], False),
    "by image": ([A.Normalize(normalization="min_max"), ToTensorV2()], False),
    "floats": ([A.ToFloat(), *usual()], False),
    "two means": ([A.Normalize((0.5, 0.4), (0.2, 0.3)), ToTensorV2()], True),
    "infinite": ([edited(A.Normalize(), denominator=np.full(3, np.inf, np.float32)), ToTensorV2()], False),
    "not last": ([ToTensorV2(), A.Normalize()], False),
    "subclass": ([A.Normalize(), Inverted()], False),
    "hidden method": ([edited(A.Normalize(), should_apply=lambda **_: False)], False),
    "only flips": ([A.HorizontalFlip()], False),
    "none": ([], False),
}
IMAGE, MASK = pixels(30, 41, 3), pixels(30, 41) % 5
INPUTS = [
    {"image": IMAGE},
    {"mask": MASK, "image": IMAGE, "label": 3},
    {"image": IMAGE, "mask": pixels(30, 41, 2), "masks": [MASK, MASK]},
    {"image": IMAGE, "force_apply": True},
    {"image": IMAGE, "mask": MASK[1:]},
    *({"image": each} for each in (IMAGE[::-1, :, ::-1], np.asfortranarray(IMAGE), IMAGE[:1, :1], IMAGE[:0])),
    *({"image": each} for each in (MASK, MASK[..., None], pixels(30, 41, 4), IMAGE.astype(np.float32) / 255)),
    *({"image": each} for each in (IMAGE.astype(np.uint16), torch.tensor(IMAGE), None)),
    {"images": np.stack([IMAGE, IMAGE])},
    {},
]
BOXES = {"bboxes": [[1, 2, 12, 25], [30, 3, 40, 9]], "kinds": [1, 2], "keypoints": [[3, 4], [22, 15]]}
OPTIONS = {
    "boxes": (
        {
            "bbox_params": A.BboxParams("pascal_voc", ["kinds"], min_area=30, min_width=4),
            "keypoint_params": A.KeypointParams("xy"),
        },
        BOXES,
    ),
    "more targets": (
        {"additional_targets": {"other": "image", "depth": "mask"}},
        {"other": IMAGE, "depth": MASK},
    ),
    "by chance": ({"p": 0.5}, {}),
    "strict": ({"strict": True}, {"unknown": 1}),
    "applied": ({"save_applied_params": True}, {}),
}


@pytest.fixture(autouse=True)
def small_images_are_fused(monkeypatch):
    monkeypatch.setattr(albumentations_compose, "_LEAST_VALUES", 0)


@pytest.fixture
def written(monkeypatch):
    """Grows whenever the kernel writes an image."""
    calls, write = [], lazy_image.LazyImage.write
    monkeypatch.setattr(lazy_image.LazyImage, "write", lambda *a, **k: calls.append(write(*a, **k)))
    return calls


def plain(value):
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    return value


def outcomes(compose, inputs):
    """Several calls in a row show that no draw is added or left out."""
    random.seed(0), np.random.seed(0)
    for named in inputs:
        try:
            yield (
                plain(compose(**copy.deepcopy(named))),
                plain([vars(step).get("params") for step in compose]),
            )
        except Exception as error:
            yield type(error), str(error)


def assert_same(compose, inputs):
    fused = onecopy.fuse(copy.deepcopy(compose))
    assert list(outcomes(fused, inputs)) == list(outcomes(compose, inputs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", STEPS)
def test_results_draws_and_errors_are_the_librarys(name, written):
    steps, is_fused = STEPS[name]
    assert_same(A.Compose(steps), [{"image": IMAGE}] * 30)
    assert bool(written) == is_fused
    assert_same(A.Compose(steps), INPUTS * 4)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_composes_options_hold(name, written):
    options, more = OPTIONS[name]
    assert_same(A.Compose(usual(), **options), [{"image": IMAGE, **more}, {"image": IMAGE}] * 15)
    assert written


def test_a_replay_repeats_what_was_recorded():
    for steps in usual(), [A.Compose(usual())]:
        first = onecopy.fuse(A.ReplayCompose(steps))(image=IMAGE)
        assert first["image"].equal(
            onecopy.fuse(A.ReplayCompose.replay)(first["replay"], image=IMAGE)["image"]
        )


def test_a_small_image_is_left_to_the_library(monkeypatch):
    monkeypatch.setattr(albumentations_compose, "_LEAST_VALUES", LEAST_VALUES)
    fused = onecopy.fuse(A.Compose([A.Normalize(), ToTensorV2()]))
    assert [fused(image=pixels(side, side, 3))["image"].is_contiguous() for side in (32, 96)] == [False, True]


def test_later_edits_count():
    compose = A.Compose([A.Normalize(), ToTensorV2()])
    fused = onecopy.fuse(compose)
    for edit in lambda: compose[0].mean_np.fill(7), compose.transforms.pop, compose.transforms.clear:
        fused(image=IMAGE), edit()
        assert plain(fused(image=IMAGE)) == plain(compose(image=IMAGE))


@pytest.mark.parametrize("what", ["method", "function", "Compose"])
def test_patched_code_runs_as_written_from_the_next_call(what, monkeypatch, written):
    compose = A.Compose([A.Normalize(), A.HorizontalFlip(p=1)])
    (fused := onecopy.fuse(compose))(image=IMAGE)
    if what == "method":
        monkeypatch.setattr(A.BasicTransform, "apply_with_params", lambda self, params, **data: data)
    elif what == "function":
        monkeypatch.setitem(A.HorizontalFlip.apply.__globals__, "hflip", np.negative)
    else:
        monkeypatch.setattr(A.Compose, "postprocess", lambda self, data: {"image": data["image"][:, :3]})
    assert plain(fused(image=IMAGE)) == plain(compose(image=IMAGE)) and len(written) == 1
    assert "its code is patched" in fused.explain(IMAGE)


def test_explain_names_the_fused_steps():
    fused = onecopy.fuse(A.Compose([A.HorizontalFlip(), *usual()]))
    verdicts = [line.split()[:2] for line in fused.explain().splitlines()]
    assert [name for name, word in verdicts if word == "runs"] == [
        "albumentations.Compose",
        "HorizontalFlip",
        "RandomCrop",
    ]
    assert [word for _, word in verdicts[3:]] == ["fused"] * 4
    assert "Normalize             runs as written: its input is not" in fused.explain(np.float32(IMAGE))
    assert "fused" in onecopy.fuse(Rows(A.Compose(usual())).__getitem__).explain().splitlines()[-1]


class Rows:
    def __init__(self, transform, shapes=((30, 41, 3),) * 6):
        self.transform, self.shapes = transform, shapes

    def __len__(self):
        return len(self.shapes)

    def __getitem__(self, index):
        image = pixels(*self.shapes[index], seed=index)
        out = self.transform(image=image, mask=image[..., 0] % 7)
        return out["image"], out["mask"], index


def stack(samples):
    return default_collate(samples)


def steady(*ending):
    return A.Compose([A.Resize(70, 80), A.CenterCrop(64, 72), A.Normalize(), A.HorizontalFlip(p=1), *ending])


@pytest.mark.parametrize("is_cached", [True, False], ids=["cache", "own class"])
@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ([ToTensorV2()], {}),
        ([], {}),
        ([ToTensorV2()], {"num_workers": 2}),
        ([ToTensorV2()], {"collate_fn": stack}),
    ],
    ids=["tensors", "arrays", "workers", "collate_fn"],
)
def test_a_loader_gives_the_stock_batches(is_cached, ending, options, written):
    rows = Rows(steady(*ending))
    dataset = onecopy.cache(rows, "rows") if is_cached else rows
    loader = onecopy.Loader(dataset, 3, **{"num_workers": 0} | options)
    for _ in range(2):
        assert plain(list(loader)) == plain(list(DataLoader(rows, 3)))
    assert len(written) == (0 if options.get("num_workers") else 12)
    assert ["Normalize", "fused"] in map(str.split, loader.explain().splitlines())


def test_a_cached_image_is_written_once_and_into_its_batch(monkeypatch):
    loader = onecopy.Loader(onecopy.cache(Rows(steady(ToTensorV2())), "rows"), 6, num_workers=0)
    monkeypatch.delattr(lazy_image.LazyImage, "finish")
    assert next(iter(loader))[0].shape == (6, 3, 64, 72)


def test_run_counts_the_steps_by_what_became_of_them():
    tally, compose = Tally(), A.Compose(usual())
    everywhere.hold_for_good()
    with everywhere.Fusing(is_exact=True, tally=tally).in_place():
        compose(image=IMAGE), compose(image=IMAGE), compose(image=np.float32(IMAGE))
    counts = {(what, name.partition(":")[0]): count for (what, name), count in tally.counts.items()}
    assert (counts["fused", "Normalize"], counts["as written", "Normalize"]) == (2, 1)


def test_bytes_that_wait_for_a_device_become_the_librarys_floats_to_rounding():
    compose = steady(ToTensorV2())
    image = Pipeline(compose).run_by_name({"image": IMAGE})["image"]
    batch = BatchWriter(1, BatchMemory(channels_last=False, for_device=True))
    batch.put(0, image)
    waiting = batch.finish()
    assert waiting.parts[0].dtype == torch.uint8
    torch.testing.assert_close(waiting.on_host()[0], compose(image=IMAGE)["image"], rtol=0, atol=1e-6)
