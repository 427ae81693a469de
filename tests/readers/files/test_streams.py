"""The second epoch reads from RAM, though only workers open files and they end after each epoch."""

import os
import textwrap
import uuid
from functools import partial

import fsspec
import pytest
import support
import webdataset
from support import hub
from support.opened import bytes_of, noise, take_downloads
from support.ranks import succeed
from support.servers import upload
from torch.utils.data import DataLoader

import onecopy
from onecopy.errors import ReadOnlyError

KEYS = [f"{number:03}" for number in range(16)]


@pytest.fixture
def shards(tmp_path):
    """The size of four tars that the webdataset package has written."""
    with webdataset.ShardWriter(str(tmp_path / "part-%d.tar"), maxcount=4, verbose=0) as out:
        for key in KEYS:
            out.write({"__key__": key, "bin": noise(100_000, int(key))})
    return sum(path.stat().st_size for path in tmp_path.glob("*.tar"))


def epoch(dataset):
    samples = list(DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=dict))
    assert all(sample["bin"] == noise(100_000, int(sample["__key__"])) for sample in samples)
    return sorted(sample["__key__"] for sample in samples)


def test_the_ranks_of_a_webdataset_fetch_each_shard_once(shards, web, monkeypatch):
    monkeypatch.setitem(webdataset.gopen_schemes, "http", onecopy.open)
    dataset = webdataset.WebDataset(f"{web.url}/part-{{0..3}}.tar", shardshuffle=False, nodesplitter=None)
    assert succeed(3, lambda rank: [epoch(dataset), epoch(dataset)]) == [[KEYS, KEYS]] * 3
    assert bytes_of(take_downloads(web)) == shards


@pytest.fixture
def stream(tmp_path, monkeypatch):
    """Writes two Parquet files into `tmp_path / "files"`, and loads a pattern as Hugging Face's stream."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # It would call an outside host.
    for part in range(2):
        keys = KEYS[part::2]
        table = datasets.Dataset.from_dict({"__key__": keys, "bin": [noise(100_000, int(k)) for k in keys]})
        table.to_parquet(tmp_path / f"files/{part}.parquet")
    return partial(datasets.load_dataset, "parquet", split="train", streaming=True, cache_dir=tmp_path / "hf")


@pytest.mark.parametrize("prefix", ["onecopy::", "onecopy://"])
def test_hugging_faces_stream_comes_from_ram(stream, tmp_path, s3, name, prefix):
    upload(s3.url, name, tmp_path / "files")
    dataset = stream(data_files=f"{prefix}s3://{name}/*.parquet")
    assert epoch(dataset) == KEYS and take_downloads(s3)
    assert epoch(dataset) == KEYS and not take_downloads(s3)
    assert epoch(stream(data_files=f"{prefix}{tmp_path}/files/*.parquet")) == KEYS


def test_a_stream_from_the_hub_takes_its_token(stream, tmp_path):
    with hub.hub_server(tmp_path / "files") as server:
        options = {"token": hub.TOKEN, "storage_options": {"hf": server.options}}
        dataset = stream(data_files=f"onecopy::{hub.ROOT}/*.parquet", **options)
        assert epoch(dataset) == KEYS and take_downloads(server)
        assert epoch(dataset) == KEYS and not take_downloads(server)


class Members:
    def __init__(self, url):
        self.url = url

    def __len__(self):
        return len(KEYS)

    def __getitem__(self, index):
        with onecopy.open(f"{self.url}/part-{index // 4}.tar/{KEYS[index]}.bin") as file:
            return file.read() == noise(100_000, index)


@pytest.mark.parametrize("loader", [DataLoader, onecopy.Loader])
def test_an_archive_is_listed_and_fetched_once(shards, web, loader, monkeypatch):
    from onecopy.storage.archives.tar import Tar

    batches = loader(Members(web.url), batch_size=2, num_workers=2)
    assert all(batch.all() for batch in batches) and bytes_of(take_downloads(web)) == shards
    monkeypatch.setattr(Tar, "_list_members", None)
    assert all(batch.all() for batch in batches) and not take_downloads(web)


def test_a_parent_that_never_imported_onecopy_holds_the_blocks_of_spawned_workers(tmp_path, shards, web):
    script = """
        import sys
        from torch.utils.data import DataLoader

        def size(url):
            import onecopy
            return len(onecopy.open(url).read())

        if __name__ == "__main__":
            options = {"num_workers": 1, "collate_fn": size, "multiprocessing_context": "spawn"}
            loader = DataLoader(sys.argv[1:], batch_size=None, **options)
            print(sum(loader), sum(loader))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    os.environ.pop("ONECOPY_DIR")
    urls = [f"{web.url}/part-{part}.tar?{uuid.uuid4()}" for part in range(4)]
    assert support.run(tmp_path / "train.py", *urls).split() == [str(shards)] * 2
    assert bytes_of(take_downloads(web)) == shards


def test_the_protocol_lists_and_opens_what_lies_behind_it(tmp_path, shards, web):
    data = (tmp_path / "part-0.tar").read_bytes()
    for root in web.url, tmp_path, f"file://{tmp_path}":
        assert [each.open().read() for each in fsspec.open_files(f"onecopy::{root}/part-0*.tar")] == [data]
        system, path = fsspec.url_to_fs(f"onecopy::{root}/part-0.tar")
        assert (system.size(path), system.cat_file(path, -5000, -10)) == (len(data), data[-5000:-10])
        assert system.size(f"{path}/001.bin") == 100_000 and not system.exists(f"{path}/none.bin")
        with fsspec.open(f"tar://001.bin::onecopy::{root}/part-0.tar") as file:
            assert file.read() == noise(100_000, 1)
        with pytest.raises(ReadOnlyError):
            system.open(path, "wb")
    assert bytes_of(each for each in take_downloads(web) if each[0] == "/part-0.tar") == len(data)
    (tmp_path / "text.txt").write_text("é\n")
    with fsspec.open(f"onecopy::{web.url}/text.txt", "rt", http={"headers": {"X-Key": "k"}}) as file:
        assert file.read() == "é\n" and web.requests[-1]["HTTP_X_KEY"] == "k"


def test_the_protocol_needs_no_import():
    code = "import fsspec; print(fsspec.get_filesystem_class('onecopy').__name__)"
    assert support.run("-c", code) == "OnecopyFileSystem\n"
