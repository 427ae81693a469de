import gzip
import io
import multiprocessing
import os
import random
import struct
import subprocess
import tarfile
import zipfile
import zlib

import pytest

from onecopy.errors import MissingError, OnecopyWarning, StorageError, UnsupportedError
from onecopy.memory.segments.placement import Placement
from onecopy.storage.archives import tar
from onecopy.storage.archives.tar_headers import FILE, walk
from onecopy.storage.roots import open_storage

DATA = random.Random(0).randbytes(3000)


def pack(path, members, **options):
    """Write (name, bytes) pairs to a zip or a tar. Text in place of the bytes is a link's target."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", **options) as archive:
            for name, data in members:
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o120777 if isinstance(data, str) else 0o100644) << 16
                archive.writestr(entry, data, archive.compression)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w", **options) as archive:
            for name, data in members:
                entry = tarfile.TarInfo(name)
                if isinstance(data, str):
                    entry.type, entry.linkname = tarfile.SYMTYPE, data
                    archive.addfile(entry)
                else:
                    entry.size = len(data)
                    archive.addfile(entry, io.BytesIO(data))
    return path


def paths(storage):
    return [path for _, path, _ in storage.list_files(storage.folders(), None, [])]


def read(storage, path):
    return storage.read(path)[0].tobytes()


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_zip_member_is_whole_or_refused(tmp_path, method):
    members = [("a/" + "long" * 200, DATA * 3), ("a/empty", b"")]
    path = pack(tmp_path / "x.zip", members, compression=method)
    assert [read(open_storage(path), name) for name, _ in members] == [DATA * 3, b""]
    packed = bytearray(path.read_bytes())
    packed[2000] ^= 1
    (tmp_path / "flipped.zip").write_bytes(packed)
    with pytest.raises(OSError):
        read(open_storage(tmp_path / "flipped.zip"), members[0][0])


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_has_long_names_and_a_leading_dot(tmp_path, form):
    name = "a/" + "é" * 200
    storage = open_storage(pack(tmp_path / "x.tar", [(f"./{name}", DATA)], format=form))
    assert paths(storage) == [name] and read(storage, name) == DATA


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tgz"])
def test_an_archive_that_is_cut_anywhere_is_refused(tmp_path, suffix):
    whole = pack(tmp_path / f"x{suffix}", [(f"a/{n}", DATA[n:]) for n in range(3)]).read_bytes()
    ends = [0, 100, 512, 2000, 3584, 3700, 3 * 3584] if suffix == ".tar" else [1, 100, 2000, len(whole) - 3]
    for end in ends:
        (tmp_path / f"{end}{suffix}").write_bytes(whole[:end])
        with pytest.raises(StorageError, match=f"{end}{suffix}.* cut short or damaged"):
            open_storage(tmp_path / f"{end}{suffix}")


def test_a_damaged_header_does_not_end_a_tar_early(tmp_path):
    packed = bytearray(pack(tmp_path / "x.tar", [("a/1", DATA), ("a/2", DATA)]).read_bytes())
    packed[3584] ^= 1
    (tmp_path / "x.tar").write_bytes(packed)
    with pytest.raises(StorageError, match="damaged"):
        open_storage(tmp_path / "x.tar")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_odd_members_are_skipped_with_a_warning(tmp_path, suffix):
    odd = [("a/link", "1"), ("/a/absolute", DATA), ("a/../../up", DATA), ("a/in.tar", DATA)]
    path = pack(tmp_path / f"x{suffix}", [("a/1", b"old"), *odd, ("a/1", b"new")])
    with pytest.warns(OnecopyWarning) as caught:
        storage = open_storage(path)
        assert paths(storage) == ["a/1"] and read(storage, "a/1") == b"new"
    text = " ".join(str(warning.message) for warning in caught)
    assert all(word in text for word in ("a/link", "/a/absolute", "../up", "repeated", "archives inside"))
    assert os.listdir(tmp_path) == [path.name]


def test_a_nested_archive_and_a_missing_folder_are_named(tmp_path):
    path = pack(tmp_path / "x.tar", [("top/in.zip", DATA)])
    with pytest.raises(UnsupportedError, match="'in.zip'.*nested"):
        open_storage(path / "top/in.zip/train")
    with pytest.raises(UnsupportedError, match="'in.zip'.*nested"):
        open_storage(path / "top").folders()
    with pytest.raises(MissingError, match="no folder 'train'.*'top'"):
        open_storage(path / "train")


def edit_table(path, offset, form, value):
    packed = bytearray(path.read_bytes())
    struct.pack_into(form, packed, packed.rindex(b"PK\1\2") + offset, value)
    path.write_bytes(packed)
    return path


def test_an_encrypted_zip_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="encrypted"):
        open_storage(edit_table(pack(tmp_path / "x.zip", [("a/1", DATA)]), 8, "<H", 1))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize(("claimed", "message"), [(100, "inflates past"), (3 * 10**9, "the limit is")])
def test_a_member_cannot_inflate_past_its_size_or_the_limit(tmp_path, method, claimed, message):
    path = edit_table(
        pack(tmp_path / "x.zip", [("a/1", bytes(10**6))], compression=method), 24, "<I", claimed
    )
    with pytest.raises(OSError, match=message):
        read(open_storage(path), "a/1")


def test_a_compressed_tar_is_read_only_in_order_and_checked(tmp_path):
    path = pack(tmp_path / "x.tgz", [("a/2", DATA), ("a/1", DATA)])
    storage = open_storage(path)
    assert storage.read_order(["a/1", "a/2"]).tolist() == [1, 0]
    with pytest.raises(StorageError, match="can only be warmed"):
        read(storage, "a/1")
    packed = bytearray(gzip.compress(gzip.decompress(path.read_bytes()), 0))
    packed[1000] ^= 1
    (tmp_path / "flipped.tgz").write_bytes(packed)
    with pytest.raises(StorageError, match="damaged"):
        open_storage(tmp_path / "flipped.tgz")


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_an_archive_that_is_rewritten_gives_no_other_bytes(tmp_path, suffix):
    path = pack(tmp_path / f"x{suffix}", [("a/1", DATA)])
    os.utime(path, (0, 0))
    before = open_storage(path)
    after = open_storage(pack(path, [("a/1", DATA[::-1])]))
    with pytest.raises(StorageError, match="has changed"):
        read(before, "a/1")
    assert read(after, "a/1") == DATA[::-1] and after.stat("a/1") != before.stat("a/1")


def test_a_tar_is_listed_once_for_all_its_folders_processes_and_kept_runs(tmp_path, monkeypatch):
    path = pack(tmp_path / "x.tar", [("train/a/1", DATA), ("val/a/2", DATA)])
    placement = Placement(keep=True, directory=str(tmp_path / "kept"))
    child = multiprocessing.get_context("fork").Process(target=open_storage, args=(path / "train", placement))
    child.start()
    child.join()
    monkeypatch.delattr(tar, "walk")
    assert paths(open_storage(path / "val", placement)) == ["a/2"]


def test_a_zip_may_mark_a_folder_by_its_mode_alone(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        folder = zipfile.ZipInfo("a")
        folder.external_attr = 0o40755 << 16
        archive.writestr(folder, b"")
        archive.writestr("a/1.jpg", DATA)
    assert paths(open_storage(tmp_path / "x.zip")) == ["a/1.jpg"]


def test_a_part_of_a_split_zip_is_refused(tmp_path):
    path = pack(tmp_path / "x.zip", [("a/1.jpg", DATA), ("a/2.jpg", DATA)])
    data = bytearray(path.read_bytes())
    data[data.rindex(b"PK\1\2") + 34] = 1  # The last member's part.
    path.write_bytes(data)
    with pytest.raises(UnsupportedError, match="split zip.*zip -s 0"):
        open_storage(path)


def test_an_incremental_tar_has_its_own_names(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.jpg").write_bytes(DATA)
    subprocess.run(["tar", "--listed-incremental=state", "-cf", "x.tar", "a"], cwd=tmp_path, check=True)
    storage = open_storage(tmp_path / "x.tar")
    assert paths(storage) == ["a/1.jpg"] and read(storage, "a/1.jpg") == DATA


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_tars_that_were_concatenated_lose_no_member(tmp_path, suffix):
    first, second = (pack(tmp_path / f"{n}{suffix}", [(f"a/{n}", DATA[n:])]).read_bytes() for n in (1, 2))
    (tmp_path / f"x{suffix}").write_bytes(first + second)
    storage = open_storage(tmp_path / f"x{suffix}")
    with storage.sequential_access():
        assert [read(storage, path) for path in paths(storage)] == [DATA[1:], DATA[2:]]
    (tmp_path / f"cut{suffix}").write_bytes(first + second[:2000])
    with pytest.raises(StorageError, match="cut short"):
        open_storage(tmp_path / f"cut{suffix}")


def test_what_follows_a_tar_and_is_none_is_named(tmp_path):
    path = pack(tmp_path / "x.tar", [("a/1", DATA)])
    path.write_bytes(path.read_bytes() + DATA)
    with pytest.warns(OnecopyWarning, match="follow its end marker.*byte 10,240"):
        assert paths(open_storage(path)) == ["a/1"]


@pytest.mark.parametrize("form", ["v7", "ustar", "oldgnu", "gnu", "posix"])
def test_headers_are_read_as_tarfile_reads_them(tmp_path, form):
    folder = tmp_path / "a" / ("" if form == "v7" else "é" * 45)
    folder.mkdir(parents=True)
    for name in ("empty", "x" * 80, "y" * (200 if form not in ("v7", "ustar") else 9), os.fsdecode(b"\xff")):
        (folder / name).write_bytes(b"" if name == "empty" else DATA)
    (folder / "soft").symlink_to("empty")
    with open(folder / "holes", "wb") as file:
        for step in range(30):
            file.seek(step << 16)
            file.write(b"x")
    sparse = [] if form in ("v7", "ustar") else ["--sparse"]
    subprocess.run(["tar", f"--format={form}", *sparse, "-cf", "x.tar", "a"], cwd=tmp_path, check=True)
    with tarfile.open(tmp_path / "x.tar") as archive, open(tmp_path / "x.tar", "rb") as stream:
        wanted = [e.isfile() and not e.issparse() and (e.name, e.offset_data, e.size) for e in archive]
        found = [e.kind == FILE and (e.name, e.offset, e.size) for e in walk(stream)]
    assert found == wanted and len(found) >= 7


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_may_exceed_8_gib(form):
    entry = tarfile.TarInfo("large")
    entry.size = 1 << 40
    assert next(walk(io.BytesIO(entry.tobuf(form)))).size == 1 << 40


@pytest.mark.parametrize(("checked", "name"), [("猫/1", "猫/1"), ("renamed/1", "è/1")])
def test_a_zips_unicode_path_counts_while_it_matches_the_name(tmp_path, checked, name):
    field = struct.pack("<BI", 1, zlib.crc32(checked.encode("gbk"))) + "猫/1".encode()
    entry = zipfile.ZipInfo("##/1")
    entry.extra = struct.pack("<HH2xHH", 0xCAFE, 2, 0x7075, len(field)) + field
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.writestr(entry, DATA)
    packed = (tmp_path / "x.zip").read_bytes()
    (tmp_path / "x.zip").write_bytes(packed.replace(b"##/1", "猫/1".encode("gbk")))
    storage = open_storage(tmp_path / "x.zip")
    assert paths(storage) == [name] and read(storage, name) == DATA
