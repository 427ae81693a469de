import random
import traceback
import tracemalloc
from collections import UserDict

import albumentations
import numpy as np
import pytest
import torch
from PIL import Image
from support import Photos, Values, photo
from support.batches import assert_like_stock, assert_same
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy import ImageFolder, Loader, SampleError, cache, memoize, once
from onecopy.transforms.lazy_image import LazyImage

CENTER = v1.Compose([v1.CenterCrop(32), v1.ToTensor()])


def is_fused():
    """Tell by who first asks for the pixels of the image."""
    image, callers = photo(0, 40, 40), []

    def load():
        callers.append({frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None)})
        return Image.Image.load(image)

    image.load = load
    CENTER(image)
    return LazyImage.__module__ in callers[0]


class Reporting(Photos):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], is_fused(), self.transform is CENTER


class Around(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Around(dataset + dataset)])
def test_a_compose_is_fused_wherever_a_dataset_calls_it(workers, wrap):
    dataset = Reporting(CENTER)
    images, fused, is_same = next(iter(Loader(wrap(dataset), 12, num_workers=workers)))
    assert fused.all() and is_same.all() and not is_fused()
    assert_same(images, next(iter(data.DataLoader(dataset, 12)))[0])


def collate_fused(_):
    return is_fused()


@pytest.mark.parametrize(("workers", "method"), [(0, None), (1, "fork"), (1, "spawn")])
def test_a_compose_is_fused_in_a_collate_fn(workers, method):
    options = {"num_workers": workers, "multiprocessing_context": method, "collate_fn": collate_fused}
    assert list(Loader(Values(range(4)), 2, **options)) == [True, True]


class Calling(Values):
    def __init__(self, function):
        super().__init__(range(40))
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


def report(index):
    return is_fused()


def draw_for_some(index):
    return index in range(6, 11) and draw_and_report(index)


def draw_and_report(index):
    return random.random() < 2 and is_fused()


@pytest.mark.filterwarnings("ignore::onecopy.OnecopyWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda name: cache(Calling(report), name),
        lambda name: Around(cache(Calling(report), name)),
        lambda name: cache(Calling(draw_for_some), name),
        lambda _: Calling(memoize(report)),
        lambda _: Calling(memoize(draw_and_report)),
        lambda _: Calling(once(report)),
    ],
    ids=["cache", "inner cache", "unstored samples", "memoize", "unstored calls", "once"],
)
def test_what_a_cache_computes_is_not_fused_by_the_loader_that_asks(make, name):
    loader = Loader(make(name), 40, num_workers=0)
    assert not any(batch.any() for _ in range(2) for batch in loader)


def test_explain_lists_a_compose_under_any_name():
    dataset = Calling(report)
    dataset.aug = CENTER
    assert "CenterCrop  fused" in Loader(dataset).explain()


def test_a_cached_dataset_inside_the_users_own_is_fused(name, monkeypatch):
    dataset = Around(cache(Photos(v1.Compose([v1.RandomCrop(32), v1.ToTensor()])), name))
    dataset[0]
    written = []
    finish = LazyImage.finish
    monkeypatch.setattr(LazyImage, "finish", lambda image: written.append(image) or finish(image))
    assert next(iter(Loader(dataset, 12, num_workers=0)))[0].shape == (12, 3, 32, 32)
    dataset[0]
    assert len(written) == 12


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_stopiteration_does_not_end_the_epoch_in_silence(workers):
    with pytest.raises(SampleError, match="StopIteration"):
        list(Loader(Photos(lambda image: next(iter(()))), 4, num_workers=workers))


def test_torchvisions_own_folder_gives_its_samples(folder):
    assert "CenterCrop  fused" in assert_like_stock(datasets.ImageFolder(folder, CENTER))


def test_a_dataset_that_reads_whole_batches_is_asked_for_them():
    class Batched(Values):
        def __getitems__(self, indices):
            return [(index, len(indices)) for index in indices]

    assert_like_stock(data.Subset(Batched(range(9)), range(2, 9)), 4)


