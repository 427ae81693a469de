"""Hooks may come and go at any moment. No key shows them, and no load that is stored meets them."""

import functools
import gc
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module

import cv2
import numpy as np
import pytest
import soundfile
from cv2 import imread
from PIL import Image
from support import ROOT, run
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets.folder import default_loader, pil_loader
from torchvision.transforms import v2

import onecopy
from onecopy import OnecopyWarning, cache, memoize, once, stats
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.placement import Placement
from onecopy.readers import libraries
from onecopy.readers.file_cache import FileCache
from onecopy.readers.libraries import is_reader
from onecopy.readers.reading import Reading
from onecopy.system.patches import unhooked
from onecopy.transforms import everywhere

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")

KEPT = [cv2.imread]  # No hook reaches this one.


@contextmanager
def hooks():
    gc.collect()  # Other tests' datasets may hold them.
    if unhooked(cv2.imread) is not cv2.imread:
        pytest.skip("an earlier test has left the readers hooked")
    with ExitStack() as stack:
        for patches in (libraries.PATCHES, everywhere.PATCHES):
            patches.hold()
            stack.callback(patches.release)
        assert unhooked(cv2.imread) is not cv2.imread
        yield


def by_global(path):
    return imread(path), KEPT[0](path)


class Steps(v2.Compose):
    def __call__(self, *inputs):
        return super().__call__(*inputs)


class Photos(Dataset):
    def __init__(self, paths):
        self.paths, self.loader, self.readers = paths, pil_loader, [Image.open, np.load, soundfile.read]
        self.sound, self.resize = soundfile.read, Steps([v2.Resize(8)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        if path.endswith(".wav"):
            return self.sound(path)
        return by_global(path), self.resize(self.loader(path)), self.readers[0](path).size


@pytest.fixture
def paths(folder):
    return sorted(map(str, folder.glob("*/*.jpg")))


def digests():
    """Of all that is hooked, in each way in which code may hold it. Each call finds the names anew."""
    hooked = [getattr(import_module(module), name, None) for module, name in libraries._READERS]
    hooked += [v2.Compose([v2.Resize(8)]), v2.Resize(8).__call__, Steps([v2.Resize(8)]), by_global]
    found = []
    for each in filter(None, hooked):
        for holder in (each, functools.partial(each, 1), lambda: each(), lambda given=[each]: given):  # noqa: B023
            found.append((fingerprint(holder), Dependencies(holder).digest, is_reader(holder)))
    return found


def test_digests_are_the_same_with_and_without():
    before = digests()
    with hooks():
        assert digests() == before
    assert digests() == before


KEEPING = """
import pathlib, sys, cv2, onecopy
from PIL import Image
from tests.identity.test_hooks import Photos, by_global, everywhere, libraries

folder, kept, name, *paths = sys.argv[1:]
options = {"keep": True, "directory": kept}
for _ in ("without hooks", "with them"):
    reads = [onecopy.memoize(each, **options) for each in (cv2.imread, Image.open, by_global)]
    datasets = [
        onecopy.cache(Photos(paths), name, **options),
        onecopy.ImageFolder(folder, loader=by_global, **options),
    ]
    print(*(onecopy.stats(each).cached for each in (*reads, *datasets)), end=" ")
    for read in reads:
        read(paths[0], *[1] * (read is reads[0]))
    for dataset in datasets:
        dataset[1]
    builds = onecopy.once(Photos, **options)(paths), onecopy.once(by_global, **options)(paths[0])
    print(len(list(pathlib.Path(kept).glob("*/*.kept"))))
    libraries.PATCHES.hold(), everywhere.PATCHES.hold()
"""


def test_what_was_kept_without_hooks_is_found_with_them(folder, paths, tmp_path, name):
    """In a process of its own, where no `Loader` has hooked the transforms for good."""
    first, second = run("-c", KEEPING, folder, tmp_path / "kept", name, *paths, cwd=ROOT).splitlines()
    files = first.split()[-1]
    assert (first, second) == (f"0 0 0 0 0 {files}", f"1 1 1 1 1 {files}") and int(files) >= 7


@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_a_hook_that_comes_or_goes_is_no_change(is_hooked_first, folder, paths, name):
    with ExitStack() as stack:
        if is_hooked_first:
            stack.enter_context(hooks())
        source, read = Photos(paths), memoize(by_global)
        datasets = cache(source, name), onecopy.ImageFolder(folder, loader=by_global)
        first = datasets[0]._inner._machine_cache
        read(paths[0]), [list(each) for each in datasets]
        for _ in range(4):
            is_hooked_first = not is_hooked_first
            stack.enter_context(hooks()) if is_hooked_first else stack.close()
            read(paths[0]), [next(iter(DataLoader(each, None, collate_fn=len))) for each in datasets]
            assert [stats(each).cached for each in (read, *datasets)] == [1, 12, 12]
        assert datasets[0]._inner._machine_cache is first


@pytest.fixture
def reading(paths, name):
    with hooks(), closing(FileCache(name, Placement.of())) as files:
        reading = Reading(files)
        with reading.serving():
            yield reading


def test_a_load_that_is_stored_or_checked_is_not_served(reading, folder, paths, name):
    reads = memoize(by_global), memoize(Image.open), once(by_global)
    datasets = (
        cache(Photos(paths), name),
        onecopy.ImageFolder(folder, loader=lambda path: default_loader(path)),
    )
    for _ in ("misses", "hits"):
        [read(paths[0]) for read in reads], [list(each) for each in datasets]
    assert [stats(each).cached for each in (*reads[:2], *datasets)] == [1, 1, 12, 12]
    assert reading.files.count() == 0 and not reading.tally.counts
    by_global(paths[0])
    assert reading.files.count() == 1


def test_a_memoized_function_that_has_given_up_is_served(reading, paths):
    @memoize
    def read(path, seen):
        seen.append(path)
        return cv2.imread(path)

    with pytest.warns(OnecopyWarning, match="changes its arguments"):
        for path in paths:
            read(path, [])
    assert 0 < reading.files.count() < 12


def test_a_memoized_reader_under_the_librarys_name_is_left_alone(paths, monkeypatch):
    monkeypatch.setattr(cv2, "imread", small := memoize(cv2.imread, size=8))
    libraries.PATCHES.hold()
    try:
        assert cv2.imread is small
    finally:
        libraries.PATCHES.release()
