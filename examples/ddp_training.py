"""Images of any size, cached as they are on disk, for DDP ranks that reshuffle every epoch.

torchrun --standalone --nproc-per-node 2 examples/ddp_training.py FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torchvision import transforms

import onecopy

if len(sys.argv) < 2 or "LOCAL_RANK" not in os.environ:
    sys.exit(__doc__)

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

augment = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
train = onecopy.ImageFolder(sys.argv[1], transform=augment)
sampler = onecopy.DistributedSampler(train)
loader = onecopy.Loader(train, batch_size=32, sampler=sampler, device=device)

layers = (
    nn.Conv2d(3, 8, 8, 8),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(8, len(train.classes)),
)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}, {onecopy.stats(train)}")

if dist.get_rank() == 0:
    print(loader.explain())
del model  # It keeps gloo's threads running, and one that outlives Python can abort the process.
dist.destroy_process_group()
