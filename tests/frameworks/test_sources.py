"""Each recipe in examples/own_datasets runs with the real library."""

import json
import multiprocessing
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import support
import torch
import torch.distributed as dist
from PIL import Image
from support.ranks import succeed
from support.recipes import RECIPES
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import onecopy
from onecopy.identity.hashing import fingerprint
from onecopy.results.cached.paths import ReadWatch

COUNT = 12

# The files are taken away, so no hit can be checked.
pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning", "ignore:.*is served unchecked")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("ONECOPY_DIR", str(tmp_path / "caches"))


def follow(recipe, *, is_random=True, holds_files=False):
    """Run a recipe and one epoch, and take its files away: the second epoch must do without them.

    A cache of files would notice that they are gone, so there they are only watched.
    """
    code, report = RECIPES[recipe].split('if __name__ == "__main__":')
    names = {"__name__": "recipe"}
    lines = code.split('"""')[-1].splitlines()
    assert [line.endswith("# added") for line in lines if "onecopy." in line] == [True]
    exec(code, names)
    first = list(DataLoader(names["train"], None, num_workers=1, collate_fn=fingerprint))
    exec(report.strip(), {**names, "print": (printed := []).append})
    assert printed[0].cached >= COUNT
    if not holds_files:
        shutil.rmtree("data")
    loader = onecopy.Loader(names["train"], 1, num_workers=1, collate_fn=lambda one: fingerprint(one[0]))
    with ReadWatch(str(path) for path in Path("data").rglob("*.*")) as watch:
        second = list(loader)
    assert not watch.may_have_been_read
    assert len(first) == len(second) == COUNT and (first != second) == is_random
    return names


