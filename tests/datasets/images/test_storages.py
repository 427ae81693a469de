"""Archives and URLs as the roots of image datasets."""

import os
import pickle
import shutil
import tarfile
import time
import traceback
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import make_folder, photo, start
from support.servers import upload, web_server
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1

from onecopy import ImageFolder, ImageList, Loader, OnecopyWarning, SampleError, stats, warm
from onecopy.datasets.images import early_fill
from onecopy.errors import MissingError, StorageError
from onecopy.storage.archives.tar import Tar
from onecopy.storage.protocols import patience

STEPS = v1.Compose([v1.CenterCrop(32), v1.PILToTensor()])


def pack(folder, packing):
    """Return the root of a folder's copy in an archive."""
    return shutil.make_archive(str(folder.parent / "data"), packing, folder.parent, folder.name) + "/photos"


def rows_of(folder):
    return [(os.path.relpath(path, folder), label) for path, label in datasets.ImageFolder(folder).samples]


@pytest.fixture
def bucket(s3, folder, name):
    upload(s3.url, name, folder.parent)
    return f"s3://{name}/photos"


@pytest.fixture(params=["zip", "tar", "s3", "s3 tar", "http", "http zip"])
def root(request, folder, name):
    (folder / "class1/deep er").mkdir()
    photo(20).save(folder / "class1/deep er/é.png")
    kind, _, packing = request.param.rpartition(" ")
    kind, packing = (packing, "") if packing in ("s3", "http") else (kind, packing)
    below = os.path.relpath(pack(folder, packing) if packing else folder, folder.parent)
    if kind == "s3":
        upload(request.getfixturevalue("s3").url, name, folder.parent)
        yield f"s3://{name}/{below}"
    elif kind == "http":
        with web_server(folder.parent) as server:
            yield f"{server.url}/{below}"
    else:
        yield str(folder.parent / below)


def test_order_classes_and_pixels_are_the_unpacked_folders(root, folder):
    ours, theirs = ImageFolder(root, size=40), datasets.ImageFolder(folder, v1.Resize(40))
    assert (ours.classes, ours.targets) == (theirs.classes, theirs.targets)
    assert ours.samples == [(f"{root}/{path}", label) for path, label in rows_of(folder)]
    assert ours[4] == theirs[4] and warm(ours, progress=False).cached == 13
    assert list(ours) == list(theirs) == list(pickle.loads(pickle.dumps(ours)))
    for rows in (rows_of(folder), ours.samples, [(f"/{path}", label) for path, label in rows_of(folder)]):
        listed = ImageList(rows, root, size=40)
        assert stats(listed).cached == 13 and list(listed) == list(theirs)
    ours.samples.reverse()
    assert ours[0] == theirs[12] and ours.loader(ours.samples[1][0]) == theirs[11][0]


def test_threads_and_forked_workers_fill_it(root, folder):
    ((expected, _),) = DataLoader(datasets.ImageFolder(folder, STEPS), 13)
    for make, dataset in (
        (Loader, ImageFolder(root, STEPS)),
        (DataLoader, ImageList(rows_of(folder), root, STEPS, store="pixels")),
    ):
        assert torch.equal(torch.cat([images for images, _ in make(dataset, 4, num_workers=2)]), expected)
        assert stats(dataset).cached == 13


def test_spawned_workers_read_an_archive(folder):
    dataset = ImageFolder(pack(folder, "zip"), STEPS)
    ((images, _),) = DataLoader(dataset, 12, num_workers=1, multiprocessing_context="spawn")
    assert stats(dataset).cached == 12 and torch.equal(images[5], datasets.ImageFolder(folder, STEPS)[5][0])


@pytest.mark.parametrize("on_error", ["raise", "substitute"])
def test_a_compressed_tar_can_only_be_warmed(folder, on_error):
    dataset = ImageFolder(pack(folder, "gztar"), STEPS, on_error=on_error)
    for read in (lambda: dataset[0], lambda: list(Loader(dataset, 4, num_workers=2))):
        with pytest.raises(StorageError, match="can only be warmed.*onecopy.warm"):
            read()
    assert warm(dataset, progress=False).cached == 12
    for (image, _), (expected, _) in zip(dataset, datasets.ImageFolder(folder, STEPS), strict=True):
        assert torch.equal(image, expected)


