"""Other loaders, set up as their documentation says. Each function returns one that runs an epoch.

All do a random crop to 224 and a flip, in batches of 64, on two threads.
"""

import tarfile
from pathlib import Path

BATCH, THREADS = 64, 2


def ffcv(folder, scratch, mode):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage
    from ffcv.writer import DatasetWriter
    from torchvision import datasets, transforms

    path = f"{scratch}/{mode}.beton"
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    source = datasets.ImageFolder(folder, transforms.Resize(256))
    DatasetWriter(path, fields, num_workers=THREADS).from_indexed_dataset(source)
    image = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip(), ToTensor(), ToTorchImage()]
    pipelines = {"image": image, "label": [IntDecoder(), ToTensor()]}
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


def dali(folder, scratch, mode):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=THREADS, device_id=None)
    def graph():
        files, labels = fn.readers.file(file_root=folder, random_shuffle=True, name="files")
        images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], output_type=types.RGB)
        images = fn.resize(images, size=[224, 224])
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), dtype=types.UINT8), labels

    pipeline = graph()
    pipeline.build()
    return lambda: sum(len(pipeline.run()[0]) for _ in range(pipeline.epoch_size("files") // BATCH))
