"""The targets for several machines, each played by a process with a cache directory of its own.

python benchmarks/cluster.py [--megabytes 400] [--sample-kb 110] [--repeats 3] [--directory /dev/shm]
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from common import check, finish, status_bytes
from PIL import Image

import onecopy
from onecopy.fill.cluster.transfer import CHUNK_BYTES

MACHINES = 4
FILES = 800


class Noise:
    """Samples that cost nothing to make, so that only the exchange is timed."""

    def __init__(self, length, sample_bytes):
        self.length = length
        self.sample_bytes = sample_bytes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.sample_bytes, index % 251, np.uint8)


class Storage:
    """Counts the bytes that this process reads from the files under a folder, by watching `os`."""

    def __init__(self, root):
        self.root = root
        self.size = sum(path.stat().st_size for path in root.glob("*/*"))
        self.counts = []
        for name, size in (("pread", len), ("preadv", int)):
            setattr(os, name, self._counting(getattr(os, name), size, str(root)))

    def _counting(self, read, size, root):
        def counted(fd, *arguments):
            result = read(fd, *arguments)
            if os.readlink(f"/proc/self/fd/{fd}").startswith(root):
                self.counts.append(size(result))
            return result

        return counted

    def take_share(self):
        total = torch.tensor(sum(self.counts))
        self.counts.clear()
        dist.all_reduce(total)
        return int(total) / self.size

    def share_read_by_warm(self, directory, group):
        with closing(onecopy.ImageFolder(self.root, directory=directory)) as dataset:
            onecopy.warm(dataset, group=group, progress=False)
        return self.take_share()

    def shares_read_by_epochs(self, directory, sampler_type):
        """Each machine has room for 30% of the data."""
        dataset = onecopy.ImageFolder(self.root, directory=directory, max_bytes=int(0.3 * self.size))
        sampler, shares = sampler_type(dataset), []
        with closing(dataset), warnings.catch_warnings():
            warnings.simplefilter("ignore", onecopy.OnecopyWarning)
            for epoch in range(3):
                sampler.set_epoch(epoch)
                for index in sampler:
                    dataset[index]
                shares.append(self.take_share())
        return shares


def timed(function, *arguments, **options):
    dist.barrier()
    started = time.perf_counter()
    function(*arguments, **options)
    dist.barrier()
    return time.perf_counter() - started


def bare(nbytes, directory=None):
    """Broadcast the bytes, a part from each machine. With `directory`, receivers also keep them there."""
    buffer = torch.zeros(CHUNK_BYTES, dtype=torch.uint8)
    chunks = -(-nbytes // CHUNK_BYTES)
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for number in range(chunks):
            sender, size = number * MACHINES // chunks, min(CHUNK_BYTES, nbytes - number * CHUNK_BYTES)
            dist.broadcast(buffer[:size], sender)
            if directory and sender != dist.get_rank():
                file.write(buffer[:size].numpy())


def exchange(options, directory, megabytes):
    """Return the bytes, the seconds of warm and of its two peers, and the most private memory it added."""
    length = megabytes * 1000 // options.sample_kb
    dataset = onecopy.cache(Noise(length, options.sample_kb * 1000), "noise", directory=directory)
    part = np.array_split(np.arange(length), MACHINES)[dist.get_rank()]
    onecopy.warm(dataset, sampler=part, workers=0, progress=False)
    readings, done = [status_bytes("RssAnon")], threading.Event()

    def watch():
        while not done.wait(0.02):
            readings.append(status_bytes("RssAnon"))

    threading.Thread(target=watch).start()
    seconds = timed(onecopy.warm, dataset, group=dist.group.WORLD, progress=False)
    done.set()
    held = onecopy.stats(dataset)
    if held.cached != length:
        raise SystemExit(f"only {held}: lower --megabytes, or choose a larger --directory")
    dataset.close()
    growth = torch.tensor(max(readings) - readings[0])
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    return held.nbytes, seconds, timed(bare, held.nbytes), timed(bare, held.nbytes, directory), int(growth)


def machine(rank, options, root, caches):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=MACHINES)
    directory = caches / str(rank)
    warnings.filterwarnings("ignore", ".*another directory")  # which is what makes each rank a machine
    if rank:  # Every rank has the same figures, or nearly.
        sys.stdout = io.StringIO()

    for megabytes in (options.megabytes // 4, options.megabytes):
        runs = [exchange(options, directory, megabytes) for _ in range(options.repeats)]
        ours, gloo, kept = (statistics.median(run[0] / run[i] / 1e6 for run in runs) for i in (1, 2, 3))
        figure = f"{ours:.0f} MB/s, bare gloo broadcasts {gloo:.0f} MB/s, ratio {ours / gloo:.2f}"
        check(f"exchange of {megabytes} MB", figure, ours >= 0.7 * gloo, "at least 0.70")
        print(f"       bare broadcasts written to the directory: {kept:.0f} MB/s, ratio {ours / kept:.2f}")
        added = max(run[4] for run in runs) / 1e6
        check("private memory that it adds", f"{added:.0f} MB", added < 256, "under 256 MB")

    storage = Storage(root / "photos")
    alone, together = (storage.share_read_by_warm(directory, group) for group in (None, dist.group.WORLD))
    figure = f"{together:.4f} times the dataset; {alone:.2f} without group="
    check("read from storage by warm(group=)", figure, 1 <= together <= 1.02, "at most 1.02")

    plain = storage.shares_read_by_epochs(directory, onecopy.DistributedSampler)
    first, *later = storage.shares_read_by_epochs(directory, onecopy.MachineSampler)
    figure = f"{first:.2f} of the dataset, then {sum(later):.4f}; DistributedSampler {plain[-1]:.2f} an epoch"
    check("read from storage under MachineSampler", figure, first >= 1 and not any(later), "0 after epoch 0")
    dist.destroy_process_group()
    if rank == 0:
        finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--megabytes", type=int, default=400, help="of the dataset; each machine holds it all"
    )
    parser.add_argument("--sample-kb", type=int, default=110)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", default="/dev/shm", help="where the machines keep their caches")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory(dir=options.directory) as caches:
        folder, rng = Path(root, "photos", "class"), np.random.default_rng(0)
        folder.mkdir(parents=True)
        for number in range(FILES):
            Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)).save(folder / f"{number}.jpg")
        arguments = options, Path(root).resolve(), Path(caches)
        try:
            torch.multiprocessing.start_processes(machine, arguments, MACHINES, start_method="fork")
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
