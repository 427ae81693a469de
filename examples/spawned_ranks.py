"""Photos resized to 256x256 and cached during epoch 0, for `mp.spawn` ranks with workers.

    python examples/spawned_ranks.py FOLDER

The dataset crosses `spawn` as a handle, so every rank and worker reads and fills the same memory.
"""

import sys
from pathlib import Path

import torch.multiprocessing as mp
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import onecopy

RANKS = 2


class Faces(Dataset):
    def __init__(self, folder):
        self.paths = sorted(
            path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index]).convert("RGB").resize((256, 256))


def train(rank, dataset):
    sampler = onecopy.DistributedSampler(dataset, RANKS, rank)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        images = sum(len(batch) for batch in loader)
        sys.stdout.write(f"rank {rank}, epoch {epoch}: {images} images\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    augment = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    dataset = onecopy.cache(Faces(sys.argv[1]), "faces", transform=augment)
    mp.spawn(train, args=(dataset,), nprocs=RANKS)
    print(onecopy.stats(dataset))
