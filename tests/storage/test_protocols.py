"""Remote storage that stumbles. Every server is a real one on loopback."""

import io
import multiprocessing
import os
import pickle
import shutil
import tarfile
import threading
import time
import traceback
from email.utils import formatdate
from multiprocessing.reduction import ForkingPickler

import fsspec
import pytest
from support import hub
from support.faults import wait_until
from support.servers import Server, intercept, upload, web_server
from torch.utils.data import DataLoader
from typer.testing import CliRunner
from werkzeug.wrappers import Response

from onecopy import ImageFolder, ImageList, OnecopyError, OnecopyWarning, stats, warm
from onecopy.cli.commands import app
from onecopy.errors import MissingError, StorageError
from onecopy.storage.protocols import patience
from onecopy.storage.protocols.faults import Fault, StatusError
from onecopy.storage.protocols.index_pages import entries_in
from onecopy.storage.roots import open_storage
from onecopy.system.threads import map_io

FILE = "class0/000.jpg"
SECRET = "hunter" + "2"


@pytest.fixture(autouse=True)
def _no_proxy_and_no_history(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    patience._server_at.cache_clear()


@pytest.fixture
def web(folder):
    with web_server(folder.parent) as server:
        server.root = f"{server.url}/photos"
        yield server


@pytest.fixture(params=["web", "s3", "hub"])
def remote(request, folder, name):
    """A server of the folder's parent. `publish` shows it what has changed there."""
    if request.param == "hub":
        with hub.hub_server(folder.parent) as server:
            server.top, server.publish = hub.ROOT, lambda: None
            yield server
        return
    server = request.getfixturevalue(request.param)
    server.top, server.options, server.publish = server.url, {}, lambda: None
    if request.param == "s3":
        server.top, server.publish = f"s3://{name}", lambda: upload(server.url, name, folder.parent)
        server.publish()
    yield server


@pytest.fixture
def no_pauses(monkeypatch):
    """Retries sleep on a clock of their own. Returns the pauses."""

    class Clock:
        pauses = []  # noqa: RUF012
        sleep = pauses.append

        def monotonic(self):
            return time.monotonic() + sum(self.pauses)

    monkeypatch.setattr(patience, "time", Clock())
    yield Clock.pauses
    patience._server_at.cache_clear()


def refuse(status, times=10**6, ending=".jpg", **headers):
    left = iter(range(times))

    def answer(request):
        if request.path.endswith(ending) and next(left, None) is not None:
            return Response(status=status, headers={k.replace("_", "-"): v for k, v in headers.items()})
        return None

    return answer


def write_tar(path, content):
    with tarfile.open(path, "w") as archive:
        for name in "ab":
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def requests_for(server, part):
    return [request for request in server.requests if part in request["PATH_INFO"]]


def test_a_passing_fault_is_retried_after_the_wait_that_it_asks_for(remote, folder, no_pauses):
    storage = open_storage(f"{remote.top}/photos", storage_options=remote.options)
    listed = storage.stat(FILE)
    for status in (429, 500, 502, 503, 504):
        no_pauses.clear()
        patience._server_at.cache_clear()
        intercept(remote, refuse(status, times=2, Retry_After="60"))
        assert storage.read(FILE, listed)[0].tobytes() == (folder / FILE).read_bytes()
        assert sum(no_pauses) > 100


def test_only_not_found_means_missing(remote, no_pauses):
    storage = open_storage(f"{remote.top}/photos", storage_options=remote.options)
    listed = storage.stat(FILE)
    expected = {
        404: FileNotFoundError,
        403: PermissionError,
        500: OSError,
        429: StorageError,
        503: StorageError,
    }
    for status, kind in expected.items():
        end = intercept(remote, refuse(status))
        with pytest.raises(kind) as caught:
            storage.read(FILE, listed)
        assert type(caught.value) is kind
        end()


@pytest.mark.parametrize("status", [403, 429, 500])
def test_a_start_under_a_fault_keeps_the_kept_cache(web, tmp_path, no_pauses, status):
    def count(fill):
        dataset = ImageFolder(web.root, keep=True, directory=tmp_path / "kept")
        cached = (warm(dataset, progress=False) if fill else stats(dataset)).cached
        dataset.close()
        return cached

    assert count(fill=True) == 12
    end = intercept(web, refuse(status))
    if status == 429:
        with pytest.raises(StorageError, match="429 Too Many Requests"):
            count(fill=False)
    else:
        assert count(fill=False) == 12
    end()
    assert count(fill=False) == 12


def test_retry_after_may_be_a_date_or_the_hubs_header():
    date = {"retry-after": formatdate(1090, usegmt=True), "date": formatdate(1000, usegmt=True)}
    for headers, seconds in ((date, 90), ({"ratelimit": '"api";r=0;t=55'}, 55), ({"retry-after": "soon"}, 0)):
        assert Fault.of(StatusError(429, headers)).retry_after_seconds == seconds


def test_a_wait_of_hours_is_refused_and_a_server_given_up_gets_one_try(web, no_pauses):
    storage = open_storage(web.root)
    intercept(web, refuse(429, times=1, Retry_After="7200"))
    with pytest.raises(StorageError, match="asks to wait 7,200 s"):
        storage.stat(FILE)
    assert not no_pauses
    intercept(web, refuse(503))
    for is_first in (True, False):
        web.requests.clear()
        with pytest.raises(StorageError, match="503"):
            storage.stat(FILE)
        assert (len(web.requests) > 1) == is_first


def test_throttling_is_waited_out_while_other_requests_get_through(web, no_pauses):
    storage, throttle = open_storage(web.root), refuse(429, times=20, ending=FILE)

    def answer(request):
        if request.path.endswith(FILE):
            storage.stat("class0/003.jpg")
        return throttle(request)

    intercept(web, answer)
    assert storage.stat(FILE).size > 0 and sum(no_pauses) > 4 * patience.PATIENCE_SECONDS


def test_a_body_that_is_cut_off_or_sent_in_parts_arrives_whole(web, folder):
    storage, content = open_storage(web.root), (folder / FILE).read_bytes()
    listed = storage.stat(FILE)
    cut = [Response(iter([content[:9]]), headers={"Content-Length": len(content)})]

    def answer(request):
        start = request.range.ranges[0][0]
        part = content[start : start + 300]
        where = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return cut.pop() if cut else Response(part, 206, {"Content-Range": where})

    intercept(web, answer)
    assert storage.read(FILE, listed)[0].tobytes() == content and len(web.requests) > 4


def test_a_file_that_has_grown_since_the_listing_is_read_whole(remote, folder):
    storage = open_storage(f"{remote.top}/photos", storage_options=remote.options)
    listed = storage.stat(FILE)
    (folder / FILE).write_bytes(content := (folder / FILE).read_bytes() + bytes(100))
    remote.publish()
    data, info = storage.read(FILE, listed)
    assert data.tobytes() == content and info == storage.stat(FILE) != listed


def test_a_slow_queue_or_a_trickle_is_no_dead_server(web, folder, monkeypatch):
    storage, content, turn = open_storage(web.root), (folder / FILE).read_bytes(), threading.Lock()
    listed = storage.stat(FILE)
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.5)

    def trickle():
        for start in range(30):
            time.sleep(0.05)
            yield content[start : start + 1]
        yield content[30:]

    def one_at_a_time(request):
        with turn:
            time.sleep(0.05)

    end = intercept(web, one_at_a_time)
    assert all(
        data.tobytes() == content for data, _ in map_io(lambda _: storage.read(FILE, listed), range(32))
    )
    end()
    intercept(web, lambda request: Response(trickle()) if request.method == "GET" else time.sleep(5))
    assert storage.read(FILE, listed)[0].tobytes() == content


