"""The training recipes in examples/training run as written, and are fused."""

import re
import shutil

import pytest
import torch
import torchvision
from support import photo
from support.recipes import RECIPES, TRAINING

import onecopy


@pytest.fixture
def run(tmp_path, monkeypatch):
    for number in range(9):
        (folder := tmp_path / "data" / "train" / ["2", "10", "33"][number % 3]).mkdir(
            parents=True, exist_ok=True
        )
        photo(number).save(folder / f"{number}.jpg")
    shutil.copytree(tmp_path / "data" / "train", tmp_path / "data" / "val")
    monkeypatch.chdir(tmp_path)

    def run(title):
        assert title in TRAINING
        exec(RECIPES[title], names := {"__name__": "recipe"})
        plan = names["loader"].explain()
        assert re.search(r"RandomResizedCrop\w* +fused", plan) and "does not know" not in plan, plan
        return names, plan.splitlines()[0]

    return run


def test_timm(run):
    names, plan = run("timm_recipe")
    assert "thread" in plan and names["images"].shape == (4, 3, 224, 224)
    torch.testing.assert_close(names["labels"].sum(1), torch.ones(4))
    assert names["loader"].dataset.classes == ["10", "2", "33"]
    assert {path.split("/")[-2]: label for path, label in names["train"].samples} == {
        "2": 0,
        "10": 1,
        "33": 2,
    }
    assert next(iter(onecopy.Loader(names["train"], 9)))[0].shape == (9, 3, 224, 224)


def test_timms_evaluation_gets_timms_own_pixels(run):
    names, _ = run("timm_recipe")
    stock = torchvision.datasets.ImageFolder("data/val", names["center"])
    expected = next(iter(torch.utils.data.DataLoader(stock, 4)))
    torch.testing.assert_close([each.cpu() for each in names["first_batch"]], expected)


def test_presets(run):
    names, _ = run("torchvision_presets")
    assert type(names["images"]) is torch.Tensor and names["images"].shape == (4, 3, 176, 176)


def test_views(run):
    views = run("several_views")[0]["views"]
    assert [tuple(view.shape) for view in views] == [(4, 3, 224, 224)] * 2 + [(4, 3, 96, 96)] * 6
    assert len({image.numpy().tobytes() for view in views for image in view}) == 32


def test_mixup(run):
    names, plan = run("mixup_on_the_device")
    assert "thread" in plan and names["labels"].shape == (1, 3)
