"""`explain()` names what the user wrote."""

import random
import re
from functools import partial

import datasets
import pytest
import support
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1

import onecopy


def my_step(value):
    return value


def my_rows(batch):
    return {"y": [x + random.random() for x in batch["x"]]}


class Steps:
    def my_step(self, value):
        return value


class Mixing(support.Photos):
    def __getitem__(self, index):
        return random.random()


def our_class_names():
    sources = (path.read_text() for path in (support.ROOT / "src").rglob("*.py"))
    names = {name for source in sources for name in re.findall(r"^class (\w+)", source, re.M)}
    return names - {*onecopy.__all__, *dir(v1), "Samples"} | {"Memoized", "CachedDataset"}


def explained(dataset):
    text = onecopy.Loader(dataset, 4, num_workers=1).explain()
    assert not our_class_names() & set(re.findall(r"\w+", text)), text
    return text


@pytest.mark.parametrize(
    "wrap",
    [onecopy.memoize, onecopy.once, onecopy.fuse, partial, lambda _: partial(onecopy.fuse(Steps().my_step))],
)
def test_a_wrapped_step_has_its_functions_name(wrap, folder):
    step = wrap(my_step)
    for transform in (step, v1.Compose([v1.CenterCrop(8), step])):
        assert re.search("my_step +runs as written", onecopy.fuse(transform).explain())
        assert "because my_step runs as written" in explained(onecopy.ImageFolder(folder, transform))


def test_a_hugging_face_transform_has_its_functions_name(name):
    source = datasets.Dataset.from_dict({"x": list(range(16))}).with_transform(my_rows)
    assert "because my_rows runs as written" in explained(onecopy.cache(source, name))


@pytest.mark.filterwarnings("ignore::onecopy.OnecopyWarning")
def test_datasets_have_the_names_that_the_user_gave_them(name, folder):
    images = onecopy.ImageFolder(folder)
    photos = onecopy.cache(support.Photos(v1.RandomCrop(8)), name)
    changing = support.Photos(None)
    spent = onecopy.cache(changing, f"{name}-changing")
    for mode in ("L", "RGBA", "CMYK", "P", "RGB"):
        changing.mode = mode
        list(onecopy.Loader(spent, 4, num_workers=0, collate_fn=len))
    around = onecopy.cache(Subset(images, [0]), f"{name}-around", sample_transform=my_step)
    assert "sample_transform= is the user's own function (my_step)" in explained(around)
    assert "own function (my_step)" in onecopy.Loader(images, collate_fn=my_step).explain()
    for dataset in (photos, photos.with_transform(my_step), spent, ConcatDataset([images, Mixing(None)])):
        explained(dataset)
