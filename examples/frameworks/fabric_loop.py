"""Fabric on data/train, with two ranks. It resumes in mid-epoch.

    python fabric_loop.py

The loader is not given to `fabric.setup_dataloaders`, whose wrapper would count epochs from 0 again.
"""

import os

import lightning
import torch
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import onecopy

augment = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
train = onecopy.ImageFolder("data/train", transform=augment, size=40)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, len(train.classes)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

fabric = lightning.Fabric(accelerator="cpu", devices=2)
fabric.launch()
model, optimizer = fabric.setup(model, optimizer)
loader = onecopy.Loader(train, batch_size=4, sampler=onecopy.DistributedSampler(train), device=fabric.device)

state = {"model": model, "optimizer": optimizer, "loader": loader}
if os.path.exists("fabric.ckpt"):
    fabric.load("fabric.ckpt", state)

for epoch in range(loader.state_dict()["epoch"], 3):
    loader.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(images), labels))
        optimizer.step()
        fabric.save("fabric.ckpt", state)
    fabric.print(f"epoch {epoch}: {onecopy.stats(train)}")
