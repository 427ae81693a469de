"""`keep`, `directory` and ONECOPY_DIR, through the public interface."""

import os
import shutil
import stat
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import support
from support.faults import Numbered, forked, mount, private_tmpfs
from torch.utils.data import ConcatDataset

import onecopy
from onecopy import OnecopyError, OnecopyWarning
from onecopy.memory.segments.header import HEADER_BYTES

BODY = 65536


@pytest.fixture
def place(tmp_path):
    return tmp_path / "new" / "caches"


def files(place):
    return sorted(place.glob("*/*"))


def run(place, source=None, **options):
    """Read a whole cache in a process that then ends, and return how many samples were not cached."""
    source = source or Numbered()

    def read():
        with closing(onecopy.cache(source, "train", directory=place, **{"keep": True, **options})) as dataset:
            source.loads = 0
            source.check(dataset)
            return source.loads

    return forked(read)


def keep_images(place, make=onecopy.ImageFolder, *arguments, **options):
    """Fill a kept image cache, and return how many images it held before."""
    with closing(make(*arguments, directory=place, keep=True, **options)) as dataset:
        before = onecopy.stats(dataset).cached
        onecopy.warm(dataset, progress=False)
    return before


def test_a_later_run_reads_no_source_with_or_without_keep(place):
    assert [run(place), run(place), run(place, keep=False), run(place)] == [64, 0, 0, 0]


def test_without_keep_the_file_goes_with_its_last_user(place):
    first, second = (onecopy.cache(Numbered(), "train", directory=place, version=1) for _ in range(2))
    first.close()
    assert len(files(place)) == 1
    second.close()
    assert not files(place)


def test_a_run_with_keep_keeps_the_cache_that_it_joins(place):
    with closing(onecopy.cache(Numbered(), "train", directory=place)):
        assert run(place) == 64
    assert run(place, keep=False) == 0


def test_keep_needs_no_directory():
    def runs():
        private_tmpfs("/dev/shm", "64m")
        return [run(None), run(None, keep=False)]

    assert forked(runs) == [64, 0]


def test_onecopy_dir_is_the_default_and_directory_overrides_it(place, tmp_path, monkeypatch):
    monkeypatch.setenv("ONECOPY_DIR", str(place))
    assert [run(None), run(None), run(tmp_path / "other")] == [64, 0, 64]
    assert len(files(place)) == len(files(tmp_path / "other")) == 1


def test_folders_and_files_are_private_whatever_the_umask(place):
    forked(lambda: (os.umask(0), run(place)))
    (file,) = files(place)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent, place, place.parent)]
    assert modes == [0o600, 0o700, 0o700, 0o700]


def test_a_later_run_opens_no_image(place, folder):
    keep_images(place, onecopy.ImageFolder, folder)
    expected = np.asarray(onecopy.ImageFolder(folder)[0][0])
    with closing(onecopy.ImageFolder(folder, directory=place)) as dataset:
        shutil.rmtree(folder)
        images = [np.asarray(image) for image, _ in dataset]
    assert len(images) == 12 and np.array_equal(images[0], expected)


def test_another_version_replaces_a_kept_cache(place):
    assert [run(place, version=1), run(place, version=2), run(place, version=2)] == [64, 64, 0]
    assert len(files(place)) == 1


def test_a_run_without_keep_replaces_nothing(place):
    assert [run(place, version=1), run(place, version=2, keep=False), run(place, version=1)] == [64, 64, 0]


def test_a_cache_in_use_is_not_replaced(place):
    run(place, version=1)
    with closing(onecopy.cache(Numbered(), "train", version=1, directory=place)):
        run(place, version=2)
    assert [run(place, version=1), run(place, version=2)] == [0, 0]


def test_splits_and_leaves_under_one_name_never_evict_each_other(place):
    splits = [Numbered(), Numbered(seed=1), Numbered(32)]
    assert [run(place, split) for split in splits * 2] == [64, 64, 32, 0, 0, 0]
    with closing(onecopy.cache(ConcatDataset(splits), "train", directory=place, keep=True)) as whole:
        assert onecopy.stats(whole).cached == 160


@pytest.mark.parametrize("file", ["class0/000.jpg", "class0/new.jpg"])
def test_a_changed_file_is_the_only_one_missing_from_the_kept_cache(place, folder, file):
    keep_images(place, onecopy.ImageFolder, folder, size=16)
    keep_images(place, onecopy.ImageFolder, folder, size=24)
    before = set(files(place))
    support.photo(99).save(folder / file)
    assert keep_images(place, onecopy.ImageFolder, folder, size=16) == len(list(folder.glob("*/*"))) - 1
    assert len(before) == 2 and set(files(place)) == before


def test_splits_of_one_image_root_never_evict_each_other(place, folder):
    rows = [(str(path.relative_to(folder)), 0) for path in sorted(folder.glob("*/*"))]

    def keep_splits():
        return [
            keep_images(place, onecopy.ImageFolder, folder),
            keep_images(place, onecopy.ImageFolder, folder, is_valid_file=lambda path: path[-6:] < "06"),
            keep_images(place, onecopy.ImageList, rows[:5], folder),
            keep_images(place, onecopy.ImageList, rows[5:], folder),
        ]

    assert [keep_splits(), keep_splits()] == [[0, 6, 5, 7], [12, 6, 5, 7]]