def save_pair(number, image_path, mask_path):
    """Save a gray image, and a mask of its bright half."""
    bright = np.array(support.photo(number).convert("L")) > 128
    for path in (image_path, mask_path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(bright).convert("RGB").save(image_path)
    Image.fromarray(bright.astype(np.uint8)).save(mask_path)


def test_albumentations_moves_a_frames_masks_with_its_images():
    rows = [(f"data/images/{number}.png", f"data/masks/{number}.png") for number in range(COUNT)]
    for number, row in enumerate(rows):
        save_pair(number, *row)
    pd.DataFrame(rows, columns=["image", "mask"]).to_csv("data/train.csv")
    train = follow("albumentations_masks")["train"]
    images, masks = next(iter(onecopy.Loader(train, COUNT, num_workers=1)))
    assert ((images[:, 0] > 0) == masks).float().mean() > 0.9
    assert onecopy.stats(train).nbytes < COUNT * 48 * 48 * 5


def test_voc_masks_move_with_their_images():
    root = Path("data/VOCdevkit/VOC2012")
    for number in range(COUNT):
        save_pair(number, root / f"JPEGImages/{number}.jpg", root / f"SegmentationClass/{number}.png")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("\n".join(map(str, range(COUNT))))
    train = follow("voc_segmentation")["train"]
    assert isinstance(train[0][1], tv_tensors.Mask)
    images, masks = next(iter(onecopy.Loader(train, COUNT, num_workers=1)))
    assert ((images[:, :1] > 128) == masks).float().mean() > 0.9


def test_coco_boxes_move_with_their_image():
    Path("data/coco").mkdir()
    images, boxes = [], []
    for number in range(COUNT):
        support.photo(number, 64, 64).save(f"data/coco/{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 64, "width": 64})
        boxes.append({"id": number, "image_id": number, "category_id": 1, "bbox": [4, 8, 16, 20]})
    annotations = {"images": images, "annotations": boxes[:-1], "categories": [{"id": 1}]}
    Path("data/coco.json").write_text(json.dumps(annotations))
    train, seen = follow("coco_boxes")["train"], {}
    for _ in range(40):
        image, target = train[3]
        assert target["boxes"].canvas_size == (32, 32)
        seen[tuple(target["boxes"][0].tolist())] = image
    assert set(seen) == {(2, 4, 10, 14), (22, 4, 30, 14)}
    assert (seen[2, 4, 10, 14].flip(-1).float() - seen[22, 4, 30, 14]).abs().max() <= 1
    assert train[COUNT - 1][1] == {"image_id": COUNT - 1}


def test_monai_crops_volumes_with_their_labels():
    import monai
    import nibabel

    for number in range(COUNT):
        label = np.random.default_rng(number).integers(0, 2, (12, 12, 12), np.int16)
        for folder, volume in (("data/images", 500 * label), ("data/labels", label)):
            Path(folder).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(volume, np.diag([2, 2, 3, 1])), f"{folder}/{number:02}.nii.gz")
    train = follow("monai_volumes")["train"]
    loader = monai.data.DataLoader(
        train, batch_size=COUNT, num_workers=1
    )  # It seeds the steps in its worker.
    assert not torch.equal(*(next(iter(loader))["image"] for _ in range(2)))
    sample = train[3]
    assert sample["image"].shape == (1, 8, 8, 8) and torch.equal(sample["image"], sample["label"])
    assert sample["image"].affine.diag().tolist() == [2, 2, 3, 1]


def save_arrow():
    import datasets

    rows = {"image": [support.photo(number) for number in range(COUNT)], "label": list(range(COUNT))}
    datasets.Dataset.from_dict(rows).save_to_disk("data/arrow")


def test_hugging_face_rows_are_cached_decoded_and_shuffles_are_told_apart():
    save_arrow()
    names = follow("hugging_face_rows")
    batch = next(iter(onecopy.Loader(names["train"], COUNT, num_workers=1)))
    assert batch["pixels"].shape == (COUNT, 3, 32, 32) and batch["label"].tolist() == list(range(COUNT))
    assert np.array_equal(names["train"].with_transform(None)[5]["image"], support.photo(5))
    one, other = (names["source"].select([0, 1, *pair, *range(4, COUNT)]) for pair in [(11, 3), (10, 3)])
    assert [onecopy.cache(part, "arrow")[2]["label"] for part in (one, other)] == [11, 10]


def test_machines_agree_on_a_hugging_face_dataset_under_other_mounts():
    import datasets

    save_arrow()

    def rank_main(rank):
        source = datasets.load_from_disk(shutil.copytree("data/arrow", f"mount{rank}")).shuffle(seed=0)
        warnings.filterwarnings("ignore", "rank . does not share")  # One machine plays two here.
        train = onecopy.cache(source, "arrow", directory=f"machine{rank}")
        cached = onecopy.warm(train, group=dist.group.WORLD, workers=0, progress=False).cached
        return cached, [train[index]["label"] for index in range(COUNT)] == list(source["label"])

    assert succeed(2, rank_main) == [(COUNT, True)] * 2


def test_timms_loader_assigns_its_transform():
    support.make_folder(Path("data/train"))
    batches = list(follow("timm_dataset")["loader"])
    assert [images.shape for images, _ in batches] == [(4, 3, 224, 224)] * 3
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == sorted([0, 1, 2] * 4)


def test_hdf5_volumes_come_back_exactly():
    import h5py

    volumes = np.random.default_rng(0).normal(size=(COUNT, 4, 8, 8)).astype(np.float16)
    with h5py.File("data/scans.h5", "w") as file:
        file.create_dataset("volumes", data=volumes, compression="gzip")
        file["labels"] = np.arange(COUNT)
    batch, labels = next(
        iter(onecopy.Loader(follow("hdf5_volumes", is_random=False)["train"], COUNT, num_workers=1))
    )
    assert np.array_equal(batch, volumes) and labels.tolist() == list(range(COUNT))


def test_a_mosaic_holds_each_image_once():
    support.make_folder(Path("data/train"))
    train = follow("mosaics", holds_files=True)["train"]
    assert np.array_equal(train[2][:32, :32], train.load_image(2))
    assert onecopy.stats(train).files == COUNT


def test_triplets_hold_each_image_once():
    support.make_folder(Path("data/train"))
    train = follow("triplets", holds_files=True)["train"]
    assert len(train[0]) == 3 and onecopy.stats(train).files == COUNT


def test_audio_is_cached_whole_and_cropped_on_each_read():
    import soundfile

    Path("data/audio").mkdir()
    for number in range(COUNT):
        soundfile.write(f"data/audio/{number:02}.flac", np.arange(20_000 + number, dtype=np.int16), 16_000)
    clip = follow("audio_crops", holds_files=True)["train"][3]
    assert len(clip) == 16_000 and np.all(np.diff(clip * 32768) == 1)


def write_videos():
    import av

    Path("data/videos").mkdir()
    for number in range(COUNT):
        with av.open(f"data/videos/{number:02}.mp4", "w") as file:
            stream = file.add_stream("mpeg4", 10, width=32, height=32)
            for shade in range(0, 240, 20):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), shade, np.uint8))))
            file.mux(stream.encode())


def test_video_is_decoded_from_cached_bytes():
    # PyAV's threads must not be in this process when later tests fork.
    writer = multiprocessing.Process(target=write_videos)
    writer.start()
    writer.join()
    train = follow("video_clips")["train"]
    (clips,) = DataLoader(train, COUNT, num_workers=1)
    assert (clips.float().mean((2, 3, 4)).diff() - 20).abs().max() < 4
    assert onecopy.stats(train.read).cached == COUNT
