"""`onecopy.open` gives what Python's `open` would, and reads the storage once."""

import io
import multiprocessing
import os
import random
import shutil
import tarfile
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.opened import bytes_of, noise, take_downloads
from support.servers import Server, upload
from werkzeug.wrappers import Response

import onecopy
from onecopy import OnecopyWarning
from onecopy.errors import ArgumentError, MissingError, ReadOnlyError, StorageError, UnsupportedError
from onecopy.memory.segments.placement import Placement
from onecopy.readers.files import versions
from onecopy.readers.files.blocks import BLOCK_BYTES, block_store
from onecopy.storage.archives import zip as zips
from onecopy.system.mounts import Mount

DATA = noise(5 * BLOCK_BYTES + 1234)


def read(path, **options):
    with onecopy.open(path, **options) as file:
        return file.read()


def blocks():
    return block_store(Placement.of())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1 x.bin").write_bytes(DATA)
    return tmp_path / "a/1 x.bin"


@pytest.fixture(params=["disk", "network mount"])
def mount(request, monkeypatch):
    kind = "ext4" if request.param == "disk" else "nfs"
    monkeypatch.setattr(versions, "_mount_of", lambda _: Mount("/", "/", kind, []))


@pytest.fixture(params=["path", "tar", "zip", "large stored zip", "http", "http tar", "s3", "s3 zip"])
def place(request, path, tmp_path, monkeypatch, name):
    """Where `DATA` lies."""
    rest = "a/1 x.bin"
    if request.param == "large stored zip":
        monkeypatch.setattr(zips, "_MOST_CHECKED_BYTES", 0)
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            archive.write(path, rest)
        rest = f"data.zip/{rest}"
    elif (packing := request.param.split()[-1]) in ("tar", "zip"):
        rest = f"{os.path.basename(shutil.make_archive(tmp_path / 'data', packing, tmp_path, 'a'))}/{rest}"
    if request.param.startswith("http"):
        return f"{request.getfixturevalue('web').url}/{rest.replace(' ', '%20')}"
    if request.param.startswith("s3"):
        upload(request.getfixturevalue("s3").url, name, tmp_path)
        return f"s3://{name}/{rest}"
    return f"{tmp_path}/{rest}"


def compare_with_bytes(file, seed):
    rng, expected = random.Random(seed), io.BytesIO(DATA)
    for _ in range(150):
        if rng.random() < 0.4:
            offset, whence = rng.choice([(rng.randrange(len(DATA) + 9), 0), (-rng.randrange(99), 2), (7, 1)])
            assert file.seek(offset, whence) == expected.seek(offset, whence)
        count = rng.choice([0, 1, 100, 70_000, BLOCK_BYTES, 3 * BLOCK_BYTES, -1])
        method = rng.choice(["read", "read", "readline"])
        assert getattr(file, method)(count) == getattr(expected, method)(count)
        assert file.tell() == expected.tell()


def test_any_reads_and_seeks_give_the_files_bytes(place):
    for seed in range(2):
        with onecopy.open(place) as file:
            assert (file.name, file.mode, file.seekable(), file.writable()) == (place, "rb", True, False)
            compare_with_bytes(file, seed)
    with pytest.raises(ValueError, match="closed file"):
        file.read()


def test_a_full_cache_gives_the_same_bytes_and_keeps_its_limit(path, web):
    with pytest.warns(OnecopyWarning, match="max_bytes is reached"):
        compare_with_bytes(onecopy.open(f"{web.url}/a/1%20x.bin", max_bytes=600_000), 0)
    assert BLOCK_BYTES < blocks().nbytes <= 600_000


def test_a_stream_is_fetched_once_in_few_requests_and_a_slice_costs_a_block(tmp_path, web):
    (tmp_path / "long.bin").write_bytes(data := noise(40 * BLOCK_BYTES))
    with onecopy.open(f"{web.url}/long.bin") as file:
        file.seek(-100, os.SEEK_END)
        assert file.read() == data[-100:]
        assert bytes_of(take_downloads(web)) == BLOCK_BYTES
        file.seek(0)
        assert b"".join(iter(lambda: file.read(10_000), b"")) == data
    assert bytes_of(downloads := take_downloads(web)) == len(data) - BLOCK_BYTES and len(downloads) <= 4
    assert read(f"{web.url}/long.bin") == data and not take_downloads(web)


def test_readers_that_start_together_fetch_each_byte_once(path, web):
    web.delay = 0.05
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, [f"{web.url}/a/1%20x.bin"] * 4)) == {DATA}
    assert bytes_of(take_downloads(web)) == len(DATA)


def test_an_archive_and_its_members_are_held_once(path, tmp_path, web):
    size = os.path.getsize(shutil.make_archive(tmp_path / "data", "tar", tmp_path, "a"))
    assert read(f"{web.url}/data.tar/a/1%20x.bin") == DATA
    assert len(read(f"{web.url}/data.tar")) == size
    assert bytes_of(take_downloads(web)) == size and blocks().nbytes < 1.01 * size


