"""Training on a GPU, and how loading grows with the cores. It uses all the cores that it sees.

    python benchmarks/gpu.py PHOTOS [training] [scaling] [--ways WAY ...]

Each contender has a process of its own. A figure is the rate of the epochs after the first.
"""

import argparse
import multiprocessing
import os
import tempfile
import time

from common import check, copy_photos, finish, in_own_process, read_all
from loader import recipe
from recipes import timm_recipe

IMAGES, BATCH = 16_384, 256
LEAST_SECONDS = 2
MODELS = "resnet18", "resnet50"
WAYS = "no loading", "stock", "run", "files", "size=256", "timm"
CORES = len(os.sched_getaffinity(0))


def make_loader(way, folder, workers, device):
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    import onecopy

    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which a spawned process loses.
    options = {"num_workers": workers, "persistent_workers": True}
    if way == "no loading":
        images = torch.randn(BATCH, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
        return [(images, torch.randint(32, (BATCH,), device=device))] * (IMAGES // BATCH)
    if way in ("stock", "run"):
        if way == "run":
            onecopy.install()
        dataset = ImageFolder(folder, recipe("floats"))
        return DataLoader(dataset, BATCH, True, pin_memory=device == "cuda", **options)
    transform = timm_recipe() if way == "timm" else recipe("floats")
    dataset = onecopy.ImageFolder(folder, transform, size=None if way == "files" else 256)
    return onecopy.Loader(dataset, BATCH, True, device=device, **options)


def rate_of(loader, step):
    """Return the images a second, after a first epoch. The GPU must have finished them."""
    import torch

    def epoch():
        for batch in loader:
            step(*batch)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    epoch()
    epochs, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < LEAST_SECONDS:
        epoch()
        epochs += 1
    return epochs * IMAGES / seconds


def train_each(way, folder):
    loader = make_loader(way, folder, CORES, "cuda")
    return {name: train(loader, name) for name in MODELS}


def train(loader, name):
    """Return the images a second, and the mean loss at the end of the second epoch."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=32).to("cuda", memory_format=torch.channels_last)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, 0.9, fused=True), []

    def step(images, labels):
        images = images.to("cuda", non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels.to("cuda", non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    return rate_of(loader, step), torch.stack(losses[2 * len(loader) - 10 : 2 * len(loader)]).mean().item()


def load(way, folder, counts, device):
    """Return the rate for each number of workers. The earlier loaders keep the cache filled."""
    loaders = [make_loader(way, folder, workers, device) for workers in counts]
    return [rate_of(loader, lambda images, _: images.to(device, non_blocking=True)) for loader in loaders]


def training(folder, ways):
    results = {}
    for way in ways:
        read_all(folder)
        results[way] = in_own_process(train_each, way, folder)
        for model, (rate, loss) in results[way].items():
            print(f"       {model}, {way}: {rate:,.0f} images/s, loss {loss:.2f}", flush=True)
    for model in MODELS if {"no loading", "size=256"} <= results.keys() else ():
        share = results["size=256"][model][0] / results["no loading"][model][0]
        check(f"{model} over the GPU's own rate", f"{share:.3f} times", share >= 0.95, 0.95)


def scaling(folder, ways):
    counts = [CORES >> shift for shift in range(CORES.bit_length())]
    for way, device, own in [
        ("size=256", "cuda", counts),
        ("size=256", "cpu", counts),
        ("timm", "cuda", counts[:3]),
        ("files", "cuda", counts[:3]),
        ("run", "cuda", counts[:3]),
        ("stock", "cuda", counts[:1]),
    ]:
        if way in ways:
            read_all(folder)
            rates = zip(own, in_own_process(load, way, folder, own, device))
            figures = ", ".join(f"{rate:,.0f} with {workers}" for workers, rate in rates)
            print(f"       {way}, to {device}: {figures} images/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("parts", nargs="*", default=["training", "scaling"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        images = copy_photos(args.photos, f"{scratch}/images", IMAGES)
        os.sync()
        for part in args.parts:
            {"training": training, "scaling": scaling}[part](images, args.ways)
    finish()
