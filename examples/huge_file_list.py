"""A huge list of (file name, label) rows in two .npy files, and ranks with no common parent.

    torchrun --standalone --nproc-per-node 8 examples/huge_file_list.py [NAMES.npy LABELS.npy]

Built in each rank, the list would be in RAM eight times. Here one rank builds it, and all read that copy.
Without arguments, the example writes a small list of its own.
"""

import os
import sys
import tempfile
from itertools import islice

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import onecopy


class Listed(Dataset):
    """One way: let onecopy read the files."""

    def __init__(self, names, labels):
        self.rows = onecopy.read_file_list(names, labels)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]  # A real dataset would open the file here.


class HandMade(Dataset):
    """The other: keep the class that you have, and construct it through `once`."""

    def __init__(self, names, labels):
        self.rows = list(zip(np.load(names).astype(str).tolist(), np.load(labels).tolist()))
        self.built_by = dist.get_rank()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def write_small_list(folder, count=100_000):
    files = [os.path.join(folder, "names.npy"), os.path.join(folder, "labels.npy")]
    np.save(files[0], [f"train/{row // 1000:04}/{row}.jpg" for row in range(count)])
    np.save(files[1], np.arange(count) // 1000)
    return files


def main(files):
    for dataset in (Listed(*files), onecopy.once(HandMade)(*files)):
        sampler = onecopy.DistributedSampler(dataset)  # Torch's would build a list of indices in each rank.
        loader = DataLoader(dataset, batch_size=256, sampler=sampler, num_workers=1)
        read = sum(len(labels) for _, labels in islice(loader, 10))
        builder = f", built by rank {dataset.built_by}" if isinstance(dataset, HandMade) else ""
        sys.stdout.write(
            f"rank {dist.get_rank()}, {type(dataset).__name__}: read {read} of {len(dataset)} rows, "
            f"{dataset.rows.nbytes / len(dataset):.1f} shared bytes a row{builder}\n"
        )
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")  # For the example's own sake: onecopy needs no process group.
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [sys.argv[1:] or (write_small_list(scratch) if dist.get_rank() == 0 else None)]
        dist.broadcast_object_list(chosen)
        main(chosen[0])
    dist.destroy_process_group()
