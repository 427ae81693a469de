"""DDP on data/train, which resumes in mid-epoch.

    torchrun --nproc-per-node=2 ddp.py

On GPUs, use "nccl" and pass `device=` to `Loader`.
"""

import os

import torch
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import onecopy

augment = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
train = onecopy.ImageFolder("data/train", transform=augment, size=40)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, len(train.classes)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

torch.distributed.init_process_group("gloo")
onecopy.warm(train, group=torch.distributed.group.WORLD)
loader = onecopy.Loader(train, batch_size=4, sampler=onecopy.DistributedSampler(train))
model = torch.nn.parallel.DistributedDataParallel(model)

if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])

for epoch in range(loader.state_dict()["epoch"], 3):
    loader.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        if torch.distributed.get_rank() == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "last.pt")
    if torch.distributed.get_rank() == 0:
        print(f"epoch {epoch}: {onecopy.stats(train)}")
del model  # It keeps gloo's threads running, and one that outlives Python can abort the process.
torch.distributed.destroy_process_group()
