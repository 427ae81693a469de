"""The user's own code in workers gets samples that lie in their batch, and lazy images. It cannot tell."""

import copy
import io
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from support import Photos
from support.batches import assert_same
from torch.utils.data import ConcatDataset, DataLoader, default_collate
from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy import ImageFolder, Loader, SampleError, cache, warm
from onecopy.loader.batching.readers import SampleReader
from onecopy.memory.pages import sees_writes
from onecopy.samples import PENDING

BATCH = 8
# Neither fills whole pages, so neighbours share one.
LARGE, SMALL = (v1.Compose([v1.CenterCrop(side), v1.ToTensor()]) for side in (151, 111))
V2_STEPS = v2.Compose([v2.CenterCrop(151), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

needs_page_map = pytest.mark.skipif(not sees_writes(), reason="needs /proc/self/pagemap")


pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def cached(folder):
    def make(transform, **options):
        dataset = ImageFolder(folder, transform, **{"store": "pixels", **options})
        warm(dataset, progress=False)
        return ConcatDataset([dataset] * 4)

    return make


def mappings():
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, inode, *_ = line.split()
        yield range(*(int(end, 16) for end in span.split("-"))), int(inode), access


def file_of(tensor):
    """Return the inode of the buffer that a tensor lies in, or 0 for the heap."""
    address = tensor.data_ptr()
    return next(inode for span, inode, _ in mappings() if address in span)


def crops(image):
    views = [LARGE(image), LARGE(image), *(SMALL(image) for _ in range(4))]
    return {"views": views[::-1], "files": [file_of(view) for view in views[::-1]]}


def test_views_of_two_sizes_are_rendered_in_the_buffers_that_reach_the_loop(cached):
    *_, (batch, _) = Loader(cached(crops), BATCH, num_workers=1)
    assert all(files.eq(file_of(views)).all() for views, files in zip(batch["views"], batch["files"]))
    assert len(set(map(file_of, batch["views"]))) == 6


JOINS = {
    "stack": torch.stack,
    "with its axis": partial(torch.stack, dim=0),
    "cat": lambda images: torch.cat([image[None] for image in images], 0),
    "numpy": lambda images: torch.from_numpy(np.stack([image.numpy() for image in images])),
    "default": default_collate,
}


@needs_page_map
@pytest.mark.parametrize(("join", "steps"), [*((join, LARGE) for join in JOINS), ("stack", V2_STEPS)])
def test_what_a_collate_fn_stacks_is_never_copied(cached, join, steps):
    def collate(samples):
        return JOINS[join]([image for image, _ in samples]), file_of(samples[-1][0])

    dataset = cached(steps)
    ours = Loader(dataset, BATCH, num_workers=1, collate_fn=collate)
    for (images, file), (expected, _) in zip(ours, DataLoader(dataset, BATCH), strict=True):
        assert file_of(images) == file
        assert_same(images, expected, exact=True)


@pytest.mark.parametrize("join", JOINS)
def test_a_stack_of_other_tensors_is_made_in_the_buffer_that_travels(cached, join):
    def collate(samples):
        return (images := JOINS[join]([image + 1 for image, _ in samples])), file_of(images)

    assert all(
        file_of(images) == file
        for images, file in Loader(cached(LARGE), BATCH, num_workers=1, collate_fn=collate)
    )


def edit_the_stack(images, _):
    return torch.stack(images).mul_(2), images[1].clone(), torch.stack(images)


def edit_the_stack_unseen(images, _):
    stack = torch.stack(images)
    np.from_dlpack(stack)[-1, -1, -1, -1] = 7
    return stack, images[-1].clone()


def edit_before(images, _):
    images[0].numpy()[-1, -1, -1] = 7
    return [torch.stack(images)]


def edit_after(images, _):
    stack = torch.stack(images)
    images[3].zero_()
    return stack, images[3].clone(), images[4].clone()


def keep_a_sample(images, kept):
    kept.append(images[0][0])
    return torch.stack(images), torch.stack(kept)


def keep_the_stack(images, kept):
    kept.append(torch.stack(images))
    return [kept[0].clone(), kept[-1] + 0]


def grow(images, _):
    stack = torch.stack(images)
    return [stack.resize_(2 * BATCH, *stack.shape[1:])[:BATCH].clone()]


COLLATES = [
    *(edit_the_stack, edit_the_stack_unseen, edit_before, edit_after, keep_a_sample, keep_the_stack),
    grow,
    lambda images, _: (torch.stack(images), torch.stack(images), *images),
    lambda images, _: (
        torch.stack(images[::-1]),
        torch.stack(images, 1),
        torch.cat(images),
        torch.cat(images, -1),
    ),
    lambda images, _: (torch.stack(images).permute(0, 2, 3, 1), torch.stack(images)[2:]),
    lambda images, _: [
        torch.stack([images[0].double(), *images[1:]]),
        torch.stack([each.mT for each in images]),
    ],
    lambda images, _: [torch.stack([each.requires_grad_() for each in images]).requires_grad * torch.ones(1)],
    lambda images, _: [torch.from_numpy(np.stack([each.numpy() for each in images], dtype=np.float64))],
    lambda images, _: [torch.from_numpy(np.stack([each.numpy().T for each in images]))],
]


def seen_and_then_spoilt(batch):
    seen = []
    for tensor in batch:
        seen.append((type(tensor), tensor.stride(), tensor.clone()))
        tensor.fill_(-1)
    return seen


def assert_as_with_data_loader(make, *, workers=1, look=lambda batch: batch):
    """`make` gives a dataset and a `collate_fn`."""
    passes = []
    for loader in DataLoader, partial(Loader, num_workers=workers, prefetch_factor=1 if workers else None):
        dataset, collate_fn = make()
        passes.append(
            [seen_and_then_spoilt(look(each)) for each in loader(dataset, BATCH, collate_fn=collate_fn)]
        )
    assert_same(passes[1], passes[0], exact=True)


@pytest.mark.parametrize("function", COLLATES)
def test_a_collate_fn_cannot_tell_that_samples_and_their_stack_share_memory(cached, function):
    def collate(kept, samples):
        return function([image for image, _ in samples], kept)

    assert_as_with_data_loader(lambda: (cached(LARGE), partial(collate, [])))


@pytest.mark.parametrize(
    "join",
    [
        lambda images: torch.stack([images[0][1:], *images[1:]]),
        lambda images: torch.stack(images, 0.0),
        lambda images: torch.stack([*images, None]),
        lambda images: torch.cat([image.sum() for image in images]),
        lambda images: np.stack([images[0].numpy()[1:], *(image.numpy() for image in images[1:])]),
        lambda images: np.stack(image.numpy() for image in images),
    ],
)
def test_a_bad_stack_raises_the_librarys_error(cached, join):
    options = {
        "dataset": cached(LARGE),
        "batch_size": BATCH,
        "collate_fn": lambda each: join([s[0] for s in each]),
    }
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        next(iter(DataLoader(**options)))
    with pytest.raises(expected.type) as raised:
        next(iter(Loader(**options, num_workers=1)))
    assert str(raised.value) == str(expected.value)


def test_a_collate_fn_that_calls_torch_often_is_no_longer_watched(cached):
    def collate(samples):
        for _ in range(200):
            samples[0][0].dim()
        return torch.stack([image for image, _ in samples]), torch.overrides.has_torch_function(
            [samples[0][0]]
        )

    watched = [each for _, each in Loader(cached(LARGE), BATCH, num_workers=1, collate_fn=collate)]
    assert watched == [True] * 3 + [False] * 3


def by_turns(image, kept):
    kept.append(None)
    return [LARGE(image), LARGE(image).neg_()][:: (-1) ** len(kept)]


def keeps(image, kept):
    kept.append(LARGE(image))
    return kept[-1], kept[max(0, len(kept) - 3 * BATCH)].clone()


MAKERS = [
    by_turns,
    keeps,
    lambda image, kept: [LARGE(image)] * 2,
    lambda image, kept: (LARGE(image).mul_(2), SMALL(image).mT, (LARGE(image) + 1)[:, 1:]),
    lambda image, kept: [LARGE(image) for _ in range(1 + image.width % 3)][-1:],
]


@pytest.mark.parametrize(
    ("workers", "collate_fn"), [(0, None), (1, None), (1, lambda each: default_collate(each))]
)
@pytest.mark.parametrize("maker", MAKERS)
def test_a_maker_of_views_cannot_tell_that_they_lie_in_the_batch(cached, maker, workers, collate_fn):
    assert_as_with_data_loader(
        lambda: (cached(partial(maker, kept=[])), collate_fn), workers=workers, look=lambda batch: batch[0]
    )


def test_a_view_that_is_edited_at_once_spares_its_neighbours(cached):
    def maker(image):
        view = LARGE(image)
        view[-1, -1, -1] = 7
        return [view]

    assert_as_with_data_loader(lambda: (cached(maker), lambda each: [torch.stack([s[0][0] for s in each])]))


class Records(Photos):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return {"image": image, "tags": [label], "box": np.full(4, index)}


def edit_all(samples):
    for sample in samples if type(samples[0]) is dict else ():
        sample["tags"].append(1)
        sample["box"] += 1
    return [copy.deepcopy(samples)]


@pytest.mark.parametrize("kind", ["folder", "jpeg", "records"])
def test_samples_from_a_table_are_those_that_are_read_one_by_one(cached, kind, name, monkeypatch):
    crop = v1.RandomResizedCrop(24), v1.ColorJitter(0.4, 0.4), v1.ToTensor(), v1.RandomErasing(value="random")
    if kind == "records":
        warm(dataset := cache(Records(v1.Compose(crop), 16), name), progress=False)
    else:
        store = "pixels" if kind == "folder" else "file"
        dataset = cached(v1.Compose(crop), store=store, target_transform=lambda n: n + torch.rand(1))

    def make_pass():
        batches = list(Loader(dataset, 24, num_workers=1, seed=0, collate_fn=edit_all))
        return [sample for (batch,) in batches for sample in batch]

    with monkeypatch.context() as patch:
        patch.setattr(SampleReader, "read", None)
        from_tables = make_pass()
    monkeypatch.setattr("onecopy.loader.batching.tables.drawing.Tables.may_serve", False)
    for ours, expected in zip(from_tables, make_pass(), strict=True):
        assert type(ours) is type(expected)
        assert_same(default_collate([ours]), default_collate([expected]), exact=True)


def test_a_worker_keeps_no_page_of_the_cache_mapped(cached):
    def collate(samples):
        return sum(len(span) for span, _, access in mappings() if access == "r--s")

    dataset = cached(SMALL)
    before = collate(None)
    assert max(Loader(dataset, BATCH, num_workers=1, collate_fn=collate)) <= before


def test_persistent_workers_with_a_collate_fn_follow_a_file_that_changes(cached, folder):
    dataset = cached(SMALL)
    loader = Loader(
        dataset, BATCH, num_workers=1, persistent_workers=True, collate_fn=lambda each: each[0][0]
    )
    before, path = next(iter(list(loader))), dataset.datasets[0].samples[0][0]
    Image.new("RGB", (200, 200), "white").save(path)
    assert not before.eq(1).all() and next(iter(loader)).eq(1).all()
    Path(path).write_bytes(b"no image")
    with pytest.raises(SampleError, match=Path(path).name):
        next(iter(loader))


def draw_on(image):
    ImageDraw.Draw(image).line((0, 0, 30, 30), "red")
    return image


def put_pixel(image):
    image.load()[20, 20] = (1, 2, 3)
    return image


def draw_on_a_copy(image):
    draw_on(image.copy())
    return image


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return Image.open(file)


LAMBDAS = [
    *(
        lambda image: image,
        lambda image: image.convert("RGB"),
        lambda image: image.convert("L").convert("RGB"),
    ),
    *(draw_on, put_pixel, draw_on_a_copy, saved, ImageOps.mirror, ImageOps.exif_transpose, copy.deepcopy),
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: Image.fromarray(255 - np.asarray(image)),
    lambda image: image.resize((50, 60)),
    lambda image: image.thumbnail((40, 40)) or image,
    lambda image: Image.blend(*map(v1.Compose([v1.Grayscale(3), v1.Pad(2)]), (image, image)), 0.5),
]


def test_a_lambda_gets_an_image_like_any_other(cached):
    """In the loop's process it gets an image with pixels of its own."""
    turns = iter(range(10**6))

    def each_in_turn(image):
        assert type(image) is Image.Image and (PENDING in vars(image)) == is_worker()
        return LAMBDAS[next(turns) % len(LAMBDAS)](image)

    def is_worker():
        return torch.utils.data.get_worker_info() is not None

    before = (
        v1.RandomResizedCrop(64),
        v1.RandomHorizontalFlip(),
        v1.RandomApply([v1.ColorJitter(0.5), v1.Pad(3)]),
    )
    after = v1.RandomVerticalFlip(), v1.RandomResizedCrop(32), v1.ToTensor()
    dataset = cached(v1.Compose([*before, v1.Lambda(each_in_turn), *after]))
    lazily, at_once = (list(Loader(dataset, BATCH, num_workers=count, seed=0)) for count in (1, 0))
    assert_same(lazily, at_once, exact=True)


def test_views_of_an_image_that_is_edited_in_between_differ(name):
    def maker(image):
        return SMALL(image), SMALL(image.paste("red", (0, 0, *image.size)) or image)

    dataset = cache(Photos(maker, BATCH), name)
    warm(dataset, progress=False)
    assert_as_with_data_loader(lambda: (dataset, None), look=lambda batch: batch[0])