def test_a_server_that_answers_only_another_process_is_alive(web, folder, monkeypatch):
    storage, content, served = open_storage(web.root), (folder / FILE).read_bytes(), threading.Event()
    listed = storage.stat(FILE)
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.5)

    def trickle():
        for start in range(40):
            time.sleep(0.05)
            yield content[start : start + 1]
        served.set()
        yield content[40:]

    intercept(
        web, lambda request: Response(trickle()) if request.path.endswith(FILE) else served.wait() and None
    )
    other = multiprocessing.Process(target=storage.read, args=(FILE, listed))
    other.start()
    wait_until(lambda: len(web.requests) == 2)
    assert storage.stat("class0/003.jpg").size > 0
    other.join()


def test_a_request_that_a_live_server_has_lost_is_made_again(web, monkeypatch):
    storage, ended, first = open_storage(web.root), threading.Event(), iter([True])
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.5)
    intercept(web, lambda request: next(first, False) and ended.wait() and None)
    assert storage.stat(FILE).size > 0
    ended.set()


def test_an_outage_of_a_rows_own_server_costs_only_that_sample(web, folder, no_pauses):
    with web_server(folder) as other:
        intercept(other, refuse(503))
        dataset = ImageList([(FILE, 0), (f"{other.url}/{FILE}", 1)], web.root, on_error="substitute")
        with pytest.warns(OnecopyWarning, match="503"):
            assert dataset[1][1] == 0