def test_warm_reads_an_archive_from_front_to_back(folder, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "x.tar", "w") as archive:
        for path in sorted(folder.glob("*/*"), key=lambda path: path.name, reverse=True):
            archive.add(path, str(path.relative_to(folder)))
    dataset, offsets, preadv = ImageFolder(tmp_path / "x.tar"), [], os.preadv

    def read(fd, to, offset):
        if os.path.samefile(fd, tmp_path / "x.tar"):
            offsets.append(offset)
        return preadv(fd, to, offset)

    monkeypatch.setattr(os, "preadv", read)
    warm(dataset, workers=1, progress=False)
    assert len(offsets) == 12 and offsets == sorted(offsets)


def test_a_zip_that_gains_a_member_costs_that_member(folder, tmp_path):
    root = pack(folder, "zip")
    first = ImageFolder(root)
    list(first)
    with zipfile.ZipFile(tmp_path / "data.zip", "a") as archive:
        archive.write(folder / "class0/000.jpg", "photos/class2/new.jpg")
    assert (stats(ImageFolder(root)).cached, len(ImageFolder(root))) == (12, 13)


def test_a_broken_member_is_named_or_substituted(folder):
    (folder / "class0/003.jpg").write_text("no image")
    root = pack(folder, "zip")
    with pytest.raises(SampleError, match=r"data\.zip/photos/class0/003\.jpg"):
        ImageFolder(root)[1]
    with pytest.warns(OnecopyWarning, match="003.jpg"):
        assert warm(ImageFolder(root, on_error="substitute"), progress=False).failed == 1


def test_a_filter_and_a_subclass_work_in_an_archive(folder):
    class Two(ImageFolder):
        def find_classes(self, directory):
            classes = super().find_classes(directory)[0][:2]
            return classes, {name: number for number, name in enumerate(classes)}

    dataset = Two(Path(pack(folder, "tar")), is_valid_file=lambda path: "000" not in path)
    assert list(dataset) == list(datasets.ImageFolder(folder))[1:8]


def test_warm_has_many_requests_in_flight_and_one_for_each_file(s3, tmp_path, name):
    upload(s3.url, name, make_folder(tmp_path / "many", 2, 24, 8, 8, ragged=False))
    dataset = ImageFolder(f"s3://{name}")
    s3.requests.clear()
    s3.delay = 0.3
    assert warm(dataset, progress=False).cached == len(s3.requests) == 48
    assert s3.most_in_flight >= 16


def test_an_object_that_is_replaced_is_read_again(s3, bucket, folder, name):
    first = ImageFolder(bucket)
    list(first)
    photo(99).save(folder / "class0/003.jpg")
    upload(s3.url, name, folder.parent)
    for later in (ImageFolder(bucket), ImageList(rows_of(folder), bucket)):
        assert stats(later).cached == 11
    assert later[1] == datasets.ImageFolder(folder)[1]


def test_ranks_that_construct_together_list_a_tar_once(folder):
    code = """
        import sys, onecopy
        from onecopy.storage.archives.tar import Tar
        listed, members = [], Tar._list_members
        Tar._list_members = staticmethod(lambda file: listed.append(1) or members(file))
        dataset = onecopy.ImageFolder(sys.argv[1])
        print(len(listed), flush=True), sys.stdin.read()
    """
    root = pack(folder, "tar")
    with start(code, root) as first, start(code, root) as second:
        assert sorted(rank.stdout.readline() for rank in (first, second)) == ["0\n", "1\n"]