class Noisy:
    def __init__(self):
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator()

    def __call__(self, image):
        numpy, python, generator = self.generators
        return torch.tensor([numpy.random(), python.random(), torch.rand((), generator=generator).item()])


class Augmented(Photos):
    def __getitem__(self, index):
        return self.transform(image=np.asarray(photo(0)))["image"].reshape(-1)[:48], 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: Photos(Noisy(), 8),
        lambda: Augmented(albumentations.Compose([albumentations.GaussNoise(p=1)], seed=1), 8),
    ],
)
def test_private_generators_repeat_in_no_worker_and_no_epoch(make):
    def epochs(workers):
        loader = Loader(make(), 2, num_workers=workers, seed=0)
        return torch.cat([values for _ in range(2) for values, _ in loader])

    drawn = epochs(2)
    assert len(drawn.unique(dim=0)) == 16
    assert torch.equal(drawn, epochs(0))


@pytest.mark.parametrize(("parts", "rows"), [(300, 0), (60, 200)])
def test_private_generators_are_found_in_each_of_many_datasets(parts, rows):
    datasets = [Photos(v1.Compose([Noisy()]), 1) for _ in range(parts)]
    for dataset in datasets:
        dataset.rows = [[row] for row in range(rows)]
    loader = Loader(data.ConcatDataset(datasets), sampler=[0, parts - 1] * 2, num_workers=1)
    assert len(torch.cat([values for _ in range(2) for values, _ in loader]).unique(dim=0)) == 8


def test_explain_names_the_library_of_a_compose_that_runs_as_written():
    assert (
        "albumentations.Compose  runs as written" in Loader(Augmented(albumentations.Compose([]))).explain()
    )


def test_under_a_given_seed_the_loops_own_private_generators_go_on():
    noisy = Noisy()
    list(Loader(Photos(noisy, 4), 2, num_workers=0, seed=0))
    assert torch.equal(noisy(None), Noisy()(None))


class Segmented(data.Dataset):
    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = photo(index, 90, 100)
        image, mask = self.transforms(image, tv_tensors.Mask(np.array(image)[:, :, 0]))
        return {"image": image, "mask": mask, "index": index}


def test_an_image_and_its_mask_move_together_on_threads(name):
    steps = v2.Compose([v2.RandomCrop(72), v2.RandomHorizontalFlip(), v2.ToImage()])
    loader = Loader(cache(Segmented(steps), name), 4, num_workers=2)
    cold = list(loader)
    assert "Every step is fused" in loader.explain()
    warm = list(loader)
    for batch in cold + warm:
        assert type(batch["mask"]) is torch.Tensor and torch.equal(batch["mask"], batch["image"][:, 0])
    assert not torch.equal(cold[0]["mask"], warm[0]["mask"])


class Fields(UserDict):
    pass


class Attributes(dict):
    pass


@pytest.mark.parametrize("holder", [Fields, Attributes])
def test_an_image_in_an_unusual_container_comes_as_an_image(holder, name):
    dataset = cache(Values([holder(image=photo(0, 8, 8), big=np.ones(5000))] * 3), name, thread_safe=True)
    (samples,) = Loader(dataset, 3, num_workers=0, collate_fn=list)
    assert type(samples[0]) is holder and samples[0]["image"].tobytes() == photo(0, 8, 8).tobytes()


def test_large_photos_are_not_kept_until_their_batch_is_whole(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(16):
        photo(number, 1000, 1000).save(tmp_path / "a" / f"{number}.bmp")
    dataset = ImageFolder(
        tmp_path, v1.Compose([v1.RandomResizedCrop(16), lambda image: image, v1.ToTensor()])
    )
    list(Loader(dataset, 16, num_workers=0))
    tracemalloc.start()
    list(Loader(dataset, 16, num_workers=0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * 3_000_000
