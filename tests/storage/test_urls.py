import copy
import os
import pickle
import sys
import traceback
from multiprocessing.reduction import ForkingPickler

import pytest
from support.servers import upload, web_server

from onecopy.errors import MissingError, StorageError, UnsupportedError
from onecopy.storage.protocols import patience
from onecopy.storage.roots import open_storage
from onecopy.storage.urls import without_credentials


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://key:12/cret@bucket/a", "s3://bucket/a"),
        ("ftp://me:why?not@host/a", "ftp://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("ftp://me:p@ss@host:21/a", "ftp://host:21/a"),
        ("zip://a::https://me:secret@host/x.zip", "zip://a::https://host/x.zip"),
        ("http://host:80/icon@2x.png", "http://host:80/icon@2x.png"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("/data/what?@.jpg", "/data/what?@.jpg"),
    ],
)
def test_credentials_leave_a_url_and_the_rest_stays(url, shown):
    assert without_credentials(url) == shown


def test_a_query_is_hidden_and_still_tells_files_apart():
    one, two = (without_credentials(f"https://host/get?id={number}&sig=secret") for number in (1, 2))
    assert one != two and "secret" not in one and without_credentials(one) == one


@pytest.fixture
def bucket(s3, folder, name):
    upload(s3.url, name, folder)
    return name


def test_a_listed_file_costs_one_request(s3, bucket):
    storage = open_storage(f"s3://{bucket}")
    files = list(storage.list_files(storage.folders(), None, []))
    assert len(files) == 12 and len(s3.requests) < 12 + 3 + 1 + 8  # the upload, then one for each folder
    s3.requests.clear()
    for _, path, info in files:
        storage.read(path, info)
    assert len(s3.requests) == 12


def test_credentials_reach_the_server_and_workers_but_no_name_or_file(s3, bucket):
    storage = open_storage(f"s3://KEYID:top/secret@{bucket}")
    for twin in (storage, copy.deepcopy(storage), pickle.loads(ForkingPickler.dumps(storage))):
        twin.read("class0/000.jpg")
        assert "KEYID" in s3.requests[-1]["HTTP_AUTHORIZATION"]
    assert storage.full_path("a") == f"s3://{bucket}/a" and storage.root == storage.name == f"s3://{bucket}"
    assert b"secret" not in pickle.dumps(storage)


def test_no_traceback_shows_credentials(folder):
    with web_server(folder) as server:
        url = server.url.replace("//", "//me:" + "hunter2@") + "/absent?sig=" + "hunter2"
        attempts = [lambda: open_storage(url).folders(), lambda: open_storage(folder).read(url)]
        for attempt in attempts:
            with pytest.raises(FileNotFoundError) as caught:
                attempt()
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_row_that_is_a_url_is_not_joined_to_the_root(folder, tmp_path):
    with web_server(folder) as server:
        storage, url = open_storage(tmp_path), f"{server.url}/class0/000.jpg"
        assert storage.full_path(url) == url
        assert storage.read(url)[0].tobytes() == (folder / "class0/000.jpg").read_bytes()


def test_a_missing_bucket_folder_or_protocol_is_named(bucket):
    for url in ("s3://no-such-bucket/train", f"s3://{bucket}/absent", f"s3://{bucket}/absent.tar/train"):
        with pytest.raises(MissingError, match="does not exist"):
            open_storage(url)
    with pytest.raises(UnsupportedError, match="nosuch"):
        open_storage("nosuch://bucket/train")


def test_a_web_server_without_aiohttp_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with web_server(tmp_path) as server, pytest.raises(UnsupportedError, match=r"Run: pip install aiohttp$"):
        open_storage(f"{server.url}/train").folders()


def test_missing_credentials_are_named(s3):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    with pytest.raises(StorageError, match="NoCredentialsError.*your credentials"):
        open_storage("s3://bucket/train")
    assert not s3.requests


def test_a_server_that_stops_answering_is_an_error_not_a_hang(s3, bucket, monkeypatch):
    storage = open_storage(f"s3://{bucket}")
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.2)
    s3.answering.clear()
    for attempt in (
        lambda: storage.read("class0/000.jpg"),
        lambda: list(storage.list_files(["class0"], None, [])),
    ):
        with pytest.raises(StorageError, match="has not answered"):
            attempt()
