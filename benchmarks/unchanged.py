"""A script under `onecopy run` beside the same script alone, in the stock DataLoader with two workers.

    python benchmarks/unchanged.py PHOTOS [ROW ...] [--rounds 3] [--images 2560]

Both stay alive and take turns at whole epochs. A ratio is the median of the rounds' ratios. The first epoch
is measured once. Start no other job under `run` meanwhile, since it would share the cache.

crop               torchvision's ImageFolder with a random resized crop to 224, a flip and normalised float32
resize-in-getitem  a dataset that resizes to 256 with Lanczos, and then crops, flips and normalises
resize-in-compose  ImageFolder with Resize(256) and RandomCrop(224) in place of the resized crop
timm               timm's dataset with rand-m9-mstd0.5-inc1, bicubic, and erasing
ultralytics        its loader of 640-pixel mosaics over 640 files, also beside its cache="ram". For 2 ranks,
                   the cache's bytes over the decoded photos', and each job's RAM without batches in flight
reads              the bytes read from storage in a second epoch, with the files dropped from the page cache
unknown            a TensorDataset of 32,000 rows of 64 bytes, also with no workers, in 9 rounds
start-up           the best of 4 runs of an empty script, and of one that takes one batch, with modules
                   compiled beforehand, as pip leaves them
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil
from common import check, copy_photos, finish, read_all
from PIL import Image

from onecopy.memory.inventory import inventory

JOB = str(Path(__file__).with_name("unchanged_job.py"))
ALONE, UNDER_RUN = [], [sys.executable, "-m", "onecopy", "run", "--quiet"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
LOADERS = {"new workers": 0, "persistent workers": 1, "no workers": 2}  # As the job numbers them.
FEW_IMAGES = 640  # For the rows in which the length of an epoch does not matter.
ONE_BATCH = """
import sys, torch
from torchvision import datasets, transforms as t
steps = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor()])
next(iter(torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], steps), 8, num_workers=2)))
"""


class Job:
    def __init__(self, process, ranks, log):
        self.process, self.ranks, self.log = process, ranks, log

    def answers(self):
        lines = [self.process.stdout.readline() for _ in range(self.ranks)]
        if not all(lines):
            self.log.seek(0)
            sys.exit(f"{self.process.args} failed:\n{self.log.read()[-6000:]}")
        return lines

    def epoch(self, loader="new workers"):
        self.process.stdin.write(str(LOADERS[loader]).encode() * self.ranks)
        return json.loads(self.answers()[0])

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def wait_until_idle(self):
        """Workers that run ahead would take time from the other job."""
        before = None
        while before is None or cpu_seconds(self.family()) - before > 0.015:
            before = cpu_seconds(self.family())
            time.sleep(0.1)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


@contextmanager
def jobs(folder, *contenders, ranks=1):
    """Start a job for each pair of a command's prefix and a dataset. They end with the block."""
    with ExitStack() as stack:
        started = []
        for prefix, dataset in contenders:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [*prefix, sys.executable, *(TORCHRUN if ranks > 1 else []), JOB, dataset, folder]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            started.append(Job(stack.enter_context(psutil.Popen(command, **pipes)), ranks, log))
            started[-1].answers()  # One at a time, since Ultralytics writes a list of labels beside them.
        yield started


def take_turns(started, folder, rounds, loader="new workers"):
    """Return each job's rate in each round."""
    rates = {job: [] for job in started}
    for number in range(rounds):
        for job in started[:: -1 if number % 2 else 1]:
            read_all(folder)
            rates[job].append(job.epoch(loader)["rate"])
            job.wait_until_idle()
    return list(rates.values())


def compare(what, theirs, ours, target=None, peer="alone"):
    ratio = statistics.median(one / other for one, other in zip(ours, theirs))
    rates = f"{statistics.median(ours):,.0f} samples/s under run, {statistics.median(theirs):,.0f} {peer}"
    if target:
        check(what, f"{ratio:.2f} times; {rates}", ratio >= target, target)
    else:
        print(f"       {what}: {ratio:.2f} times; {rates}", flush=True)


def recipe(name, target, args, scratch):
    folder = copy_photos(args.photos, scratch, args.images)
    with jobs(folder, (ALONE, name), (UNDER_RUN, name)) as pair:
        compare(f"{name}, first epoch", *take_turns(pair, folder, 1))
        for loader in ("new workers", "persistent workers"):
            compare(f"{name}, {loader}", *take_turns(pair, folder, args.rounds, loader), target)


def unknown(args, scratch):
    with jobs(scratch, (ALONE, "rows"), (UNDER_RUN, "rows")) as pair:
        for loader in LOADERS:
            compare(f"tiny rows, {loader}", *take_turns(pair, scratch, 3 * args.rounds, loader), 0.97)


