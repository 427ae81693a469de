"""Sources and files for the tests. They live in a module so that spawned processes can import them."""

import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

ROOT = Path(__file__).parents[2]


def photo(seed, height=60, width=80):
    """An image with a photo's mix of smooth areas, edges and grain."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC), np.float32)
    for _ in range(4):
        top, left = rng.integers(height), rng.integers(width)
        pixels[top : top + height // 4, left : left + width // 4] = rng.integers(0, 256, 3)
    return Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8))


def make_folder(root, classes=3, each=4, height=60, width=80, ragged=True):
    for number in range(classes * each):
        folder = root / f"class{number % classes}"
        folder.mkdir(parents=True, exist_ok=True)
        extra = number % 5 * 3 if ragged else 0
        photo(number, height + extra, width - extra).save(folder / f"{number:03}.jpg", quality=90)
    return root


class Logged(Dataset):
    """Writes a line for each load, from any process. Samples named in the file `broken` fail."""

    def __init__(self, folder, length=24):
        self.log = str(folder / "loads")
        self.broken = str(folder / "broken")
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            log.write(f"{index} {os.getpid()}\n")
        if os.path.exists(self.broken) and str(index) in Path(self.broken).read_text().split():
            raise OSError("the mount is away")
        return self.expected(index)

    @staticmethod
    def expected(index):
        return np.full((40, 64), index, np.float16), index

    def fail(self, *indices):
        Path(self.broken).write_text(" ".join(map(str, indices)))

    def take_loads(self):
        """Return how often each sample was loaded since the last call."""
        log = Path(self.log)
        lines = log.read_text().splitlines() if log.exists() else []
        log.write_text("")
        self.pids = {int(line.split()[1]) for line in lines}
        return Counter(int(line.split()[0]) for line in lines)


class Values(Dataset):
    def __init__(self, values):
        self._box = {"values": values}  # Not a table, so that only probes tell two of these apart.

    def __len__(self):
        return len(self._box["values"])

    def __getitem__(self, index):
        return self._box["values"][index]


class Photos(Dataset):
    """A dataset as most people write one."""

    def __init__(self, transform, length=12, mode="RGB"):
        self.transform = transform
        self.mode = mode
        self.targets = [number % 3 for number in range(length)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = photo(index).convert(self.mode)
        return self.transform(image) if self.transform else image, self.targets[index]


def environment(**more):
    return {**os.environ, "PYTHONPATH": f"{ROOT}/src:{ROOT}/tests", "OMP_NUM_THREADS": "1", **more}


def start(code, *arguments, **options):
    """Start an unrelated Python process, with pipes to talk through."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=environment(), **pipes, **options)


def run(*arguments, ranks=None, **options):
    """Run Python, or torchrun with `ranks`, and return what it prints."""
    launcher = (
        ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        if ranks
        else []
    )
    command = [sys.executable, *launcher, *map(str, arguments)]
    variables = environment()
    if ranks:
        variables["PYTHONPATH"] += f":{ROOT}/tests/support/rank_site"
    result = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
