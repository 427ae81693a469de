"""Calls that memoize a function in a `project`, for the tests of keeping and of saving.

Each takes the placement by keyword, and returns the function with the arguments of its calls.
"""

import importlib
import os
from functools import partial
from pathlib import Path

import cv2
from torchvision import datasets

import onecopy
from support import user_code as user
from support.stored import COUNT, described, files_read, photo_paths


def call_all(function, calls):
    """Return how many results were cached, the files that the calls read, and their results."""
    cached = onecopy.stats(function).cached
    with files_read() as loaded:
        results = [described(function(*arguments)) for arguments in calls]
    return {"cached": cached, "loaded": loaded, "results": results}


def paths(*more, kind=str):
    return lambda: [(kind(path), *more) for path in photo_paths()]


def indices():
    return [(index,) for index in range(COUNT)]


def memoized(function, calls=None, **options):
    return made(lambda: function, calls, **options)


def made(make, calls=None, **options):
    return lambda **placement: (onecopy.memoize(make(), **options, **placement), (calls or paths())())


def decorated(find, calls=None):
    """These are always kept."""
    return lambda **_: (find(importlib.import_module("support.decorated")), (calls or paths())())


def with_environment():
    os.environ["PHOTO_SIDE"] = "11"
    return user.open_by_environment


def shared_reader():
    reader = user.Reader()
    reader.paths = onecopy.share(reader.paths)
    return reader.by_index


def through(step):
    return lambda path: step(user.open_rgb(path))


FUNCTIONS = {
    "OpenCV's": memoized(cv2.imread),
    "OpenCV's with a flag": memoized(cv2.imread, paths(cv2.IMREAD_GRAYSCALE)),
    "torchvision's": memoized(datasets.folder.default_loader),
    "pathlib's": memoized(Path.read_bytes, paths(kind=Path)),
    "plain": memoized(user.open_array),
    "version": memoized(user.open_array, version=("labels", 2), max_bytes="50MB"),
    "size": memoized(user.open_rgb, size=32),
    "jpeg": memoized(cv2.imread, size=48, store="jpeg"),
    "frozen draws": made(lambda: user.Noisy().__getitem__, indices, allow_random=True),
    "every kind of value": made(lambda: user.Mixed().__getitem__, indices),
    "reading a global and a file": memoized(user.open_with_offset),
    "reading the environment": made(with_environment),
    "importing a helper": memoized(user.open_with_late_import),
    "class as an argument": memoized(user.open_as, paths(user.Settings)),
    "object as an argument": memoized(user.open_as, paths(user.Settings(7))),
    "partial": memoized(partial(user.open_array, side=9)),
    "callable object": made(user.Reader),
    "method": made(lambda: user.Reader().by_path),
    "method of an index": made(lambda: user.Reader().by_index, indices),
    "calling a memoized function": made(lambda: partial(user.call, onecopy.memoize(user.open_small))),
    "decorated function": decorated(lambda module: module.read),
    "decorated method": decorated(lambda module: module.Mosaics().by_index, indices),
    "decorated static method": decorated(lambda module: module.Mosaics.static),
}

# Pickle cannot name a closure. It makes a list of a SharedList, which has another key in the release too.
UNSAVED_FUNCTIONS = {
    "method over a SharedList": made(shared_reader, indices),
    "closure": made(lambda: user.opener(9)),
    "calling a fused transform": made(lambda: through(onecopy.fuse(user.T.Resize(9)))),
}
