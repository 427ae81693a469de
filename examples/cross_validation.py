"""Several image folders at 128x128, and ten cross-validation runs that read the disks once.

    for fold in 0 1 2 3 4 5 6 7 8 9; do python examples/cross_validation.py $fold FOLDER_A FOLDER_B; done
    onecopy rm FOLDER_A; onecopy rm FOLDER_B

The first run fills the caches at the storage's full speed and keeps them. The other nine find them full.
"""

import sys

import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms

import onecopy

FOLDS = 10


def main(fold, folders):
    augment = transforms.Compose([transforms.RandomCrop(128, padding=8), transforms.ToTensor()])
    parts = [onecopy.ImageFolder(folder, augment, size=(128, 128), keep=True) for folder in folders]
    everything = ConcatDataset(parts)
    unaugmented = ConcatDataset([part.with_transform(transforms.ToTensor()) for part in parts])

    found = onecopy.stats(everything).cached
    onecopy.warm(everything)

    order = torch.randperm(len(everything), generator=torch.Generator().manual_seed(0)).tolist()
    train = Subset(everything, [index for at, index in enumerate(order) if at % FOLDS != fold])
    validation = Subset(unaugmented, order[fold::FOLDS])

    device = "cuda" if torch.cuda.is_available() else "cpu"
    trained = sum(len(images) for images, _ in onecopy.Loader(train, 64, shuffle=True, device=device))
    validated = sum(len(images) for images, _ in onecopy.Loader(validation, 64, device=device))
    print(f"fold {fold}: found {found} cached, trained on {trained}, validated on {validated}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(int(sys.argv[1]), sys.argv[2:])