def test_a_hit_does_not_open_the_file(path, mount, monkeypatch):
    read(path)
    (link := path.with_name("link")).symlink_to(path)
    monkeypatch.setattr(versions, "read_at", None)
    monkeypatch.chdir(path.parent)
    assert read(path.name) == read(link) == read(os.fsencode(path)) == read(f"file://{path}") == DATA


def test_blocks_that_were_given_back_are_read_again(path, mount):
    with onecopy.open(path) as file:
        file.read()
        blocks().log.give_back(lambda: 1 << 30)
        assert blocks().nbytes < BLOCK_BYTES
        file.seek(0)
        assert file.read() == DATA
    assert blocks().nbytes > len(DATA)


def test_a_rewritten_file_is_served_new_and_replaces_its_blocks(path, mount):
    read(path)
    times = os.stat(path)
    path.write_bytes(new := noise(len(DATA), 1))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert read(path) == new and blocks().nbytes < 1.01 * len(DATA)
    path.unlink()
    with pytest.raises(MissingError, match="1 x.bin"):
        read(path)


def test_a_rewritten_url_or_archive_is_served_new(path, tmp_path, web):
    for seed in range(2):
        path.write_bytes(data := noise(1000 + seed, seed))
        shutil.make_archive(tmp_path / "data", "tar", tmp_path, "a")
        assert read(f"{web.url}/a/1%20x.bin") == read(f"{web.url}/data.tar/a/1%20x.bin") == data
        assert read(tmp_path / "data.tar/a/1 x.bin") == data


def test_many_known_urls_cost_few_questions(path, web, monkeypatch):
    monkeypatch.setattr(versions, "_SECONDS_PER_QUESTION", 1e9)
    monkeypatch.setattr(versions, "_allowance", versions._Allowance())
    for _ in range(100):
        onecopy.open(f"{web.url}/a/1%20x.bin").close()
    assert len(web.requests) == 1 + versions._MOST_QUESTIONS
    monkeypatch.setattr(versions, "_start_of_rank", lambda _: (versions.boot_id(), 1 << 62))
    path.write_bytes(b"for a later job")
    assert read(f"{web.url}/a/1%20x.bin") == b"for a later job"


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("change", ["rewrite", "replace", "cut", "delete"])
def test_a_file_that_changes_while_it_is_open_raises(path, mount, change, is_cached):
    if is_cached:
        read(path)
    with onecopy.open(path) as file:
        assert file.read(10) == DATA[:10]
        if change in ("replace", "delete"):
            path.unlink()
        if change != "delete":
            path.write_bytes(noise(99 if change == "cut" else len(DATA), 1))
        with pytest.raises(StorageError, match="1 x.bin' has changed since it was opened. Open it again"):
            file.read()


def test_a_url_that_changes_while_it_is_open_raises(path, web):
    with onecopy.open(url := f"{web.url}/a/1%20x.bin") as file:
        file.read(10)
        path.write_bytes(new := noise(len(DATA), 1))
        with pytest.raises(StorageError, match="has changed since it was opened."):
            file.read()
    assert read(url) == new


@pytest.mark.parametrize("body", [lambda: DATA, lambda: iter([DATA])], ids=["sized", "chunked"])
def test_a_server_without_ranges_is_refused(body):
    server = Server(lambda *request: Response(body())(*request))
    with server, pytest.raises(StorageError, match="does not send parts of a file"):
        onecopy.open(f"{server.url}/a.bin").read(10)


def test_a_forked_child_has_a_position_of_its_own(place):
    with onecopy.open(place) as file:
        file.read(10)
        child = multiprocessing.Process(target=lambda: os._exit(file.read() != DATA[10:]))
        child.start()
        child.join()
        assert child.exitcode == 0 and file.read() == DATA[10:]


def test_libraries_read_from_it(tmp_path):
    import av
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq
    import soundfile

    values = np.arange(200_000, dtype=np.int16)
    (folder := tmp_path / "a").mkdir()
    with h5py.File(folder / "a.h5", "w") as out:
        out.create_dataset("x", data=values, chunks=(999,))
    soundfile.write(folder / "a.wav", values, 8000)
    pq.write_table(pa.table({"x": values}), folder / "a.parquet")
    np.save(folder / "a.npy", values)
    archive = shutil.make_archive(folder, "tar", folder)
    readers = {
        "a.h5": lambda file: h5py.File(file)["x"][:],
        "a.wav": lambda file: soundfile.read(file, dtype="int16")[0],
        "./a.wav": lambda file: np.hstack([frame.to_ndarray()[0] for frame in av.open(file).decode()]),
        "a.parquet": lambda file: pq.read_table(file)["x"].to_numpy(),
        "a.npy": np.load,
    }
    for name, reader in readers.items():
        for root in folder, archive:
            with onecopy.open(f"{root}/{name}") as file:
                assert np.array_equal(reader(file), values), (root, name)
    with onecopy.open(archive) as file, tarfile.open(fileobj=file) as members:
        assert members.extractfile("./a.wav").read() == (folder / "a.wav").read_bytes()


