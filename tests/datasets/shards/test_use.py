"""`Shards` with `warm`, the loaders and the samplers, in other processes and at URLs."""

import copy
import multiprocessing
import os
import pickle
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from support.servers import upload, web_server
from support.shards import encoded, plain, write_shards
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as T
from torchvision.transforms import v2

import onecopy
from onecopy import OnecopyWarning, Shards, StorageError
from onecopy.loader.batching.readers import SampleReader
from onecopy.storage.archives.source import LocalFile

FIELDS = ("png;jpg", "cls")
LARGE = {"height": 300, "width": 400}


@pytest.fixture
def reads(monkeypatch):
    """The (name, offset, length) of each read of a local shard."""
    noted, read = [], LocalFile.read

    def noting(file, offset, count, **options):
        data = read(file, offset, count, **options)
        noted.append((os.path.basename(file.name), offset, len(data)))
        return data

    monkeypatch.setattr(LocalFile, "read", noting)
    return noted


def bytes_by_shard(reads):
    return sum((Counter({name: length}) for name, _, length in reads), Counter())


def sizes(folder):
    return {path.name: path.stat().st_size for path in Path(folder).glob("s-*")}


def labels(dataset):
    return [sample[1] for sample in dataset]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_warm_reads_each_byte_once_listing_included(tmp_path, reads, suffix):
    dataset = Shards(write_shards(tmp_path, each=20, suffix=suffix, **LARGE), FIELDS, size=32)
    assert reads == []
    assert onecopy.warm(dataset).cached == 60 and labels(dataset) == list(range(60))
    assert bytes_by_shard(reads) == sizes(tmp_path) and len(reads) == 6


def test_a_miss_in_a_compressed_shard_stores_the_shard(tmp_path, reads):
    pattern = write_shards(tmp_path, suffix=".tgz", more=lambda n: {"cls": b"bad"} if n == 9 else {})
    dataset = Shards(pattern, FIELDS, on_error="substitute")
    assert len(dataset) == 24 and onecopy.stats(dataset).cached == 0
    reads.clear()
    assert dataset[12][1] == 12 and onecopy.stats(dataset).cached == 7
    with pytest.warns(OnecopyWarning, match="0009.cls"):
        assert onecopy.warm(dataset).cached == 23 and dataset[9][1] == 10
    assert bytes_by_shard(reads) == sizes(tmp_path)


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_what_does_not_fit_is_read_from_the_shards(tmp_path, suffix):
    dataset = Shards(write_shards(tmp_path, suffix=suffix), FIELDS, size=200, max_bytes="1MB")
    with pytest.warns(OnecopyWarning, match="full"):
        stats = onecopy.warm(dataset)
        assert labels(dataset) == list(range(24))
    assert 0 < stats.cached < 8 and stats.nbytes <= 10**6


