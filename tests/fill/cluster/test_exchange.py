import os
import shutil
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import support
import torch.distributed as dist
from support.ranks import DIED, error_of, launch, succeed
from torch.utils.data import ConcatDataset, Subset

import onecopy
from onecopy.fill.cluster import exchange, transfer
from onecopy.memory import codec


def warm(dataset, **options):
    return onecopy.warm(dataset, **{"group": dist.group.WORLD, "progress": False, "workers": 0, **options})


def opened(source, directory, **options):
    """Cache a source on one machine, and forget the probes' loads on all."""
    dataset = onecopy.cache(source, "data", directory=directory, **options)
    forget_loads(source)
    return dataset


def forget_loads(source):
    dist.barrier()
    if dist.get_rank() == 0:
        source.take_loads()
    dist.barrier()


def cached_and_right(dataset):
    store = dataset._inner._machine_cache.store
    held = [index for index in range(len(dataset)) if store.has(index)]
    for index in held:  # Not through the dataset, whose checks would count as loads.
        array, label = codec.decode(store.read(index))
        assert label == index and np.array_equal(array, support.Logged.expected(index)[0])
    return len(held)


@pytest.mark.parametrize("workers", [0, 2])
def test_uneven_machines_read_each_sample_once(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(exchange, "BLOCK_SLOTS", 128)
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 16_000 if workers else 1024)  # three records, or none
    source, machines = support.Logged(tmp_path, 300), "abacda"

    def rank_main(rank):
        dataset = opened(source, tmp_path / machines[rank])
        return warm(dataset, workers=workers).cached, warm(dataset).cached, cached_and_right(dataset)

    assert succeed(6, rank_main) == [(300, 300, 300)] * 6
    assert source.take_loads() == Counter(range(300))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_part_at_hand_is_shared_and_a_small_machine_holds_nobody_back(tmp_path, workers):
    source = support.Logged(tmp_path, 200)

    def rank_main(rank):
        dataset = onecopy.cache(
            source, "data", directory=tmp_path / str(rank), max_bytes=[None, 60_000, None][rank]
        )
        if rank == 2:
            onecopy.warm(Subset(dataset, range(0, 200, 4)), workers=0, progress=False)
        forget_loads(source)
        return warm(dataset, workers=workers).nbytes, cached_and_right(dataset)

    (_, first), (small_bytes, _), (_, third) = succeed(3, rank_main)
    assert first == third == 200 and 54_000 < small_bytes <= 60_000
    loads = source.take_loads()
    assert set(loads) == {index for index in range(200) if index % 4}
    assert loads.total() <= 151  # The one that did not fit is read again.


def test_machines_that_are_all_too_small_fill_up(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1024)
    source = support.Logged(tmp_path, 400)

    def rank_main(rank):
        dataset = opened(source, tmp_path / str(rank), max_bytes=1_200_000)
        return warm(dataset).nbytes, cached_and_right(dataset)

    assert all(
        1_190_000 < nbytes <= 1_200_000 and 200 < count < 400 for nbytes, count in succeed(2, rank_main)
    )
    assert source.take_loads() == Counter(range(400))


def test_a_damaged_kept_record_is_not_passed_on(tmp_path):
    source = support.Logged(tmp_path, 40)
    kept = onecopy.cache(source, "data", directory=tmp_path / "0", keep=True)
    onecopy.warm(kept, workers=0, progress=False)
    path = Path(os.readlink(f"/proc/self/fd/{kept._inner._machine_cache.store.segment.fd}"))
    kept.close()
    with path.open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(b"damage")

    def rank_main(rank):
        dataset = opened(source, tmp_path / str(rank))
        warm(dataset)
        return cached_and_right(dataset)

    assert succeed(2, rank_main) == [40, 40]
    assert source.take_loads() == {39: 2}
    path.unlink()


def test_failed_samples_count_everywhere_or_stop_everyone(tmp_path):
    source = support.Logged(tmp_path, 60)
    source.fail(0, 50)

    def rank_main(rank):
        result = warm(opened(source, tmp_path / str(rank), on_error="substitute"))
        strict = opened(source, tmp_path / str(rank), version=2)
        return result.cached, result.failed, error_of(warm, Subset(strict, range(1, 60)))

    for cached, failed, error in succeed(3, rank_main):
        assert (cached, failed) == (58, 2) and "sample 50" in error and "the mount is away" in error


def test_trees_subgroups_and_samplers(tmp_path, folder):
    source = support.Logged(tmp_path, 90)

    def rank_main(rank):
        pair = dist.new_group([1, 2])
        dataset = opened(source, tmp_path / str(rank))
        images = onecopy.ImageFolder(folder, size=16, directory=tmp_path / str(rank))
        tree = ConcatDataset([Subset(dataset, range(20)), images, Subset(dataset, range(10, 30))])
        first = warm(tree, group=pair, sampler=onecopy.DistributedSampler(tree)).cached if rank else 0
        rest = Subset(dataset, range(30, 90))
        share = warm(rest, sampler=onecopy.MachineSampler(rest)).cached
        refusals = [error_of(warm, tree, background=True), error_of(warm, tree, group="world")]
        return first, share, onecopy.stats(dataset).cached, refusals

    results = succeed(3, rank_main)
    assert [result[:3] for result in results] == [(0, 20, 20), (42, 20, 50), (42, 20, 50)]
    assert source.take_loads() == Counter(range(90))
    assert "background=True and group=" in results[0][3][0] and "not a process group" in results[0][3][1]