def test_rows_that_are_urls_need_no_root(bucket, folder, tmp_path):
    expected = list(datasets.ImageFolder(folder))
    with web_server(folder) as server:
        for base in (bucket, server.url):
            (tmp_path / "list.csv").write_text("".join(f"{base}/{p},{y}\n" for p, y in rows_of(folder)))
            dataset = ImageList(tmp_path / "list.csv")
            assert warm(dataset, progress=False).cached == 12 and list(dataset) == expected
        with pytest.raises(MissingError, match=f"{server.url}/absent.jpg'.*Check the URLs"):
            ImageList([f"{server.url}/absent.jpg"])


def test_a_server_that_stops_in_mid_fill_is_an_error_even_with_substitutes(s3, bucket, monkeypatch):
    dataset = ImageFolder(bucket, on_error="substitute")
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.2)
    s3.answering.clear()
    for read in (lambda: dataset[0], lambda: warm(dataset, progress=False)):
        with pytest.raises(StorageError, match="has not answered"):
            read()


@pytest.mark.parametrize("kind", ["folder", "list", "rows", "archive"])
def test_credentials_reach_no_name_message_or_file(folder, tmp_path, kind):
    (folder / "class0/003.jpg").write_text("no image")
    pack(folder, "zip")
    kept = {"keep": True, "directory": tmp_path / "kept"}
    with web_server(tmp_path) as server:
        url = server.url.replace("//", "//me:" + "hunter2@")
        if kind == "list":
            dataset = ImageList(rows_of(folder), f"{url}/photos", **kept)
        elif kind == "rows":
            dataset = ImageList([f"{url}/photos/{path}?sig=hunter2" for path, _ in rows_of(folder)], **kept)
        else:
            dataset = ImageFolder(f"{url}/photos" if kind == "folder" else f"{url}/data.zip/photos", **kept)
        assert dataset[0][0].size == (80, 60)
        with pytest.raises(SampleError, match="003.jpg") as caught:
            dataset[1]
    shown = [repr(dataset), Loader(dataset).explain(), *traceback.format_exception(caught.value)]
    assert "hunter2" not in "".join(shown)
    files = [path for path in kept["directory"].rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)
    assert kind == "rows" or b"hunter2" not in pickle.dumps(dataset)


@pytest.mark.parametrize(
    ("options", "is_early"),
    [({}, True), ({"size": 8}, False), ({"max_bytes": 10_000}, False), ({"is_valid_file": bool}, False)],
)
@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_large_tar_is_cached_while_it_is_listed_if_all_of_it_fits(folder, monkeypatch, options, is_early):
    def slowly(file, members=Tar._list_members):
        yield from members(file)
        time.sleep(0.5)

    monkeypatch.setattr(Tar, "_list_members", staticmethod(slowly))
    monkeypatch.setattr(early_fill, "LEAST_ARCHIVE_BYTES", 0)
    dataset = ImageFolder(pack(folder, "tar"), **options)
    assert (stats(dataset).cached > 0) == is_early
    assert list(dataset) == list(datasets.ImageFolder(folder, v1.Resize(8) if "size" in options else None))


def test_an_archive_whose_classes_lie_one_level_down_names_that_root(folder):
    archive = os.path.dirname(pack(folder, "zip"))
    with pytest.warns(OnecopyWarning, match=r"are \['photos'\].*pass '.*data.zip/photos' as the root"):
        assert len(ImageFolder(archive)) == 12


@pytest.mark.parametrize("packing", ["zip", "tar"])
def test_a_job_on_the_old_archive_gives_none_of_its_images_to_a_list_of_the_new(folder, packing):
    old = ImageList(rows_of(folder), pack(folder, packing))
    first = list(old)
    photo(99).save(folder / "class0/003.jpg")
    os.unlink(folder.parent / f"data.{packing}")
    new = ImageList(rows_of(folder), pack(folder, packing))
    assert list(old) == first and list(new) == list(datasets.ImageFolder(folder))