def test_a_machine_reads_its_own_shards_and_the_headers_of_others(tmp_path, reads):
    pattern, shares = write_shards(tmp_path, shards=6, each=5, **LARGE), []
    for machine in range(2):
        reads.clear()
        dataset = Shards(pattern, FIELDS, version=machine)
        samplers = [onecopy.MachineSampler(dataset, 4, 2 * machine + n, ranks_per_machine=2) for n in (0, 1)]
        assert sum(bytes_by_shard(reads).values()) < 0.07 * sum(sizes(tmp_path).values())
        reads.clear()
        cached = onecopy.warm(dataset, sampler=samplers[0]).cached
        shares.append({dataset[index][1] for sampler in samplers for index in sampler})
        assert cached == len(reads) == len(shares[-1]) == onecopy.stats(dataset).cached
        assert len(bytes_by_shard(reads)) == -(-cached // 5)
    assert sorted([*shares[0], *shares[1]]) == list(range(30))


def test_shards_stay_together_under_subset_and_concat(tmp_path, folder):
    whole = ConcatDataset([onecopy.ImageFolder(folder), Shards(write_shards(tmp_path, shards=8), FIELDS)])
    chosen = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0)).tolist()
    samplers = [onecopy.MachineSampler(Subset(whole, chosen), 2, n, ranks_per_machine=1) for n in (0, 1)]
    first, second = ({chosen[index] for index in sampler} for sampler in samplers)
    assert first | second == set(range(76))
    assert len({(i - 12) // 8 for i in first if i >= 12} & {(i - 12) // 8 for i in second if i >= 12}) <= 1
    assert onecopy.warm(Subset(whole, [0, 20, 21])).cached == 3 == onecopy.stats(whole).cached


@pytest.mark.parametrize("options", [{}, {"size": 32}, {"size": 32, "store": "jpeg"}])
@pytest.mark.parametrize("target_transform", [None, str])
def test_loader_gives_imagefolders_batches_and_uses_tables(tmp_path, monkeypatch, options, target_transform):
    for n in range(24):
        (tmp_path / f"images/{n:02}").mkdir(parents=True)
        (tmp_path / f"images/{n:02}/0.jpg").write_bytes(encoded(n, "JPEG"))
    augment = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])
    options = {**options, "transform": augment, "target_transform": target_transform}

    def epoch(dataset):
        return list(
            onecopy.Loader(dataset, 12, True, num_workers=2, generator=torch.Generator().manual_seed(1))
        )

    wanted = epoch(onecopy.ImageFolder(tmp_path / "images", **options))
    dataset = Shards(write_shards(tmp_path), FIELDS, **options)
    cold = epoch(dataset)
    monkeypatch.delattr(SampleReader, "read")
    for ours, theirs in zip([*cold, *epoch(dataset)], wanted * 2, strict=True):
        assert torch.equal(ours[0], theirs[0]) and list(ours[1]) == list(theirs[1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"transform": v2.Compose([v2.ToImage(), v2.CenterCrop(8)])},
        {"fields": ("jpg", "png"), "transform": T.ToTensor(), "target_transform": T.PILToTensor()},
        {"fields": ("jpg", "png"), "transform": lambda x: x.size, "target_transform": T.PILToTensor()},
        {"fields": ("png", "json", "txt"), "transform": T.ToTensor()},
        {"fields": ("json",)},
    ],
)
def test_loader_gives_dataloaders_batches_of_any_fields(tmp_path, arguments):
    pattern = write_shards(tmp_path, more=lambda n: {"png": encoded(n), "json": {"n": n}, "txt": str(n)})
    dataset = Shards(pattern, size=24, **arguments)
    epochs = [list(onecopy.Loader(dataset, 12, num_workers=2)) for _ in range(2)]
    as_lists = lambda tree: torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, tree)  # noqa: E731
    assert as_lists(epochs) == as_lists([list(DataLoader(dataset, 12))] * 2)


def test_what_workers_list_and_load_stays_for_the_next_epoch(tmp_path):
    dataset = Shards(write_shards(tmp_path), ["cls"])
    loader = DataLoader(dataset, 2, sampler=[5, 6, 7], num_workers=2)
    assert [numbers.tolist() for (numbers,) in loader] == [[5, 6], [7]]
    assert onecopy.stats(dataset).cached == 3


def warm_in_rank(pattern, reads, together, results, **options):
    dataset = Shards(pattern, FIELDS, **options)
    together.wait()
    results.put((onecopy.warm(dataset).cached, bytes_by_shard(reads)))
    together.wait()


def in_ranks(count, pattern, reads, **options):
    together, results = multiprocessing.Barrier(count), multiprocessing.Queue()
    arguments = {"args": (pattern, reads, together, results), "kwargs": options}
    ranks = [multiprocessing.Process(target=warm_in_rank, **arguments) for _ in range(count)]
    for rank in ranks:
        rank.start()
    found = [results.get(timeout=120) for _ in ranks]
    for rank in ranks:
        rank.join()
    return [cached for cached, _ in found], sum((read for _, read in found), Counter())


def test_ranks_share_one_pass_and_a_kept_cache_needs_none(tmp_path, reads):
    pattern, kept = write_shards(tmp_path), {"keep": True, "directory": tmp_path / "kept"}
    assert in_ranks(3, pattern, reads, **kept) == ([24] * 3, sizes(tmp_path))
    assert in_ranks(1, pattern, reads, **kept) == ([24], {})
    write_shards(tmp_path, shards=1, more=lambda n: {"cls": -n})
    assert labels(Shards(pattern, FIELDS, **kept)) == [*range(0, -8, -1), *range(8, 24)]
    assert len(list((tmp_path / "kept").rglob("*.kept"))) == 2


def test_copies_and_pickles_share_the_cache_and_close_on_their_own(tmp_path):
    dataset = Shards(write_shards(tmp_path / "shards"), FIELDS, size=16)
    twins = [
        dataset.with_transform(None),
        copy.deepcopy(dataset),
        pickle.loads(saved := pickle.dumps(dataset)),
    ]
    wanted = plain(dataset[3])
    assert [onecopy.stats(twin).cached for twin in twins] == [1] * 3
    assert onecopy.warm(onecopy.cache(dataset, "again", transform=T.ToTensor())).cached == 24
    dataset.close()
    with pytest.raises(StorageError, match="closed"):
        dataset[3]
    assert [plain(twin[3]) for twin in twins] == [wanted] * 3
    assert b"onecopy.datasets" not in saved and b"onecopy.storage" not in saved
    (tmp_path / "shards").rename(tmp_path / "gone")
    assert pickle.loads(saved).shards == dataset.shards