class Listed:
    def __init__(self, root, relabel=False):
        self.paths = sorted(root.glob("*/*.jpg"))
        self.names = np.array(list(map(str, self.paths)))
        self.rows = [{"file": str(path), "taken": "2020/01/02"} for path in self.paths]
        self.loops = [{"box": np.zeros(4)} for _ in self.paths]
        self.loops[0]["itself"] = self.loops[0]
        self.frame = pd.DataFrame({"file": self.names, "label": range(len(self.paths))})
        self.frame.loc[2, "label"] += relabel  # No probe meets it.

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index].read_bytes(), int(self.frame["label"][index])


def test_mounts_and_times_may_differ_and_content_may_not(tmp_path, folder):
    mounted = shutil.copytree(folder, tmp_path / "mnt" / "elsewhere", copy_function=shutil.copy)
    renamed, edited = (shutil.copytree(folder, tmp_path / name) for name in ("renamed", "edited"))
    (renamed / "class0" / "006.jpg").rename(renamed / "class0" / "007.jpg")
    data = bytearray((edited / "class0" / "000.jpg").read_bytes())
    data[len(data) // 2] ^= 1
    (edited / "class0" / "000.jpg").write_bytes(data)

    def rank_main(rank):
        os.environ["ONECOPY_DIR"] = str(tmp_path / f"machine{rank}")

        def listed(root):
            return onecopy.ImageList([(path, 0) for path in sorted(root.glob("*/*.jpg"))])

        def either(other):
            return other if rank else folder

        same = [onecopy.ImageFolder(either(mounted)), listed(either(mounted))]
        same.append(onecopy.cache(Listed(either(mounted)), "rows"))
        assert [warm(dataset).cached for dataset in same] == [12, 12, 12]
        assert all(same[2][index] == Listed(folder)[index] for index in range(12))
        different = [
            ("file names", onecopy.ImageFolder(either(renamed))),
            ("file names", listed(either(renamed))),
            ("file of sample 0", onecopy.ImageFolder(either(edited))),
            ("size=", onecopy.ImageFolder(folder, size=16 + rank)),
            ("version=", onecopy.ImageFolder(folder, version=f"v{rank}")),
            ("tables", onecopy.cache(Listed(either(mounted), relabel=rank == 1), "relabelled")),
            ("content of sample 1", onecopy.cache(support.Values([0, rank]), "values")),
            ("rank 0: 2; rank 1: 3", onecopy.cache(support.Values([0] * (2 + rank)), "values")),
            ("Subset", Subset(onecopy.ImageFolder(folder, size=8), [rank])),
        ]
        for cause, dataset in different:
            before, error = onecopy.stats(dataset), error_of(warm, dataset)
            assert "different datasets" in error and cause in error, error
            assert onecopy.stats(dataset) == before

    succeed(2, rank_main)


class Slow(support.Logged):
    def __getitem__(self, index):
        if index == 2:  # No probe meets it.
            time.sleep(7)
        return super().__getitem__(index)


def test_a_fill_may_outlast_both_timeouts(tmp_path):
    def rank_main(rank):
        cached = warm(opened(Slow(tmp_path, 60), tmp_path / str(rank))).cached
        dist.barrier()
        return cached

    assert succeed(2, rank_main, group_timeout_seconds=4, ONECOPY_TIMEOUT="3") == [60, 60]


def test_a_rank_that_never_calls_is_named_and_the_next_call_works(tmp_path, source):
    def rank_main(rank):
        dataset = opened(source, tmp_path / str(rank))
        error = error_of(warm, dataset) if rank != 1 else None
        dist.barrier()
        return error, warm(dataset).cached

    first, absent, third = succeed(3, rank_main, ONECOPY_TIMEOUT="2")
    assert first == third and "rank 1 did not call it within 2 s" in first[0]
    assert first[1] == absent[1] == 24


@pytest.mark.parametrize(("victim", "records"), [(2, 100), (2, 800), (0, 800)])
def test_a_rank_that_dies_is_named_and_the_caches_stay_valid(tmp_path, monkeypatch, victim, records):
    """Each machine reads 500 records, so a death at 100 is in the fill, and one at 800 in the exchange."""
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1024)
    source = support.Logged(tmp_path, 1500)

    def die(dataset):
        while onecopy.stats(dataset).cached < records:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)

    def rank_main(rank):
        dataset = opened(source, tmp_path / str(min(rank, 2) if victim == 0 else rank % 3))
        if rank == victim:
            threading.Thread(target=die, args=(dataset,), daemon=True).start()
        error = error_of(warm, dataset)
        onecopy.warm(dataset, workers=0, progress=False)
        return error, cached_and_right(dataset)

    results = launch(4, rank_main, ONECOPY_TIMEOUT="3")
    assert results.pop(victim) == DIED
    for error, cached in results:
        assert f"rank {victim} " in error and "died" in error and cached == 1500


def test_a_frozen_holder_of_the_store_is_an_error_not_a_hang(tmp_path):
    def rank_main(rank):
        dataset, pids = opened(Slow(tmp_path, 60), tmp_path / str(rank)), [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            threading.Timer(1, os.kill, (pids[0], signal.SIGSTOP)).start()
        error = error_of(warm, dataset)
        os.kill(pids[0], signal.SIGKILL)
        return error

    frozen, error = launch(2, rank_main, ONECOPY_TIMEOUT="2")
    assert frozen == DIED and "frozen" in error and "no answer within 4 s" in error


def test_one_machines_wrong_interface_is_not_taken_for_a_death(tmp_path, source):
    def rank_main(rank):
        dataset = opened(source, tmp_path / str(rank))
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        return error_of(warm, dataset)

    for error in succeed(3, rank_main, ONECOPY_TIMEOUT="3"):
        assert "rank 1" in error and "missing0" in error and "GLOO_SOCKET_IFNAME" in error
