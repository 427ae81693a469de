"""What the second release kept of an image dataset, the same call finds whole."""

import gzip
import os
import runpy
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from support import make_folder, photo, release
from support import user_code as user
from support.cached_datasets import IMAGES, ROOT, assert_found_whole, use
from support.stored import COUNT, KEEP, described, files_read, no_second_copy, samples_of
from torchvision import datasets, transforms

import onecopy


def use_images(name):
    return use(IMAGES[name], **KEEP)


@pytest.mark.parametrize("name", IMAGES)
def test_the_same_call_finds_every_image(name, project, second_release, today):
    written = second_release(use_images, name)
    with no_second_copy(project):
        for _ in range(2):  # The first run may move the data.
            found = today(use_images, name)
            assert_found_whole(found, written)
            assert "loader" in name or not found["probed"]


def use_folder(options):
    return use(onecopy.ImageFolder, ROOT, **options, **KEEP)


def stock_samples(size=None, loader=user.open_rgb):
    return samples_of(datasets.ImageFolder(ROOT, size and transforms.Resize(size), loader=loader))


@pytest.mark.parametrize("options", [{}, {"size": 32}, {"size": 32, "loader": user.open_gray}])
def test_kept_images_are_torchvisions(options, second_release, today):
    second_release(use_folder, options)
    expected = today(stock_samples, *options.values())
    assert_found_whole(today(use_folder, options), {"samples": expected})


def read_some(options):
    dataset = onecopy.ImageFolder(ROOT, **options, **KEEP)
    for index in range(0, COUNT, 3):
        dataset[index]


@pytest.mark.parametrize("options", [{"size": 32}, {"size": 32, "loader": user.open_gray}])
def test_a_part_that_was_kept_is_completed(options, second_release, today):
    second_release(read_some, options)
    found = today(use_folder, options)
    assert found["missing"] == len(found["loaded"]) == COUNT - COUNT // 3
    assert found["samples"] == today(stock_samples, *options.values())
    assert_found_whole(today(use_folder, options), found)


@pytest.mark.parametrize("options", [{"size": 32}, {"size": 32, "loader": user.open_gray}])
def test_only_a_file_that_has_changed_is_read_again(options, project, second_release, today):
    second_release(use_folder, options)
    photo(99).save(project / ROOT / "class0/003.jpg")  # No probe meets it.
    found = today(use_folder, options)
    assert found["loaded"] == {"003.jpg"}
    assert found["samples"] == today(stock_samples, *options.values())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"size": 32}, {"size": 33}),
        ({"size": 32}, {"size": 32, "version": 2}),
        ({"size": 32}, {"size": 32, "interpolation": "bicubic"}),
        ({"size": 32, "store": "jpeg"}, {"size": 32}),
        ({"loader": user.open_gray}, {"loader": user.open_small}),
        ({"loader": user.open_gray}, {"loader": user.open_gray, "version": 2}),
    ],
)
def test_another_call_is_not_served_the_kept_images(before, after, second_release, today):
    second_release(use_folder, before)
    found = today(use_folder, after)
    assert found["missing"] == len(found["loaded"]) == COUNT


@pytest.mark.parametrize("name", ["tar", "tar with gzip", "folder in a tar"])
def test_a_tar_is_not_listed_again(name, project, second_release, today):
    written = second_release(use_images, name)
    for path in project.glob("data/*.tar*"):  # Only the kept index knows their members after this.
        status = path.stat()
        path.write_bytes(path.read_bytes()[:512].ljust(status.st_size, b"\xff"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_found_whole(today(use_images, name), written)


def classes_of(archive):
    return onecopy.ImageFolder(archive, **KEEP).classes


def tar_of(project, name):
    with tarfile.open(project / "part.tar", "w") as archive:
        archive.add(project / ROOT / name, name)
    return (project / "part.tar").read_bytes()


JOINS = {
    "plain": lambda first, second: first + second,
    "compressed, then joined": lambda first, second: gzip.compress(first) + gzip.compress(second),
    "joined, then compressed": lambda first, second: gzip.compress(first + second),
}


@pytest.mark.parametrize("join", JOINS)
def test_an_index_of_only_the_first_of_two_tars_is_replaced_once(join, project, second_release, today):
    (project / "x.tar").write_bytes(JOINS[join](tar_of(project, "class0"), tar_of(project, "class1")))
    assert second_release(classes_of, "x.tar") == ["class0"]
    assert today(classes_of, "x.tar") == ["class0", "class1"]
    kept = {(path.name, path.stat().st_ino) for path in project.rglob("*.kept")}
    assert today(classes_of, "x.tar") == ["class0", "class1"]
    assert {(path.name, path.stat().st_ino) for path in project.rglob("*.kept")} == kept
    assert sum(b"(index)" in path.read_bytes()[:4096] for path in project.rglob("*.kept")) == 1


def test_such_an_index_does_not_hide_that_the_second_tar_is_cut(project, second_release, today):
    (project / "x.tar").write_bytes(
        gzip.compress(tar_of(project, "class0") + tar_of(project, "class1")[:2560])
    )
    assert second_release(classes_of, "x.tar") == ["class0"]
    with pytest.raises(Exception, match="cut short"):
        today(classes_of, "x.tar")


def read_crops(options):
    steps = transforms.Compose([transforms.RandomCrop(40), transforms.PILToTensor()])
    dataset = onecopy.ImageFolder("data/large", steps, **options, **KEEP)
    with files_read() as loaded:
        onecopy.warm(dataset, progress=False)
        torch.manual_seed(0)
        batches = described(list(onecopy.Loader(dataset, 3, num_workers=0)))
    return batches, len(loaded)


@pytest.mark.skipif(not release.can_match_todays_extension(), reason="only the C extension indexes a JPEG")
@pytest.mark.parametrize("options", [{}, {"size": 300, "store": "jpeg"}])
def test_the_loader_crops_jpegs_by_their_kept_index(options, project, second_release, today):
    make_folder(project / "data/large", each=2, height=400, width=500)
    batches, loaded = second_release(read_crops, options)
    assert loaded == sum(path.read_bytes().count(b"\0onecopy") for path in project.rglob("*.kept")) == 6
    assert today(read_crops, options) == (batches, 0)


def command(*arguments):
    sys.argv[1:] = arguments
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("onecopy", run_name="__main__")
    assert not ended.value.code
    return list(Path("kept").rglob("*.kept"))


def test_the_commands_share_a_cache_with_the_release(second_release, today):
    assert second_release(command, "warm", ROOT, "--size", "32", "--directory", "kept")
    assert_found_whole(today(use_folder, {"size": 32}), {"samples": today(stock_samples, 32)})


def test_rm_removes_what_the_release_kept(project, second_release, today):
    second_release(use_folder, {})
    assert today(command, "rm", str(project / ROOT), "--directory", "kept") == []
