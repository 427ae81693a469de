import json
import shutil
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import support
import torch
import torch.distributed as dist
from cluster.ranks import succeed
from frameworks.recipes import RECIPES
from torchvision import tv_tensors

import onecopy

COUNT = 12


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("ONECOPY_DIR", str(tmp_path / "caches"))


def follow(recipe):
    """Run a recipe, fill its cache in workers, and take its files away: every later read must be a hit."""
    names = {"__name__": "recipe"}
    exec(RECIPES[recipe], names)
    assert onecopy.warm(names["train"], workers=2, progress=False).cached == COUNT
    shutil.rmtree("data")
    return names


def save_arrow():
    import datasets

    rows = {"image": [support.photo(number) for number in range(COUNT)], "label": list(range(COUNT))}
    datasets.Dataset.from_dict(rows).save_to_disk("data/arrow")


def test_hugging_face_rows_are_cached_decoded_and_shuffles_are_told_apart():
    save_arrow()
    names = follow("Hugging Face datasets")
    images, labels = next(iter(onecopy.Loader(names["train"], COUNT, num_workers=1)))
    assert images.shape == (COUNT, 3, 32, 32) and labels.tolist() == list(range(COUNT))
    plain = onecopy.cache(names["source"], "arrow")
    assert onecopy.stats(plain).cached == COUNT and np.array_equal(plain[5]["image"], support.photo(5))
    one, other = (names["source"].select([0, 1, *pair, *range(4, COUNT)]) for pair in [(11, 3), (10, 3)])
    assert [onecopy.cache(part, "arrow")[2]["label"] for part in (one, other)] == [11, 10]


def test_machines_agree_on_a_hugging_face_dataset_under_other_mounts():
    import datasets

    save_arrow()

    def rank_main(rank):
        source = datasets.load_from_disk(shutil.copytree("data/arrow", f"mount{rank}")).shuffle(seed=0)
        train = onecopy.cache(source, "arrow", directory=f"machine{rank}")
        cached = onecopy.warm(train, group=dist.group.WORLD, workers=0, progress=False).cached
        return cached, [train[index]["label"] for index in range(COUNT)] == list(source["label"])

    assert succeed(2, rank_main) == [(COUNT, True)] * 2


def test_hdf5_volumes_come_back_exactly():
    import h5py

    volumes = np.random.default_rng(0).normal(size=(COUNT, 4, 8, 8)).astype(np.float16)
    with h5py.File("data/scans.h5", "w") as file:
        file.create_dataset("volumes", data=volumes, compression="gzip")
        file["labels"] = np.arange(COUNT)
    batch, labels = next(iter(onecopy.Loader(follow("HDF5")["train"], COUNT, num_workers=1)))
    assert np.array_equal(batch, volumes) and labels.tolist() == list(range(COUNT))


def test_coco_boxes_move_with_their_image():
    Path("data/coco").mkdir()
    images, boxes = [], []
    for number in range(COUNT):
        support.photo(number, 64, 64).save(f"data/coco/{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 64, "width": 64})
        boxes.append({"id": number, "image_id": number, "category_id": 1, "bbox": [4, 8, 16, 20]})
    Path("data/coco.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1}]})
    )
    train, seen = follow("COCO")["train"], {}
    for _ in range(40):
        image, target = train[3]
        assert isinstance(target["boxes"], tv_tensors.BoundingBoxes) and target["boxes"].canvas_size == (
            32,
            32,
        )
        seen[tuple(target["boxes"][0].tolist())] = image
    assert set(seen) == {(2, 4, 10, 14), (22, 4, 30, 14)}
    assert (seen[2, 4, 10, 14].flip(-1).float() - seen[22, 4, 30, 14]).abs().max() <= 1


def test_a_frames_dataset_keeps_its_random_crop_and_its_edits():
    paths = sorted(support.make_folder(Path("data/train")).glob("*/*.jpg"))
    pd.DataFrame({"path": paths, "label": range(COUNT)}).to_csv("data/train.csv")
    shutil.copytree("data", "spare")
    names = follow("A pandas frame")
    crops = [names["train"][2] for _ in range(10)]
    assert {(image.shape, label) for image, label in crops} == {((3, 32, 32), 2)}
    assert len({image.numpy().tobytes() for image, _ in crops}) > 1
    shutil.move("spare", "data")
    names["source"].frame.loc[2, "label"] = 99
    assert onecopy.cache(names["source"], "photos")[2][1] == 99


def test_audio_is_cached_whole_and_cropped_on_each_read():
    Path("data/audio").mkdir()
    for number in range(COUNT):
        with wave.open(f"data/audio/{number:02}.wav", "wb") as clip:
            clip.setparams((1, 2, 16_000, 0, "NONE", ""))
            clip.writeframes(np.arange(20_000 + 1000 * number, dtype=np.int16).tobytes())
    train = follow("Audio")["train"]
    clips, _ = next(iter(onecopy.Loader(train, COUNT, num_workers=1)))
    assert clips.shape == (COUNT, 16_000) and torch.all((clips * 32768).diff() == 1)
    assert len(set(clips[:, 0].tolist())) > 1
    assert np.array_equal(train.with_transform(None)[11][0], np.arange(31_000))