def test_two_roots_whose_files_have_equal_names_sizes_and_times_are_two_caches(tmp_path):
    for seed in range(2):
        (tmp_path / f"{seed}/class").mkdir(parents=True)
        support.photo(seed).save(file := tmp_path / f"{seed}/class/a.bmp")
        os.utime(file, (0, 0))
    for make in (onecopy.ImageFolder, lambda root: onecopy.ImageList([("class/a.bmp", 0)], root)):
        for seed, dataset in enumerate([make(tmp_path / "0"), make(tmp_path / "1")]):
            assert np.array_equal(dataset[0][0], support.photo(seed))


def test_a_changed_file_list_replaces_the_kept_one(place, tmp_path):
    for text, label in ("a.jpg 1\n", 1), ("a.jpg 22\n", 22):
        (tmp_path / "list.txt").write_text(text)
        assert forked(read_list, tmp_path / "list.txt", place) == ([("a.jpg", label)], 0)
    assert len(files(place)) == 1


def test_a_build_that_raises_leaves_no_kept_file(place):
    with pytest.raises(ValueError, match="invalid literal"):
        onecopy.once(keep=True, directory=place)(int)("seven")
    assert not files(place)


def read_list(path, place):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return list(onecopy.read_file_list(path, keep=True, directory=place)), len(caught)


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 0x10
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "offset"), [(flip, BODY + 1), (flip, HEADER_BYTES), (os.truncate, BODY + 1)]
)
def test_a_damaged_shared_value_is_built_anew(place, tmp_path, damage, offset):
    (tmp_path / "list.txt").write_text("a.jpg 1\n")
    forked(read_list, tmp_path / "list.txt", place)
    damage(*files(place), offset)
    assert forked(read_list, tmp_path / "list.txt", place) == ([("a.jpg", 1)], 1)


@pytest.mark.parametrize(
    ("damage", "offset", "warning", "lost"),
    [
        (os.truncate, 0, "cut short", 64),
        (os.truncate, HEADER_BYTES + 8, "cut short", 64),
        (os.truncate, BODY + 12_000, "cut short", 63),
        (flip, 0, "damaged header", 64),
        (flip, 300, "damaged header", 64),
        (flip, HEADER_BYTES + 7, "damaged index", 1),
        (flip, HEADER_BYTES + 4, "damaged", 1),
        (flip, BODY, "damaged record", 1),
        (flip, BODY + 500, "damaged record", 1),
    ],
)
def test_damage_is_reported_and_only_what_is_lost_is_loaded_again(place, damage, offset, warning, lost):
    source = Numbered()
    run(place)
    damage(*files(place), offset)
    with pytest.warns(OnecopyWarning, match=warning):
        dataset = onecopy.cache(source, "train", directory=place, keep=True)
        source.loads = 0
        source.check(dataset)
    dataset.close()
    assert (source.loads, run(place)) == (lost, 0)


def test_a_newer_format_is_refused_and_left_alone(place):
    run(place)
    (file,) = files(place)
    flip(file, 8)
    before = file.read_bytes()
    with pytest.raises(OnecopyError, match="format version 19.*Upgrade"):
        onecopy.cache(Numbered(), "train", directory=place, keep=True)
    assert file.read_bytes() == before


@pytest.mark.parametrize("used_before", [False, True])
def test_a_read_only_directory_is_refused_by_name(tmp_path, used_before):
    def attempt():
        private_tmpfs(tmp_path, "8m")
        if used_before:
            run(tmp_path)
        mount("tmpfs", tmp_path, flags=0x21)  # MS_REMOUNT | MS_RDONLY
        with pytest.raises(OnecopyError, match=f"{tmp_path}.*Read-only.*ONECOPY_DIR"):
            onecopy.cache(Numbered(), "train", directory=tmp_path)

    forked(attempt)


@pytest.mark.parametrize("directory", [__file__, 7, "a\0b"])
def test_what_cannot_be_a_directory_is_refused(directory):
    with pytest.raises(OnecopyError, match="directory"):
        onecopy.cache(Numbered(), "train", directory=directory)


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.sshfs"])
def test_a_network_file_system_is_refused_by_name(tmp_path, kind):
    def attempt():
        private_tmpfs("/proc", "1m")
        Path("/proc/self").mkdir()
        Path("/proc/self/mountinfo").write_text(f"9 1 0:50 / {tmp_path} rw - {kind} server:/home rw\n")
        with pytest.raises(OnecopyError, match=f"network file system \\({kind}\\)"):
            onecopy.cache(Numbered(), "train", directory=tmp_path / "caches")

    forked(attempt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", ["", "del rows", "del rows; worker.terminate()"])
def test_a_worker_that_outlives_its_parents_handle_leaves_no_file(place, monkeypatch, ending):
    monkeypatch.setenv("ONECOPY_DIR", str(place))
    script = f"""
import multiprocessing, os, signal, numpy, onecopy
rows = onecopy.share(numpy.zeros(10**6))
worker = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
worker.start()
print(len(os.listdir(next(os.scandir({str(place)!r})))))
{ending}
"""
    assert support.run("-c", script) == "1\n"
    assert not files(place)
