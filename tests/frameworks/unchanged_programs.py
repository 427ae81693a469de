"""Programs as the frameworks' users write them, with tiny models. They know nothing of onecopy.

    python unchanged_programs.py DATA OUTPUT

They share a process, since their imports take longer than they do. Each rank saves what it saw in OUTPUT.
"""

import ctypes
import gc
import os
import random
import select
import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader
from torchvision import transforms as t

DATA, OUTPUT = map(Path, sys.argv[1:])
PHOTOS = DATA / "images"
FLOATS = [t.ToTensor(), t.Normalize([0.5], [0.5])]
# Python 3.11 can hang in a worker that is forked just after a collective of gloo's, so ranks use none.
WORKERS = 0 if "RANK" in os.environ else 2
_IN_ACCESS = 1


class Notes:
    """A program's batches, and whether any process reads a photo after the first epoch."""

    def __init__(self):
        self.batches, self._watch = [], None

    def batch(self, images, labels):
        self.batches.append((images, labels))  # Not copied: later batches must leave them as they are.

    def end_of_epoch(self):
        if distributed.is_initialized():
            distributed.barrier()
        if self._watch is None:
            libc = ctypes.CDLL(None)
            self._watch = libc.inotify_init()
            for photo in PHOTOS.rglob("*.jpg"):
                assert libc.inotify_add_watch(self._watch, bytes(photo), _IN_ACCESS) >= 0

    def finish(self):
        has_read = bool(select.select([self._watch], [], [], 0)[0])
        os.close(self._watch)
        if distributed.is_initialized():
            distributed.barrier()
        return {"batches": self.batches, "has_read_again": has_read}


def timm_loader(notes):
    from timm.data import create_dataset, create_loader

    options = {"color_jitter": 0, "num_workers": WORKERS, "distributed": distributed.is_initialized()}
    dataset = create_dataset("", str(PHOTOS))
    loader = create_loader(dataset, (3, 32, 32), 4, is_training=True, device=torch.device("cpu"), **options)
    for epoch in range(2):
        if distributed.is_initialized():
            loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            notes.batch(images, labels)
        notes.end_of_epoch()


def hugging_face_folder(steps):
    from datasets import load_dataset

    def prepare(rows):
        images = [steps(image.convert("RGB")) for image in rows["image"]]
        return {"pixel_values": images, "labels": rows["label"]}

    return load_dataset("imagefolder", data_dir=str(PHOTOS), split="train").with_transform(prepare)


def trainer(notes):
    import transformers as hf

    class Noting(hf.TrainerCallback):
        def on_epoch_end(self, *arguments, **more):
            notes.end_of_epoch()

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **small))
    model.register_forward_pre_hook(
        lambda module, _, batch: notes.batch(batch["pixel_values"], batch["labels"]), with_kwargs=True
    )
    arguments = hf.TrainingArguments(
        str(OUTPUT / "trainer"),
        num_train_epochs=2,
        per_device_train_batch_size=4,
        dataloader_num_workers=WORKERS,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    dataset = hugging_face_folder(t.Compose([t.RandomResizedCrop(32), t.RandomHorizontalFlip(), *FLOATS]))
    hf.Trainer(model, arguments, train_dataset=dataset, callbacks=[Noting()]).train()


def diffusion(notes):
    from accelerate import Accelerator
    from diffusers import DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    model = UNet2DModel(block_out_channels=[4], norm_num_groups=2, add_attention=False, **blocks)
    resize = t.Resize(24, interpolation=t.InterpolationMode.LANCZOS)
    dataset = hugging_face_folder(t.Compose([resize, t.RandomCrop(24), t.RandomHorizontalFlip(), *FLOATS]))
    accelerator, scheduler = Accelerator(cpu=True), DDPMScheduler()
    model, loader = accelerator.prepare(model, DataLoader(dataset, 4, shuffle=True, num_workers=WORKERS))
    for _ in range(2):
        for batch in loader:
            clean = batch["pixel_values"]
            noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),))
            guess = model(scheduler.add_noise(clean, noise, times), times).sample
            accelerator.backward(torch.nn.functional.mse_loss(guess, noise))
            notes.batch(clean, batch["labels"])
        notes.end_of_epoch()


def yolo(notes):
    """Two epochs of mosaics, and one after `close_mosaic` has replaced the workers."""
    import ultralytics
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Noting(DetectionTrainer):
        def get_dataloader(self, *arguments, **options):
            self.args.workers = WORKERS  # It would use none on a CPU.
            return super().get_dataloader(*arguments, **options)

        def preprocess_batch(self, batch):
            notes.batch(batch["img"], batch["bboxes"])
            return super().preprocess_batch(batch)

        def final_eval(self):
            """In a rank, it would ask for a GPU."""

    ultralytics.settings.update({key: False for key, value in ultralytics.settings.items() if value is True})
    model = ultralytics.YOLO(DATA / "model.yaml")
    model.add_callback("on_train_epoch_end", lambda _: notes.end_of_epoch())
    quiet = {"amp": False, "plots": False, "pretrained": False, "val": False}
    sizes = {"epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 2}
    model.train(
        Noting, data=DATA / "data.yaml", project=OUTPUT, exist_ok=True, device="cpu", **sizes, **quiet
    )


if __name__ == "__main__":
    rank, results = int(os.environ.get("RANK", 0)), {}
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    for program in (timm_loader, trainer, diffusion, yolo):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        program(notes := Notes())
        results[program.__name__] = notes.finish()
    torch.save(results, OUTPUT / f"rank{rank}.pt")
    if distributed.is_initialized():
        gc.collect()  # Models hold the group.
        distributed.destroy_process_group()
