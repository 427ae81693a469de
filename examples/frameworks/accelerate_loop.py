"""Accelerate on data/train, which resumes in mid-epoch. Start it with `accelerate launch`."""

import os

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import onecopy

augment = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
train = onecopy.ImageFolder("data/train", transform=augment, size=40)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, len(train.classes)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
loader = onecopy.Loader(train, batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if os.path.exists("last"):
    accelerator.load_state("last")

for epoch in range(loader.state_dict()["epoch"], 3):
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(images), labels))
        optimizer.step()
        accelerator.save_state("last")
    accelerator.print(f"epoch {epoch}: {onecopy.stats(train)}")