def test_an_archive_that_is_replaced_by_one_of_its_size_is_noticed(remote, folder):
    def open_version(content):
        write_tar(folder.parent / "x.tar", content)
        remote.publish()
        return open_storage(f"{remote.top}/x.tar", storage_options=remote.options)

    old = open_version(b"old")
    remote.requests.clear()
    assert old.read("a")[0].tobytes() == b"old"
    assert len(requests_for(remote, "x.tar")) == len(remote.requests) <= 1 + (remote.top == hub.ROOT)
    assert open_version(b"new").read("b")[0].tobytes() == b"new"
    with pytest.raises(StorageError, match="has changed since it was opened"):
        old.read("b")


def test_so_is_one_whose_protocol_names_no_version_with_a_range(tmp_path):
    write_tar(tmp_path / "x.tar", b"old")
    storage = open_storage(f"local://{tmp_path}/x.tar")
    assert storage.read("a")[0].tobytes() == b"old"
    write_tar(tmp_path / "x.tar", b"new")
    os.utime(tmp_path / "x.tar", (1, 1))
    with pytest.raises(StorageError, match="has changed since it was opened"):
        storage.read("b")


def test_a_server_without_ranges_is_refused_before_it_has_sent_the_archive():
    sent, megabyte = [], bytes(1 << 20)

    def body():
        for number in range(500):
            sent.append(number)
            yield megabyte

    def application(environ, start_response):
        return Response(body(), headers={"Content-Length": 500 << 20})(environ, start_response)

    with Server(application) as server, pytest.raises(StorageError, match="does not send parts of a file"):
        open_storage(f"{server.url}/x.tar")
    assert len(sent) < 100


def test_a_long_listing_of_a_bucket_goes_on_from_the_page_that_failed(s3, folder, name, no_pauses):
    upload(s3.url, name, folder)
    storage, once = open_storage(f"s3://{name}"), refuse(503, times=1, ending="")

    def short_pages(request):
        request.environ["QUERY_STRING"] += "&max-keys=2"
        return once(request) if "continuation-token" in request.args else None

    intercept(s3, short_pages)
    s3.requests.clear()
    assert len(list(storage.list_files(["class0"], None, []))) == 4 and len(s3.requests) == 3 + 1


def test_the_hub_lists_a_folder_once_and_sends_only_what_is_asked_for(folder):
    archive = shutil.make_archive(str(folder.parent / "data"), "zip", folder)
    rows = [(str(path.relative_to(folder)), 0) for path in folder.glob("*/*")]
    with hub.hub_server(folder.parent) as server:
        for make in (ImageFolder, lambda root, **more: ImageList(rows, root, store="pixels", **more)):
            server.requests.clear()
            dataset = make(f"{hub.ROOT}/photos", storage_options=server.options)
            assert warm(dataset, progress=False).cached == 12
            assert len(requests_for(server, "/tree/main/photos/")) == 3
            assert len(requests_for(server, "/resolve/")) == 12
        dataset = ImageFolder(f"{hub.ROOT}/data.zip", storage_options=server.options)
        assert len(list(DataLoader(dataset, collate_fn=len, num_workers=1))) == stats(dataset).cached == 12
        ranges = (request["HTTP_RANGE"][6:].split("-") for request in requests_for(server, "/cdn/"))
        assert sum(int(last) - int(first) for first, last in ranges) < 2 * os.path.getsize(archive)
        with pytest.raises(MissingError, match="does not exist"):
            open_storage(f"{hub.ROOT}/absent/x.tar", storage_options=server.options)
        assert open_storage(hub.ROOT, storage_options=server.options).folders() == ["photos"]


@pytest.mark.parametrize(
    ("link", "found"),
    [
        ('"it\'s.png"', "it's.png"),
        ("'tom&amp;jerry.png'", "tom&jerry.png"),
        ("a&region.png", "a&region.png"),
        ('"rubik&#39;s/"', "rubik's/"),
        ('"%23%20%25%E9.png?raw=1#top"', "# %\udce9.png"),
        ('"12:30.png"', "12:30.png"),
        ('"./a.png"', "a.png"),
        ('"/top/train/a.png"', "a.png"),
        ('"train/cat/"', "cat/"),
        ('"cat/0.png"', "cat/"),
        ('"https://host/top/train/a.png"', "a.png"),
        *((link, None) for link in ("../", "?C=N;O=D", "#top", "/top/", "mailto:me@host", "http://[")),
        ('"http://other/top/train/a.png"', None),
    ],
)
def test_an_index_page_gives_the_names_in_its_folder(link, found):
    entries = entries_in(f"<A class=x HREF={link} >name</A>", ["http://host/top/train"])
    assert [entry.name + "/" * entry.is_folder for entry in entries] == [found] * bool(found)