def test_files_that_claim_to_be_empty_are_read(tmp_path, web):
    (tmp_path / "empty.bin").touch()
    assert read(tmp_path / "empty.bin") == read(f"{web.url}/empty.bin") == b""
    assert read("/proc/self/comm")


def test_bad_input_is_named(path, tmp_path, web):
    for packing in "tar", "gztar":
        shutil.make_archive(tmp_path / "data", packing, tmp_path, "a")
    (tmp_path / "cut.tar").write_bytes((tmp_path / "data.tar").read_bytes()[:9000])
    os.mkfifo(tmp_path / "pipe")
    for arguments, kind, message in [
        ((path, "wb"), ReadOnlyError, "only reads"),
        ((path, "r"), ArgumentError, "TextIOWrapper"),
        ((3,), UnsupportedError, "a path or a URL"),
        (("a\0",), ArgumentError, "null"),
        (("",), MissingError, "does not exist"),
        ((tmp_path,), ArgumentError, "is a folder"),
        ((tmp_path / "pipe",), ArgumentError, "a pipe"),
        ((tmp_path / "data.tar/a/2.bin",), MissingError, "data.tar' has no file 'a/2.bin'"),
        ((tmp_path / "cut.tar/a/1 x.bin",), StorageError, "cut short"),
        ((tmp_path / "data.tar.gz/a/1 x.bin",), UnsupportedError, "compressed tar"),
        ((f"{web.url}/none.bin",), MissingError, "none.bin does not exist"),
        ((Path(f"{web.url}/a"),), MissingError, "give a URL as a str"),
    ]:
        with pytest.raises(kind, match=message):
            onecopy.open(*arguments)
    with pytest.raises(UnsupportedError, match="'encoding'"):
        onecopy.open(path, encoding="utf-8")
    assert path.read_bytes() == DATA


def test_credentials_reach_only_the_server(path, tmp_path, web):
    shutil.make_archive(tmp_path / "data", "tar", tmp_path, "a")
    root, query, shown = web.url.replace("://", "://me:hunter2@"), "?token=hunter2", []
    for rest in "a/1%20x.bin", "data.tar/a/1%20x.bin":
        with onecopy.open(f"{root}/{rest}{query}") as file:
            assert file.read() == DATA
            shown.append(repr(file))
    assert all(each["QUERY_STRING"] == query[1:] and "HTTP_AUTHORIZATION" in each for each in web.requests)
    read(f"{web.url}/data.tar", storage_options={"headers": {"X-Key": "hunter2"}})
    assert web.requests[-1]["HTTP_X_KEY"] == "hunter2"
    for rest in "none.bin", "data.tar/none.bin":
        with pytest.raises(MissingError) as caught:
            onecopy.open(f"{root}/{rest}{query}")
        shown += traceback.format_exception(caught.value)
    stored = [each for each in Path(os.environ["ONECOPY_DIR"]).rglob("*") if each.is_file()]
    assert "hunter2" not in "".join(shown)
    assert stored and not any(b"hunter2" in each.read_bytes() for each in stored)


def first_bytes(path):
    return read(path)[:100]


def test_a_load_whose_result_is_stored_adds_no_blocks_and_follows_its_archive(path, tmp_path):
    head = onecopy.memoize(first_bytes)
    for seed in range(2):
        path.write_bytes(data := noise(len(DATA), seed))
        shutil.make_archive(tmp_path / "data", "tar", tmp_path, "a")
        for _ in range(3):
            assert head(str(path)) == head(f"{tmp_path}/data.tar/a/1 x.bin") == data[:100]
    assert (onecopy.stats(head).cached, blocks().nbytes) == (2, 0)


class Slices:
    def __init__(self, url, is_random):
        self.url, self.is_random, self.file = url, is_random, None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.file = self.file or onecopy.open(self.url)
        self.file.seek(index * 100_000)
        return self.file.read(100), self.is_random and random.random()


@pytest.mark.filterwarnings("ignore::onecopy.OnecopyWarning")
@pytest.mark.parametrize("is_random", [False, True])
def test_cache_holds_either_the_samples_or_the_blocks(path, web, name, is_random):
    dataset = onecopy.cache(Slices(f"{web.url}/a/1%20x.bin", is_random), name)
    for _ in range(2):
        take_downloads(web)
        assert [dataset[index][0] for index in range(12)] == [DATA[at * 100_000 :][:100] for at in range(12)]
    assert len(take_downloads(web)) <= 1  # for the check of a hit
    assert (blocks().nbytes > BLOCK_BYTES) == is_random


def test_it_follows_the_placement_of_install(path, tmp_path, web):
    hooks = onecopy.install(directory=tmp_path / "elsewhere", quiet=True)
    try:
        read(f"{web.url}/a/1%20x.bin")
    finally:
        hooks.uninstall()
    assert block_store(Placement.of(directory=tmp_path / "elsewhere")).nbytes > len(DATA) > blocks().nbytes
