"""Lightning's `Trainer` on data/train, with two ranks. It resumes in mid-epoch."""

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


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def train_dataloader(self):
        return onecopy.Loader(train, batch_size=4, shuffle=True)

    def training_step(self, batch):
        images, labels = batch
        return cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return optimizer


checkpoint = lightning.pytorch.callbacks.ModelCheckpoint(
    ".", "last", every_n_train_steps=1, enable_version_counter=False
)
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, callbacks=[checkpoint], logger=False)
trainer.fit(Classifier(), ckpt_path="last.ckpt" if os.path.exists("last.ckpt") else None)