def forget(folder):
    """Take a folder out of the page cache, so that a read of it reaches the storage."""
    os.sync()
    for path in Path(folder).rglob("*.jpg"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reads(args, scratch):
    folder = copy_photos(args.photos, scratch, FEW_IMAGES // 2)
    for name in ("crop", "resize-in-getitem"):
        with jobs(folder, (ALONE, name), (UNDER_RUN, name)) as pair:
            counts = []
            for job in pair:
                job.epoch()
                forget(folder)
                counts.append(job.epoch()["read"])
        alone, ours = counts
        if not alone:
            print(f"       {scratch} shows no reads. Set TMPDIR to a folder on a disk.")
            return
        check(f"{name}, bytes read in the second epoch", f"{ours:,} under run, {alone:,} alone", not ours, 0)


def start_up(args, scratch):
    # As pip does at an install. A checkout under PYTHONDONTWRITEBYTECODE would compile at each start.
    compileall.compile_dir(Path(find_spec("onecopy").origin).parent, quiet=1)
    folder = copy_photos(args.photos, scratch, 32)
    for what, code in {"an empty script": "", "a script that takes one batch": ONE_BATCH}.items():
        Path(scratch, "script.py").write_text(code)
        seconds = [[], []]
        for _ in range(args.rounds + 1):
            for prefix, times in zip((ALONE, UNDER_RUN), seconds):
                started = time.perf_counter()
                subprocess.run([*prefix, sys.executable, Path(scratch, "script.py"), folder], check=True)
                times.append(time.perf_counter() - started)
        alone, ours = map(min, seconds)
        check(f"start-up of {what}", f"{ours - alone:.2f} s more than {alone:.2f}", ours - alone <= 0.3, 0.3)


def detection_folder(photos, scratch):
    """Photos with a box each. All differ in their last bytes, as `imdecode` is served by content."""
    folder = copy_photos(photos, Path(scratch, "images"), FEW_IMAGES, classes=1)
    Path(scratch, "labels/class00").mkdir(parents=True)
    for path in Path(folder).rglob("*.jpg"):
        data, comment = path.read_bytes(), b"\xff\xfe\x00\x08" + path.stem.encode()
        path.write_bytes(data[: data.rindex(b"\xff\xd9")] + comment + b"\xff\xd9")
        Path(scratch, "labels/class00", f"{path.stem}.txt").write_text("0 0.5 0.5 0.4 0.6\n")
    return folder


def ram_of(job):
    """Return the bytes of a job's caches, and of all its RAM. Pages that processes share count once."""
    pids = {process.pid for process in job.family()}
    caches, private = sum(entry.nbytes for entry in inventory() if entry.pids & pids), 0
    for pid in pids:
        words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
        private += 1024 * int(words[words.index("Pss_Anon:") + 1])
    return caches, caches + private


def ultralytics(args, scratch):
    if not find_spec("ultralytics"):
        print("       ultralytics is not installed")
        return
    os.environ.update(YOLO_CONFIG_DIR=scratch, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    folder = detection_folder(args.photos, scratch)
    contenders = [(ALONE, "ultralytics"), (ALONE, "ultralytics-ram"), (UNDER_RUN, "ultralytics")]
    with jobs(folder, *contenders) as started:
        take_turns(started, folder, 1)
        alone, in_ram, ours = take_turns(started, folder, args.rounds)
    compare("Ultralytics", alone, ours)
    compare('Ultralytics over its cache="ram"', in_ram, ours, 1, 'with cache="ram"')

    with jobs(folder, *contenders[1:], ranks=2) as pair:
        take_turns(pair[:1], folder, 1)
        take_turns(pair[1:], folder, 2)  # By now the ranks have read many of the same files.
        (_, theirs), (caches, total) = map(ram_of, pair)
    copies = caches / sum(
        3 * image.width * image.height for image in map(Image.open, Path(folder).rglob("*.jpg"))
    )
    figure = f'{copies:.2f}; the job takes {total / 1e9:.2f} GB, and {theirs / 1e9:.2f} with cache="ram"'
    check(
        "Ultralytics, copies of the pixels for 2 ranks",
        figure,
        0.1 < copies <= 1.03,
        "at most 1.03, and not empty",
    )


TARGETS = {"crop": 5, "resize-in-getitem": 18, "resize-in-compose": 18, "timm": 4.5}
ROWS = {name: partial(recipe, name, target) for name, target in TARGETS.items()}
ROWS |= {"ultralytics": ultralytics, "reads": reads, "unknown": unknown, "start-up": start_up}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=2560)
    args = parser.parse_intermixed_args()
    if strangers := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {strangers[0]}. Choose from {', '.join(ROWS)}.")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    for row in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[row](args, scratch)
    finish()
