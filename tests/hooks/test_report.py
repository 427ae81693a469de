"""The report names the user's loops, and the one change that would gain most."""

import re
import sys
from contextlib import nullcontext

import pytest
import torch
from support import make_folder
from support.hooked import Files, States
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Lambda, RandomResizedCrop, Resize, ToTensor, v2

import onecopy
from onecopy.hooks import data_loaders, feed


@pytest.fixture
def report(install, capsys):
    def report(loader, **options):
        hooks = install(**options)
        for _ in range(2):
            for _ in loader:
                pass
        hooks.uninstall()
        return capsys.readouterr().err

    return report


def sharpen(image):
    return image


def test_no_loop_or_quiet_means_no_report(report):
    assert report([]) == report(DataLoader(States()), quiet=True) == ""


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_loop_is_named_and_charged_for_its_own_time_only(workers, install, capsys, monkeypatch):
    clock = [0.0]

    def sampler():
        for index in range(10):
            clock[0] += 0 if workers else 1
            yield index

    class Sampler:
        __iter__ = staticmethod(sampler)

    for module in (data_loaders, feed):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    hooks, loader = install(), DataLoader(Subset(States(), range(10)), sampler=Sampler(), **workers)
    for _ in range(2):
        line = sys._getframe().f_lineno + 1
        for _ in loader:
            clock[0] += 3
        clock[0] += 1000  # validation
    hooks.uninstall()
    times = "0.0 s for data, 0% of its 60.0 s" if workers else "20.0 s for data, 25% of its 80.0 s"
    text = capsys.readouterr().err
    assert f"The loop over States at test_report.py:{line} (10 samples) waited {times}" in text
    assert "20 reads" in text and ("Loading keeps up" if workers else "num_workers") in text


def test_large_originals_ask_for_a_size_unless_they_are_resized(report, tmp_path):
    folder = make_folder(tmp_path / "large", each=2, height=300, width=400)
    crop = [RandomResizedCrop(56), ToTensor()]
    assert "size=64" in report(DataLoader(Files(folder, Compose(crop)), 2, num_workers=1))
    assert "size=" not in report(DataLoader(Files(folder, Compose([Resize(64), *crop])), 2, num_workers=1))
    assert "size=" not in report(DataLoader(Files(folder, Compose([RandomResizedCrop(256), ToTensor()])), 2))


def test_an_unknown_step_is_named_as_the_user_wrote_it(report, folder):
    steps = Compose([Lambda(sharpen), RandomResizedCrop(56), ToTensor()])
    text = report(DataLoader(Files(folder, steps), 4, num_workers=1))
    assert re.search(r"To gain most, replace the step sharpen \(test_report.py:\d+\)", text)
    assert text.count("To gain most") == 1 and len(text.splitlines()) <= 6


def test_a_step_on_whole_batches_is_not_to_be_replaced(report, folder):
    mix = v2.RandomChoice([v2.MixUp(num_classes=3)])
    photos = ImageFolder(folder, Compose([RandomResizedCrop(56), ToTensor()]))
    text = report(DataLoader(photos, 12, collate_fn=lambda samples: mix(*default_collate(samples))))
    assert "Run as written: MixUp" in text and "replace the step" not in text


def test_a_large_list_asks_for_share_until_it_is_shared(report):
    dataset = States()
    dataset.rows = [{"path": f"{number}.jpg", "label": number} for number in range(50_000)]
    assert "pass States.rows through onecopy.share()" in report(DataLoader(dataset, num_workers=1))
    dataset.rows = onecopy.share(dataset.rows)
    assert "share" not in report(DataLoader(dataset, num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_full_cache_asks_for_room(report, folder, workers):
    with nullcontext() if workers else pytest.warns(onecopy.OnecopyWarning, match="full"):
        assert "--max-bytes" in report(
            DataLoader(Files(folder, ToTensor()), num_workers=workers), max_bytes=1
        )


def test_a_dataset_with_a_cache_of_its_own_is_not_told_that_it_has_none(report, name):
    text = report(DataLoader(onecopy.cache(TensorDataset(torch.arange(4)), name)))
    assert "waited" in text and "Nothing was cached" not in text


def test_a_dataset_that_gains_nothing_is_told_so(report):
    assert "Nothing was cached or fused" in report(DataLoader(TensorDataset(torch.arange(4))))


def test_a_name_stays_text(report):
    assert r"over Red\x1b[31m at" in report(DataLoader(type("Red\x1b[31m", (States,), {})()))
