"""Other loaders, set up as their documentation says. Each function returns one that runs an epoch.

All do a random crop to 224 and a flip, in batches of 64, on two threads. With `jitter`, they go on with their
nearest steps to `ColorJitter(0.4, 0.4, 0.4, 0.1)`, and give normalised floats.
"""

import importlib.util
import math
import random
import tarfile
from pathlib import Path

BATCH, THREADS = 64, 2
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
MODULES = {"ffcv": "ffcv", "turboloader": "turboloader", "dali": "nvidia.dali", "spdl": "spdl.io"}


def installed(peer):
    try:
        return importlib.util.find_spec(MODULES[peer]) is not None
    except ModuleNotFoundError:
        return False


def ffcv(folder, scratch, mode, jitter=False):
    """FFCV has no step for hue."""
    import numpy as np
    from ffcv import transforms as f
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter
    from torchvision import datasets, transforms

    path = f"{scratch}/{mode}.beton"
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    source = datasets.ImageFolder(folder, transforms.Resize(256))
    DatasetWriter(path, fields, num_workers=THREADS).from_indexed_dataset(source)
    image = [RandomResizedCropRGBImageDecoder((224, 224)), f.RandomHorizontalFlip()]
    if jitter:
        image += [step(0.4, p=1) for step in (f.RandomBrightness, f.RandomContrast, f.RandomSaturation)]
        image += [f.NormalizeImage(np.array(MEAN), np.array(STD), np.float32)]
    pipelines = {"image": [*image, f.ToTensor(), f.ToTorchImage()], "label": [IntDecoder(), f.ToTensor()]}
    loader = Loader(path, BATCH, THREADS, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: sum(len(images) for images, _ in loader)


def turboloader(folder, scratch, mode):
    import turboloader

    archive = f"{scratch}/{mode}.tar"
    with tarfile.open(archive, "w") as tar:
        for path in sorted(Path(folder).rglob("*.jpg")):
            tar.add(path, path.name)
    options = {"batch_size": BATCH, "shuffle": True, "image_size": 224, "train_aug": True, "hflip_prob": 0.5}
    if mode == "raw":
        turboloader.preprocess_to_tbl(archive, f"{scratch}/raw.tbl", image_size=256, num_workers=THREADS)
        loader = turboloader.TblRawImageLoader(f"{scratch}/raw.tbl", **options)
    else:
        normalize = turboloader.ImageNetNormalize()
        loader = turboloader.DataLoader(
            archive, num_workers=THREADS, output_format="pytorch", transform=normalize, **options
        )
    return lambda: sum(len(images) for images, _ in loader)


def dali(folder, scratch, mode, jitter=False):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=THREADS, device_id=None)
    def graph():
        files, labels = fn.readers.file(file_root=folder, random_shuffle=True, name="files")
        images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], output_type=types.RGB)
        images = fn.resize(images, size=[224, 224])
        output = {"dtype": types.UINT8}
        if jitter:
            factors = {
                name: fn.random.uniform(range=[0.6, 1.4]) for name in ("brightness", "contrast", "saturation")
            }
            images = fn.color_twist(images, hue=fn.random.uniform(range=[-36, 36]), **factors)
            output = {"dtype": types.FLOAT, "mean": MEAN, "std": STD}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **output), labels

    pipeline = graph()
    pipeline.build()
    return lambda: sum(len(pipeline.run()[0]) for _ in range(pipeline.epoch_size("files") // BATCH))


def ffmpeg_filters(jitter):
    """Draw one image's steps. They work on the decoder's YUV planes, before they become RGB."""
    area, ratio = random.uniform(0.08, 1), math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    size = f"w='min(iw,sqrt(iw*ih*{area * ratio}))':h='min(ih,sqrt(iw*ih*{area / ratio}))'"
    steps = [f"crop={size}:x=(iw-ow)*{random.random()}:y=(ih-oh)*{random.random()}"]
    steps += ["scale=224:224:flags=bilinear", *["hflip"] * random.getrandbits(1)]
    if jitter:
        brightness, contrast, saturation = (random.uniform(0.6, 1.4) for _ in range(3))
        steps += [f"eq=brightness={(brightness - 1) / 2}:contrast={contrast}"]
        steps += [f"hue=h={random.uniform(-36, 36)}:s={saturation}"]
    return ",".join([*steps, "format=rgb24"])


def spdl(folder, scratch, mode, jitter=False):
    import torch
    from spdl import io
    from spdl.pipeline import PipelineBuilder
    from torchvision import datasets

    torch.set_num_threads(1)
    samples = datasets.ImageFolder(folder).samples
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def load(batch):
        frames = [
            io.decode_packets(io.demux_image(path), filter_desc=ffmpeg_filters(jitter)) for path, _ in batch
        ]
        images = io.to_torch(io.convert_frames(frames)).permute(0, 3, 1, 2)
        if jitter:
            images = images.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)
        return images, torch.tensor([label for _, label in batch])

    def epoch():
        source = PipelineBuilder().add_source(random.sample(samples, len(samples)))
        pipeline = (
            source.aggregate(BATCH).pipe(load, concurrency=THREADS).add_sink().build(num_threads=THREADS)
        )
        with pipeline.auto_stop():
            return sum(len(images) for images, _ in pipeline)

    return epoch