def test_names_with_marks_are_listed_and_read(web, folder):
    (folder / "class0").rename(folder / "rubik's & co")
    (folder / "rubik's & co/000.jpg").rename(folder / "rubik's & co/tom&jerry's.jpg")
    assert list(ImageFolder(web.root)) == list(ImageFolder(folder))


def require_key(request):
    return None if request.headers.get("X-Key") == SECRET else Response(status=403)


def test_options_reach_spawned_workers_but_no_name_message_key_or_file(web, tmp_path, monkeypatch):
    intercept(web, require_key)
    intercept(web, lambda request: None if request.args.get("default") else Response(status=403))
    monkeypatch.setitem(fsspec.config.conf, "http", {"params": {"default": "set"}})
    monkeypatch.setitem(fsspec.config.conf, "other", {"cannot be pickled": lambda: None})
    kept = {"keep": True, "directory": tmp_path / "kept"}
    dataset = ImageFolder(web.root, storage_options={"headers": {"X-Key": SECRET}}, **kept)
    assert (
        len(list(DataLoader(dataset, collate_fn=len, num_workers=1, multiprocessing_context="spawn"))) == 12
    )
    other = ImageFolder(web.root, storage_options={"http": {"headers": {"X-Key": SECRET, "A": "b"}}}, **kept)
    assert stats(other).cached == 12
    files = [path.read_bytes() for path in kept["directory"].rglob("*") if path.is_file()]
    assert files and SECRET.encode() not in b"".join([*files, pickle.dumps(dataset), repr(dataset).encode()])


def test_options_serve_archives_and_rows_but_never_another_server(web, folder):
    options = {"headers": {"X-Key": SECRET}}
    intercept(web, require_key)
    shutil.make_archive(str(folder.parent / "data"), "zip", folder)
    with web_server(folder) as other:
        for root in (folder, web.root, f"{web.url}/data.zip"):
            storage = pickle.loads(ForkingPickler.dumps(open_storage(root, storage_options=options)))
            assert storage.read(FILE)[0].tobytes() == storage.read(f"{web.root}/{FILE}")[0].tobytes()
            assert SECRET.encode() not in pickle.dumps(storage)
            storage.read(f"{other.url}/{FILE}")
            assert ("HTTP_X_KEY" in other.requests[-1]) == (root == folder)


def test_options_choose_a_buckets_server_and_key(s3, folder, name):
    upload(s3.url, name, folder)
    with Server(s3.application) as other:
        options = {"endpoint_url": other.url, "key": "KEYID", "secret": SECRET, "config_kwargs": {}}
        assert ImageList([FILE], f"s3://{name}", storage_options=options)[0][0].size == (80, 60)
        assert "KEYID" in other.requests[-1]["HTTP_AUTHORIZATION"]


def test_bad_options_are_named_without_their_values(s3):
    for options in (SECRET, {"endpoint_url": SECRET}, {"profile": SECRET}, {"secrt": SECRET}):
        with pytest.raises(OnecopyError) as caught:
            ImageFolder("s3://bucket/train", storage_options=options)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("command", ["plan", "warm"])
def test_commands_take_options_and_print_none(web, tmp_path, monkeypatch, command):
    intercept(web, require_key)
    monkeypatch.setenv("ONECOPY_DIR", str(tmp_path / "kept"))
    arguments = [command, web.root, "--storage-option"]
    result = CliRunner().invoke(app, [*arguments, f'headers={{"X-Key": "{SECRET}"}}'], catch_exceptions=False)
    assert "storage_options=storage_options)" in result.stdout and SECRET not in result.output
    with pytest.raises(OnecopyError, match="^a --storage-option is not NAME=VALUE"):
        CliRunner().invoke(app, [*arguments, SECRET], catch_exceptions=False)


@pytest.mark.parametrize("is_excepted", [False, True])
def test_the_proxy_variables_are_honoured(remote, monkeypatch, is_excepted):
    with Server(remote.application) as proxy:  # It answers as the server would.
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1" if is_excepted else "")
        if remote.top == hub.ROOT:  # Its session reads the variables once.
            monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", None)
        remote.requests.clear()
        open_storage(f"{remote.top}/photos", storage_options=remote.options).read(FILE)
        assert (bool(remote.requests), bool(proxy.requests)) == (is_excepted, not is_excepted)
