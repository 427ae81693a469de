"""What holds for every kind of storage."""

import multiprocessing
import pickle
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import upload, web_server

from onecopy.errors import MissingError
from onecopy.storage.base import MISSING
from onecopy.storage.roots import open_storage

# In torchvision's order, which is not that of the whole paths.
PATHS = ["a/1.jpg", "a/10.jpg", "a/z.JPG", "a/b/2.jpg", "a b/é 3.jpg", "a-b/4.jpg"]
KINDS = [
    "folder",
    "zip",
    "tar",
    "gztar",
    "bztar",
    "xztar",
    "s3",
    "s3 zip",
    "s3 tar",
    "http",
    "http zip",
    "chain",
]


def content(path):
    return random.Random(path).randbytes(700_000 if path == "a/1.jpg" else 300) * 2


@pytest.fixture(params=KINDS)
def storage(request, tmp_path):
    top = tmp_path / "top"
    for path in [*PATHS, "a/.hidden.jpg", "a/notes.txt"]:
        (top / "train" / path).parent.mkdir(parents=True, exist_ok=True)
        (top / "train" / path).write_bytes(content(path))
    kind, root = request.param, "train"
    if kind.endswith(("zip", "tar", "chain")):
        packing = "zip" if kind == "chain" else kind.split()[-1]
        packed = shutil.move(shutil.make_archive(str(tmp_path / "data"), packing, top), top)
        root = f"{packed.rpartition('/')[2]}/train"
    if kind.startswith("s3"):
        upload(request.getfixturevalue("s3").url, tmp_path.name.replace("_", "-"), top)
        yield open_storage(f"s3://{tmp_path.name.replace('_', '-')}/{root}")
    elif kind.startswith("http"):
        with web_server(top) as server:
            yield open_storage(f"{server.url}/{root}")
    else:
        yield open_storage(f"zip://train::{top}/data.zip" if kind == "chain" else top / root)


def read(storage, path, listed=None):
    with storage.sequential_access():
        data, info = storage.read(path, listed, drop_pages=True)
    return data.tobytes(), info


def test_listing_and_reading_give_the_unpacked_folder(storage):
    skipped = []
    assert storage.folders() == ["a", "a b", "a-b"]
    files = list(storage.list_files([*storage.folders(), "absent"], (".jpg",), skipped))
    assert [(folder, path) for folder, path, _ in files] == [(path.split("/")[0], path) for path in PATHS]
    assert skipped == [f"{storage.root}/a/.hidden.jpg"]
    for _, path, info in files:
        assert read(storage, path) == read(storage, storage.full_path(path), info) == (content(path), info)
    assert list(storage.stat_many([*PATHS, "a/absent.jpg"])) == [*(info for *_, info in files), MISSING]
    assert sorted(storage.read_order(PATHS)) == list(range(len(PATHS)))
    with pytest.raises(FileNotFoundError):
        read(storage, "a/absent.jpg")


def read_all(storage):
    with ThreadPoolExecutor(4) as pool:
        assert [data for data, _ in pool.map(read, [storage] * 6, PATHS)] == list(map(content, PATHS))


def test_threads_forks_and_pickles_read_the_same(storage):
    read_all(storage)
    child = multiprocessing.get_context("fork").Process(target=read_all, args=(storage,))
    child.start()
    read_all(pickle.loads(pickle.dumps(storage)))
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_root_that_is_no_folder_is_named(tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg 0\n")
    for name in ("absent", "absent.tar/train", "list.txt"):
        with pytest.raises(MissingError, match=name):
            open_storage(tmp_path / name)


def test_loops_of_links_are_skipped_and_other_links_followed(tmp_path):
    for name in ("root/a", "root/b", "other"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.jpg").touch()
    links = {"root/a/up": "..", "root/a/out": "../../other", "other/back": "../root/a", "root/self": "."}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    storage, skipped = open_storage(tmp_path / "root"), []
    paths = [path for _, path, _ in storage.list_files(storage.folders(), None, skipped)]
    assert paths == ["a/1.jpg", "a/out/1.jpg", "b/1.jpg"]
    assert skipped == [f"{tmp_path}/root/a/out/back", f"{tmp_path}/root/a/up"]
