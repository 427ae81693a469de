"""A transform that is swapped in or edited during a pass waits for the next one."""

import lightning
import pytest
import torch
from PIL import Image
from support import Photos
from torch.utils import data
from torchvision import transforms as v1

from onecopy import ImageFolder, Loader, cache, fuse, warm

COUNT = 700  # More than threads draw for at once.


def steps(chance=0.0):
    return v1.Compose([v1.RandomHorizontalFlip(chance), v1.RandomCrop(8), v1.ToTensor()])


def picture():
    image = Image.new("RGB", (8, 8))
    image.putpixel((0, 0), (255, 255, 255))
    return image


class Own(data.Dataset):
    def __init__(self, transform, broken=None):
        self.transform, self.broken = transform, broken

    def __len__(self):
        return 7

    def __getitem__(self, index):
        if index == self.broken:
            raise ValueError(index)
        return self.transform(picture()), index


class Around:
    def __init__(self, inner):
        self.parts = {"only": inner}

    def __len__(self):
        return len(self.parts["only"])

    def __getitem__(self, index):
        return self.parts["only"][index]


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "pictures/a").mkdir(parents=True)
    for number in range(7):
        picture().save(tmp_path / f"pictures/a/{number}.png")
    return tmp_path / "pictures"


def warmed(dataset):
    warm(dataset, workers=0, progress=False)
    return dataset


def itself(dataset):
    return dataset, dataset


def with_unlisted_file(pictures):
    """Only the dataset itself can read such a row."""
    dataset = ImageFolder(pictures, steps())
    picture().save(path := pictures.parent / "late.png")
    dataset.samples[3] = str(path), 0
    return itself(dataset)


# Each gives the dataset to load, and what holds its transform.
DATASETS = {
    "folder": lambda pictures, name: itself(ImageFolder(pictures, steps())),
    "fused": lambda pictures, name: itself(ImageFolder(pictures, fuse(steps()))),
    "unlisted file": lambda pictures, name: with_unlisted_file(pictures),
    "subset": lambda pictures, name: (data.Subset((ds := ImageFolder(pictures, steps())) + ds, range(7)), ds),
    "two stages": lambda pictures, name: itself(
        cache(ImageFolder(pictures, v1.CenterCrop(8)), name, transform=steps())
    ),
    "cache(transform=)": lambda pictures, name: itself(
        warmed(cache(Own(v1.CenterCrop(8)), name, transform=steps()))
    ),
    "split cache": lambda pictures, name: itself(warmed(cache(Own(steps()), name))),
    "split cache, in workers": lambda pictures, name: (Around(ds := cache(Own(steps()), name)), ds),
    "its source": lambda pictures, name: (warmed(cache(source := Own(steps()), name)), source),
    "own": lambda pictures, name: itself(Own(steps())),
    "own wrapper": lambda pictures, name: (Around(ds := ImageFolder(pictures, steps())), ds),
}
CHANGES = {
    "swapped": lambda holder: setattr(holder, "transform", steps(1.0)),
    "step replaced": lambda holder: holder.transform.transforms.__setitem__(0, v1.RandomHorizontalFlip(1.0)),
    "setting edited": lambda holder: setattr(holder.transform.transforms[0], "p", 1.0),
}


def flipped(batch):
    return int((batch[0][:, 0, 0, 0] == 0).sum())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "change", "workers"),
    [
        *((kind, change, 1) for kind in DATASETS for change in CHANGES),
        *((kind, "swapped", 0) for kind in DATASETS),
    ],
)
def test_a_change_waits_for_the_next_pass(pictures, name, kind, change, workers):
    dataset, holder = DATASETS[kind](pictures, name)
    loader = Loader(dataset, 10, sampler=[index % 7 for index in range(COUNT)], num_workers=workers)
    batches = iter(loader)
    next(batches)
    CHANGES[change](holder)
    now = holder.transform
    assert flipped(data.default_collate([dataset[0]])) == 1
    assert sum(map(flipped, batches)) == 0
    assert holder.transform is now
    assert flipped(next(iter(loader))) == 10


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", DATASETS)
def test_a_change_before_the_first_batch_waits_too(pictures, name, kind, change):
    dataset, holder = DATASETS[kind](pictures, name)
    loader = Loader(dataset, 10, sampler=[index % 7 for index in range(COUNT)], num_workers=1)
    batches = iter(loader)
    CHANGES[change](holder)
    assert flipped(data.default_collate([dataset[0]])) == 1
    assert sum(map(flipped, batches)) == 0
    assert flipped(next(iter(loader))) == 10


@pytest.mark.parametrize("workers", [{}, {"num_workers": 0}])
def test_without_workers_it_does_not_wait_as_with_dataloader(pictures, workers):
    for kind in (Loader, data.DataLoader):
        batches = iter(kind(dataset := ImageFolder(pictures, steps()), 7, **workers))
        dataset.transform = steps(1.0)
        assert flipped(next(batches)) == 7


@pytest.mark.filterwarnings("ignore")
def test_lightnings_hook_at_the_start_of_the_first_epoch_is_in_time(pictures):
    dataset, seen = ImageFolder(pictures, steps()), []

    class Model(lightning.LightningModule):
        def on_train_epoch_start(self):
            dataset.transform = steps(1.0)

        def training_step(self, batch):
            seen.append(flipped(batch))

        def configure_optimizers(self):
            return None

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(Model(), Loader(dataset, 7, shuffle=True, num_workers=1))
    assert seen == [7]


class Shift:
    def __init__(self):
        self.by, self.names, self.calls = 0, {0: 0}, 0

    def __call__(self, label):
        self.calls += 1
        return torch.tensor([self.names[label] + self.by, self.calls])


@pytest.mark.parametrize("batch_size", [2, 10])  # one by one, and from a table
@pytest.mark.parametrize(
    "edit", [lambda shift: setattr(shift, "by", 1), lambda shift: shift.names.update({0: 1})]
)
def test_an_edit_of_a_target_transform_waits_and_its_own_state_goes_on(pictures, batch_size, edit):
    dataset = warmed(ImageFolder(pictures, steps(), v1.Compose([shift := Shift()])))
    loader = Loader(dataset, batch_size, sampler=[index % 7 for index in range(40)], num_workers=1)
    batches = iter(loader)
    first = next(batches)
    edit(shift)
    labels, calls = torch.cat([batch[1] for batch in (first, *batches)]).T
    assert not labels.any() and calls.diff().eq(1).all()
    assert next(iter(loader))[1][:, 0].all()


@pytest.mark.parametrize(("workers", "change"), [(0, "swapped"), (1, "swapped"), (1, "setting edited")])
@pytest.mark.parametrize("kind", ["own", "folder"])
def test_it_waits_after_a_batch_has_failed_too(pictures, kind, workers, change):
    dataset = Own(steps(), broken=1) if kind == "own" else ImageFolder(pictures, steps())
    (pictures / "a/1.png").unlink()
    batches = iter(Loader(dataset, num_workers=workers))
    next(batches)
    CHANGES[change](dataset)
    with pytest.raises(Exception, match="1"):
        next(batches)
    assert list(map(flipped, batches)) == [0] * 5


def test_a_transform_that_the_dataset_makes_at_its_first_read_stays():
    class Lazy(Photos):
        made = 0

        def __getitem__(self, index):
            if self.transform is None:
                self.transform, self.made = v1.ToTensor(), self.made + 1
            return torch.tensor(self.made)

    assert torch.cat(list(Loader(Lazy(None), 2, num_workers=0))).unique().tolist() == [1]
