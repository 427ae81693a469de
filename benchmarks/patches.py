"""What a patch of a cached volume costs, beside the same patch from the file's mapping.

    python benchmarks/patches.py

Each read finds the volume anew, cuts 4 MB out of its 113 MB at a random place, and copies that. The figures
are the least mean CPU time of several rounds, in which the ways take turns.
"""

import tempfile
import time

import nibabel
import numpy as np
import torch
from common import check, finish
from torch.utils.data import DataLoader

import onecopy

SHAPE, SIDE = (4, 192, 192, 192), 64
ROUNDS, READS = 7, 20


def crop(volume):
    x, y, z = np.random.randint(0, SHAPE[1] - SIDE, 3).tolist()
    patch = volume[:, x : x + SIDE, y : y + SIDE, z : z + SIDE]
    return patch.clone() if isinstance(patch, torch.Tensor) else np.array(patch)


def crop_nifti(volume):
    x, y, z = np.random.randint(0, SHAPE[1] - SIDE, 3).tolist()
    return np.array(volume[x : x + SIDE, y : y + SIDE, z : z + SIDE])


def load_tensor(path):
    return torch.from_numpy(np.load(path))


class Volumes:
    def __init__(self, path, transform=None):
        self.paths, self.transform = [path], transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        volume = np.load(self.paths[index])
        return self.transform(volume) if self.transform else volume


def compare(ways):
    """Return the milliseconds of each way, of which the first is the file's mapping."""
    rounds = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, read in ways.items():
            started = time.process_time()
            for _ in range(READS):
                read()
            rounds[name].append((time.process_time() - started) / READS * 1000)
    return {name: min(costs) for name, costs in rounds.items()}


def report(costs):
    (peer, mapped), *ours = costs.items()
    print(f"       {peer}: {mapped:.2f} ms")
    for name, cost in ours:
        check(name, f"{cost:.2f} ms, {cost / mapped:.2f} times", cost <= 2 * mapped, "at most 2")


class Comparison:
    """A dataset whose one sample is a comparison, since `run` serves readers only inside a loader."""

    def __init__(self, ways):
        self.ways = ways

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return compare(self.ways)


def main(folder):
    torch.set_num_threads(1)
    npy, nii, packed = (f"{folder}/volume.{suffix}" for suffix in ("npy", "nii", "nii.gz"))
    volume = np.zeros(SHAPE, np.float32)
    volume[:, ::7] = 1
    np.save(npy, volume)
    for path in nii, packed:
        nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), path)
    mapped = {"the file's mapping": lambda: crop(np.load(npy, mmap_mode="r"))}

    array, tensor = onecopy.memoize(np.load), onecopy.memoize(load_tensor)
    whole = onecopy.cache(Volumes(npy), "whole")
    with_transform = onecopy.cache(Volumes(npy), "transform", transform=crop)
    with_own = onecopy.cache(Volumes(npy, crop), "own")
    ways = {
        "memoize, an array": lambda: crop(array(npy)),
        "memoize, a tensor": lambda: crop(tensor(npy)),
        "cache": lambda: crop(whole[0]),
        "cache with transform=": lambda: with_transform[0],
        "cache of a source with a random crop": lambda: with_own[0],
    }
    report(compare(mapped | ways))

    volume_offset, stored_shape = nibabel.load(nii).dataobj.offset, SHAPE[::-1]

    def mapped_nifti():
        nibabel.load(nii)
        return crop_nifti(np.memmap(nii, np.float32, "c", volume_offset, stored_shape, "F"))

    for_nibabel = {
        "nibabel.load, and the file's mapping": mapped_nifti,
        "run, nibabel's whole array": lambda: crop_nifti(np.asanyarray(nibabel.load(nii).dataobj)),
        "run, a slice of nibabel's proxy": lambda: crop_nifti(nibabel.load(nii).dataobj),
        "run, the same of a .nii.gz": lambda: crop_nifti(nibabel.load(packed).dataobj),
    }
    installed = onecopy.install()
    for ways in mapped | {"run, np.load": lambda: crop(np.load(npy))}, for_nibabel:
        report(*DataLoader(Comparison(ways), batch_size=None))
    installed.uninstall()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
    finish()
