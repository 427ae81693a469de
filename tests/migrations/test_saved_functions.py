"""Memoized, fused and `once` functions that the second release gave to `torch.save` load and work."""

import importlib

import pytest
import torch
from support import user_code as user
from support.memoized_functions import FUNCTIONS, call_all
from support.stored import COUNT, KEEP, described, files_read, load, no_second_copy, photo_paths, save
from torchvision import transforms as T
from torchvision.transforms import v2

import onecopy

NAMES = "data/names.csv"


def call_and_save(name, placement):
    function, calls = FUNCTIONS[name](**placement)
    written = call_all(function, calls)
    save((function, calls))
    return written["results"]


def load_and_call():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHOTO_SIDE", "11")
        function, calls = load()
        return call_all(function, calls), call_all(function, calls)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_saved_memoized_function_finds_its_kept_results(name, project, second_release, today):
    expected = {"cached": COUNT, "loaded": set(), "results": second_release(call_and_save, name, KEEP)}
    with no_second_copy(project):
        assert today(load_and_call) == today(load_and_call) == (expected, expected)


@pytest.mark.parametrize("name", ["OpenCV's", "version", "jpeg", "partial", "method of an index"])
def test_a_saved_memoized_function_that_was_not_kept_fills_again(name, second_release, today):
    results = second_release(call_and_save, name, {})
    first, second = today(load_and_call)
    assert (len(first["loaded"]), first["results"]) == (COUNT, results)
    assert second == {"cached": COUNT, "loaded": set(), "results": results}


def decorated():
    return importlib.import_module("support.decorated")


def with_memoized_method():
    reader = user.Reader()
    reader.by_index = onecopy.memoize(reader.by_index, **KEEP)
    return reader


# Each is an object that holds a kept function, with a use of it that reads a file unless that is found.
HOLDERS = {
    "dataset with a memoized read": (lambda: user.Files(read=onecopy.memoize(user.open_rgb, **KEEP)), list),
    "dataset with a decorated method": (lambda: decorated().Mosaics(), lambda dataset: dataset[3]),
    "object with its own method memoized": (with_memoized_method, lambda reader: reader.by_index(3)),
    "once function": (lambda: onecopy.once(user.read_lines, version=2, **KEEP), lambda build: build(NAMES)),
    "once class": (lambda: onecopy.once(user.Lines, **KEEP), lambda build: build(NAMES)),
    "once bound method": (lambda: onecopy.once(user.Lines(NAMES).again, **KEEP), lambda build: build(40)),
    "decorated once function": (lambda: decorated().lines, lambda build: build(NAMES)),
    "decorated once class": (lambda: decorated().Index, lambda build: build(NAMES)),
    "object with a once method": (lambda: decorated().Catalog(NAMES), lambda catalog: catalog.lines(40)),
}


def use_holder(name, holder):
    with files_read() as loaded:
        result = HOLDERS[name][1](holder)
    return bool(loaded), described(result)


def save_holder(name):
    holder = HOLDERS[name][0]()
    written = use_holder(name, holder)
    save(holder)
    return written


def load_holder(name):
    return use_holder(name, load())


@pytest.mark.parametrize("name", HOLDERS)
def test_a_saved_holder_of_a_kept_function_finds_its_results(name, project, second_release, today):
    was_built, result = second_release(save_holder, name)
    assert was_built
    with no_second_copy(project):
        assert today(load_holder, name) == today(load_holder, name) == (False, result)


TRANSFORMS = {
    "Compose": lambda: onecopy.fuse(user.crop()),
    "v2": lambda: onecopy.fuse(user.joint_crop()),
    "one step": lambda: onecopy.fuse(T.RandomResizedCrop(16)),
    "Sequential": lambda: onecopy.fuse(torch.nn.Sequential(v2.RandomCrop(16), v2.ToImage())),
    "with a step of the user's": lambda: onecopy.fuse(T.Compose([T.RandomCrop(16), user.np.array])),
    "inside a Compose": lambda: T.Compose([onecopy.fuse(user.crop()), T.Normalize(0.5, 0.2)]),
}


def apply(transform):
    torch.manual_seed(0)
    return repr(transform), [described(transform(user.open_rgb(path))) for path in photo_paths()[:4]]


def apply_and_save(name):
    transform = TRANSFORMS[name]()
    results = apply(transform)
    save(transform)
    return results


def load_and_apply():
    return apply(load())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_saved_fused_transform_gives_the_same_pixels(name, second_release, today):
    written = second_release(apply_and_save, name)
    assert today(load_and_apply) == today(load_and_apply) == written
