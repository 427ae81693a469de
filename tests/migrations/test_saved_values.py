"""Shared values, reports and errors that the second release gave to `torch.save` load as they were."""

import collections
import importlib
import threading
from pathlib import Path

import pytest
from support import user_code as user
from support.cached_datasets import CACHES, IMAGES, ROOT
from support.stored import described, load, photo_paths, save

import onecopy

NAMES = "data/names.csv"


def shared_views():
    shared = onecopy.share(user.read_tables(NAMES))
    return [shared[name][5:400:2] for name in ("rows", "array", "objects", "tensor", "frame", "series")]


VALUES = {
    "each kind of shared value": lambda: onecopy.share(user.read_tables(NAMES)),
    "views of them": shared_views,
    "defaultdict": lambda: onecopy.share(collections.defaultdict(list, {n: [n] for n in range(600)})),
    "shared object": lambda: onecopy.share(user.Lines(NAMES)),
    "result of once": lambda: onecopy.once(user.read_tables)(NAMES),
    "instance of a once class": lambda: importlib.import_module("support.decorated").Index(NAMES),
    "file list": lambda: onecopy.read_file_list(NAMES),
    "samples": lambda: [CACHES[name]()[1] for name in ("jpeg", "whole with every kind of value")],
    "batch": lambda: next(iter(onecopy.Loader(IMAGES["transforms"](), 4))),
}


def save_value(name):
    save(value := VALUES[name]())
    return described(value)


def load_value():
    return described(load())


@pytest.mark.parametrize("name", VALUES)
def test_a_saved_value_loads_equal(name, second_release, today):
    expected = second_release(save_value, name)
    assert today(load_value) == today(load_value) == expected


def save_reports():
    dataset = IMAGES["pixels"]()
    stats, report = onecopy.warm(dataset, progress=False), onecopy.audit(user.Lines(NAMES, 9000))
    texts = onecopy.Loader(dataset).explain(), onecopy.fuse(user.crop()).explain()
    save(reports := (stats, report, texts))
    return describe_reports(*reports)


def describe_reports(stats, report, texts):
    findings = [(each.attribute, each.rank_bytes, each.fix) for each in report.findings]
    assert findings and findings[0][2] in str(report) and "24 of 24" in str(stats)
    return (stats.total, stats.cached, stats.failed, stats.nbytes), findings, [f"{text}" for text in texts]


def load_reports():
    return describe_reports(*load())


def test_saved_stats_audits_and_explanations_load_equal(second_release, today):
    expected = second_release(save_reports)
    assert today(load_reports) == today(load_reports) == expected


def read_a_broken_file():
    Path(photo_paths()[0]).write_text("no image")
    IMAGES["file"]()[0]


def read_an_edited_source():
    source = user.Files()
    dataset = onecopy.cache(source, "train")
    source.paths.reverse()
    dataset[1]


def read_a_rewritten_archive():
    dataset = IMAGES["tar"]()
    Path("data/photos.tar").write_text("no archive")
    dataset[1]


def list_an_empty_class():
    Path(ROOT, "empty").mkdir()
    onecopy.ImageFolder(ROOT)


FAILURES = [
    read_a_broken_file,
    read_an_edited_source,
    read_a_rewritten_archive,
    list_an_empty_class,
    lambda: onecopy.cache(user.Noisy(), "train"),
    lambda: onecopy.cache(user.Files(), "a/b"),
    lambda: onecopy.cache(3, "train"),
    lambda: onecopy.read_file_list(NAMES)[99],
    lambda: onecopy.read_file_list(NAMES).append(2),
    lambda: onecopy.ImageFolder("data/missing"),
    lambda: IMAGES["list file with columns"]().classes,
    lambda: onecopy.once(user.read_beside)(NAMES, threading.Lock()),
]


def describe_errors(errors):
    public = [getattr(onecopy, name) for name in ("OnecopyError", "SampleError", "RandomSourceError")]
    kinds = [*public, onecopy.OnecopyWarning, ValueError, TypeError, RuntimeError, OSError, IndexError]
    return [
        ([isinstance(each, kind) for kind in kinds], str(each), list(map(str, vars(each).values())))
        for each in errors
    ]


def save_errors():
    errors = [onecopy.OnecopyError("a problem.", remedy="A remedy."), onecopy.OnecopyWarning("a warning")]
    for fail in FAILURES:
        with pytest.raises(onecopy.OnecopyError) as caught:
            fail()
        errors.append(caught.value)
    save(errors)
    return describe_errors(errors)


def load_errors():
    return describe_errors(load())


def test_saved_errors_load_with_their_kinds_and_messages(second_release, today):
    expected = second_release(save_errors)
    assert today(load_errors) == expected


def public_names():
    return {name: getattr(onecopy, name) for name in onecopy.__all__}


def save_public_names():
    save(public_names())


def find_misplaced_names():
    return [name for name, value in load().items() if value is not getattr(onecopy, name)]


def test_saved_classes_and_functions_of_ours_are_todays(second_release, today):
    """A saved configuration holds them, as in `partial(onecopy.cache, name="train")`."""
    second_release(save_public_names)
    assert today(find_misplaced_names) == []
