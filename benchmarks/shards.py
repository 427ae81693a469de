"""`Shards`: epochs beside `ImageFolder` and the `webdataset` package, and `warm` beside the storage's limit.

    python benchmarks/shards.py PHOTOS --disk 'COMMAND {} --' --network 'COMMAND {} --'

The COMMANDs are those of fill.py. The time of `warm` includes constructing the dataset and listing it.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import deque
from pathlib import Path

from common import check, copy_photos, finish
from fill import cold, sequential, timed, wrappers_in

IMAGES, SHARDS, BATCH, EPOCHS = 4096, 8, 64, 7
PATTERN, FIELDS = f"train-{{000..{SHARDS - 1:03}}}.tar", ("jpg;png", "cls")


def write_shards(images, folder):
    import webdataset

    folder.mkdir()
    with webdataset.ShardWriter(f"{folder}/train-%03d.tar", IMAGES // SHARDS, verbose=0) as writer:
        for path in sorted(images.rglob("*.jpg")):
            writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": int(path.parent.name[-2:])})


def epochs(images, shards):
    import webdataset
    from torch.utils.data import DataLoader
    from torchvision import transforms as t

    import onecopy

    normalize = t.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    augment = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), normalize])
    cores = min(SHARDS, len(os.sched_getaffinity(0)))

    def rate(loader):
        return IMAGES / timed(lambda: deque(loader, 0))

    stream = webdataset.WebDataset(f"{shards}/{PATTERN}", shardshuffle=SHARDS).shuffle(1000).decode("pil")
    stream = stream.to_tuple(*FIELDS).map_tuple(augment, None)
    streamed = rate(DataLoader(stream, BATCH, num_workers=cores))

    datasets = [
        onecopy.Shards(f"{shards}/{PATTERN}", FIELDS, augment, size=256),
        onecopy.ImageFolder(images, augment, size=256),
    ]
    for dataset in datasets:
        assert onecopy.warm(dataset, progress=False).cached == IMAGES
    loaders = [onecopy.Loader(dataset, BATCH, True, num_workers=cores) for dataset in datasets]
    ours, folder = map(max, zip(*([rate(loader) for loader in loaders] for _ in range(EPOCHS))))
    print(f"       images/s: Shards {ours:,.0f}, ImageFolder {folder:,.0f}, webdataset {streamed:,.0f}")
    check("Loader on Shards, against ImageFolder", f"{ours / folder:.2f} times", ours >= 0.9 * folder, 0.9)
    check("Loader on Shards, against webdataset", f"{ours / streamed:.0f} times", ours >= 30 * streamed, 30)


def warm(root):
    from onecopy import Shards, warm

    def run():
        assert warm(Shards(f"{root}/{PATTERN}", FIELDS), progress=False).cached == IMAGES

    return {"seconds": timed(run)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--disk")
    parser.add_argument("--network")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        images, shards, whole = (Path(scratch, name) for name in ("images", "shards", "whole"))
        copy_photos(args.photos, images, IMAGES)
        write_shards(images, shards)
        whole.mkdir()
        nbytes = (whole / "all.bin").write_bytes(b"".join(map(Path.read_bytes, shards.iterdir())))
        os.sync()
        for kind, wrapper in (wrappers_in(args) or {"local": ""}).items():
            limit = cold(wrapper, whole, "sequential", script=__file__)["seconds"]
            share = limit / cold(wrapper, shards, "warm", script=__file__)["seconds"]
            figure = f"{share:.0%} of the bandwidth, which is {nbytes / limit / 1e6:.0f} MB/s"
            check(f"{kind}: warm of shards", figure, share >= 0.8 or not wrapper, "80% on slow storage")
        for path in shards.iterdir():  # Streaming is measured at its best, from the page cache.
            path.read_bytes()
        epochs(images, shards)
    finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job = {"sequential": sequential, "warm": warm}[sys.argv[2]]
        print(json.dumps(job(Path(os.environ["SLOWFS"]))))
    else:
        main()
