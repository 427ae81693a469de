"""Hugging Face's `Trainer` on data/train, with a `Loader`.

`resume_from_checkpoint` goes on with the very batches that the first run would have had.
`get_eval_dataloader` and `get_test_dataloader` can be replaced in the same way.
"""

import datasets
import torch
import transformers
from torchvision import transforms

import onecopy

augment = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])


def preprocess(rows):
    return {
        "pixel_values": [augment(image.convert("RGB")) for image in rows["image"]],
        "labels": rows["label"],
    }


def collate(samples):
    return {name: torch.utils.data.default_collate([each[name] for each in samples]) for name in samples[0]}


rows = datasets.load_dataset("imagefolder", data_dir="data")["train"]
train = onecopy.cache(rows.with_transform(preprocess), "train")


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        loader = onecopy.Loader(
            self.train_dataset, self.args.train_batch_size, shuffle=True, collate_fn=self.data_collator
        )
        return self.accelerator.prepare(loader)


config = transformers.ResNetConfig(
    embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=len(rows.unique("label"))
)
arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, save_steps=4, report_to=[])
model = transformers.ResNetForImageClassification(config)
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=train)
trainer.train()