def test_credentials_reach_a_spawned_worker_and_nothing_else(tmp_path):
    write_shards(tmp_path / "served", more=lambda n: {"cls": b"bad"} if n == 9 else {})
    with web_server(tmp_path / "served") as server:
        pattern = server.url.replace("://", "://me:SECRET1@") + "/s-{00..02}.tar?sign=SECRET2"
        options = {"keep": True, "directory": tmp_path, "storage_options": {"headers": {"Key": "SECRET3"}}}
        dataset = Shards(pattern, ["cls"], **options)
        onecopy.MachineSampler(dataset)  # It caches nothing, so the worker must download.
        loader = DataLoader(Subset(dataset, [0, 23]), 2, num_workers=1, multiprocessing_context="spawn")
        assert next(iter(loader))[0].tolist() == [0, 23]
        with pytest.raises(onecopy.SampleError) as bad:
            dataset[9]
        with pytest.raises(onecopy.MissingError, match="s-03.tar") as missing:
            Shards(pattern.replace("02}", "03}"), **options)
    sent = {
        (each["HTTP_KEY"], each["QUERY_STRING"], "HTTP_AUTHORIZATION" in each) for each in server.requests
    }
    assert sent == {("SECRET3", "sign=SECRET2", True)}
    texts = f"{bad.value} {missing.value} {dataset.shards} {onecopy.Loader(dataset).explain()}"
    files = [path.read_bytes() for path in tmp_path.rglob("*.kept")]
    assert files and b"SECRET" not in b"".join([texts.encode(), pickle.dumps(dataset), *files])


@pytest.mark.parametrize("start", [" s3://", "'s3://", "s3:/"])
@pytest.mark.parametrize("make", [Shards, onecopy.ImageFolder])
def test_a_mangled_url_is_refused_without_its_credentials(make, start):
    with pytest.raises(onecopy.MissingError, match="starts with") as refused:
        make(f"{start}key:SECRET@bucket/s.tar")
    assert "SECRET" not in str(refused.value)


def test_compressed_shards_come_from_a_server_that_calls_their_compression_an_encoding(tmp_path):
    write_shards(tmp_path, shards=2, suffix=".tar.gz")
    with web_server(tmp_path) as server:
        with urlopen(f"{server.url}/s-00.tar.gz") as answer:
            assert answer.headers["Content-Encoding"] == "gzip"
        assert list(Shards(f"{server.url}/s-{{00,01}}.tar.gz", ["cls"])) == [(n,) for n in range(16)]


@pytest.mark.parametrize("first_use", [onecopy.warm, len])
def test_each_shard_of_a_bucket_is_downloaded_once(tmp_path, s3, first_use):
    local = Shards(write_shards(tmp_path), FIELDS)
    upload(s3.url, "shards", tmp_path)
    dataset = Shards("s3://shards/s-{00..02}.tar", FIELDS)
    s3.requests.clear()
    first_use(dataset)
    assert plain(list(dataset)) == plain(list(local))
    assert [request["REQUEST_METHOD"] for request in s3.requests] == ["GET"] * 3


def test_a_machine_downloads_its_whole_shards_in_one_piece(tmp_path, monkeypatch):
    write_shards(tmp_path)
    for variable, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(variable, value)
    with web_server(tmp_path) as server:
        dataset = ConcatDataset([Shards(f"{server.url}/s-{{00..02}}.tar", FIELDS)])
        server.requests.clear()
        assert onecopy.warm(dataset, sampler=onecopy.MachineSampler(dataset, 2, 0)).cached == 12
    assert sorted(Counter(request["PATH_INFO"] for request in server.requests).values()) == [1, 4]
    assert onecopy.stats(dataset).cached == 12


def test_a_transform_of_images_asks_for_fields(tmp_path):
    pattern = write_shards(tmp_path / "shards")
    with pytest.raises(onecopy.ArgumentError, match=r"Resize takes an image.*fields="):
        onecopy.Shards(pattern, transform=T.Compose([T.Resize(8), T.ToTensor()]))
    picks = T.Compose([T.Lambda(lambda sample: sample["jpg"]), T.Resize((8, 8))])
    assert onecopy.Shards(pattern, transform=picks)[0].size == (8, 8)
