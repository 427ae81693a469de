"""torchdata's `StatefulDataLoader` on data/train, which resumes in mid-epoch. Nothing is fused.

Start it with `torchrun --nproc-per-node=2`.
"""

import os

import torch
from torch.nn.functional import cross_entropy
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import v2

import onecopy

augment = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
train = onecopy.ImageFolder("data/train", transform=augment, size=40)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, len(train.classes)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

torch.distributed.init_process_group("gloo")
sampler = onecopy.DistributedSampler(train)
loader = StatefulDataLoader(train, batch_size=4, sampler=sampler, num_workers=1)
model = torch.nn.parallel.DistributedDataParallel(model)

first_epoch = 0
if os.path.exists("stateful.pt"):
    saved = torch.load("stateful.pt")
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    first_epoch = saved["epoch"]

for epoch in range(first_epoch, 3):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        if torch.distributed.get_rank() == 0:
            torch.save(
                {"model": model.state_dict(), "loader": loader.state_dict(), "epoch": epoch}, "stateful.pt"
            )
    if torch.distributed.get_rank() == 0:
        print(f"epoch {epoch}: {onecopy.stats(train)}")