def test_two_dots_after_a_link_lead_where_the_system_says(tmp_path):
    for place, height in ((tmp_path, 30), (tmp_path / "real", 60)):
        pack(make_folder(place / "photos", height=height), "tar")
        (place / "list.txt").write_text(f"class0/000.jpg {height}\n")
    (tmp_path / "real/code").mkdir()
    (tmp_path / "code").symlink_to("real/code")
    for root in ("photos", "data.tar/photos"):
        image, label = ImageList(tmp_path / "code/../list.txt", tmp_path / "code/.." / root)[0]
        assert image.height == label == 60


def test_the_paths_that_find_prints_lead_into_a_bucket(bucket, folder):
    rows = [(f"./{path}", label) for path, label in rows_of(folder)]
    assert list(ImageList(rows, bucket)) == list(datasets.ImageFolder(folder))


@pytest.mark.parametrize("in_file", [False, True])
def test_credentials_in_a_later_row_reach_no_file(folder, tmp_path, in_file):
    with web_server(folder) as server:
        rows = [(f"{server.url}/{path}" + "?sig=hunter2" * label, label) for path, label in rows_of(folder)]
        (tmp_path / "list.csv").write_text("".join(f"{path},{label}\n" for path, label in rows))
        dataset = ImageList(tmp_path / "list.csv" if in_file else iter(rows), directory=tmp_path / "kept")
        assert dataset.samples == rows and list(dataset) == list(datasets.ImageFolder(folder))
    files = [path for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)


@pytest.mark.parametrize(("make", "advice"), [(ImageFolder, "as a str"), (ImageList, "Download it")])
def test_a_url_that_is_taken_for_a_path_is_not_shown(make, advice):
    with pytest.raises(MissingError, match=advice) as caught:
        make(Path("s3://me:" + "hunter2@bucket/train"))
    assert "hunter2" not in str(caught.value)


def test_a_key_may_hold_two_colons(s3, folder, name):
    photo(50).save(folder / "class0" / "x::y.jpg")
    upload(s3.url, name, folder)
    assert list(ImageFolder(f"s3://{name}")) == list(datasets.ImageFolder(folder))


def by_path(path):
    """Like many loaders, it wants a real file, and reads a meaning into the path."""
    assert path.endswith((".jpg", ".png"))
    return Path(path).parent.name, Path(path).name, Path(path).read_bytes()


def test_a_loader_of_ones_own_gets_a_path_wherever_the_files_lie(root, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(copies := tmp_path / "copies"))
    copies.mkdir()
    dataset, expected = ImageFolder(root, loader=by_path), list(datasets.ImageFolder(folder, loader=by_path))
    assert dataset[3] == expected[3]
    assert warm(dataset, workers=2, progress=False).cached == len(expected)
    assert list(dataset) == expected
    assert not list(copies.glob("onecopy-*"))


def test_a_loader_of_ones_own_warms_a_compressed_tar(folder):
    dataset = ImageFolder(pack(folder, "gztar"), loader=by_path, on_error="substitute")
    with pytest.raises(StorageError, match="can only be warmed"):
        dataset[0]
    assert warm(dataset, progress=False).cached == 12
    assert list(dataset) == list(datasets.ImageFolder(folder, loader=by_path))


def test_a_librarys_reader_gets_a_copy_of_a_url_and_follows_its_changes(folder):
    with web_server(folder) as server:
        rows = [(f"{server.url}/{path}", label) for path, label in rows_of(folder)]
        first = ImageList(rows, loader=Image.open)
        assert first[0][0].size == Image.open(folder / "class0/000.jpg").size
        photo(0, 20, 30).save(folder / "class0/000.jpg")
        assert ImageList(rows, loader=Image.open)[0][0].size == (30, 20)
        assert ImageList(rows, loader=str.lower)[0][0] == rows[0][0]


def test_a_kept_loaders_results_follow_a_zip(folder, tmp_path):
    options = {"loader": by_path, "keep": True, "directory": tmp_path / "kept"}
    list(first := ImageFolder(pack(folder, "zip"), **options))
    first.close()
    photo(99).save(folder / "class0/000.jpg")
    second = ImageFolder(pack(folder, "zip"), **options)
    assert stats(second).cached == 11 and second[0][0] == by_path(str(folder / "class0/000.jpg"))
