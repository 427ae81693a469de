"""Kept files of every released format are found by the same calls, and open whole.

To add a format's files, call `open_all` once with an empty directory, fill the datasets, and copy the
`.kept` files to `format_N/`. Never write an existing format's files again.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import onecopy
from onecopy.memory.segments.folder import folder_path
from onecopy.migrations import image_stores

PIXELS = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
ROWS = [(f"cats/{number}.jpg", number % 3) for number in range(600)]


class Source:
    def __init__(self):
        self.targets = [0, 1, 2]
        self.table = np.arange(3.0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        tensor = torch.full((2, 3), index, dtype=torch.bfloat16)
        return Image.fromarray(PIXELS + index), {"array": np.full(4, index, np.float16), "tensor": tensor}


Source.__module__ = "format_test"  # Part of the key, so it must not depend on how pytest imports this.


def open_all(scratch, directory):
    """Paths and times are part of the keys, so the files get fixed ones."""
    (scratch / "images" / "cats").mkdir(parents=True)
    (scratch / "images" / "cats" / "a.ppm").write_bytes(b"P6 8 6 255\n" + PIXELS.tobytes())
    (scratch / "list.txt").write_text("".join(f"{path} {label}\n" for path, label in ROWS))
    for path in scratch.rglob("*.*"):
        os.utime(path, (0, 0))
    place, real = {"keep": True, "directory": directory}, os.path.realpath
    with_options = image_stores._with_options

    def resolve(path, **more):
        found = real(path, **more)
        return found if "images" in found else found.replace(str(scratch), "/data")

    with (
        mock.patch("os.path.realpath", resolve),
        # Images are read through their real path, so only the key of their cache can be given another.
        mock.patch.object(
            image_stores,
            "_with_options",
            lambda old, options: with_options(replace(old, name="/data/images"), options),
        ),
    ):
        return {
            "samples": onecopy.cache(Source(), "samples", version=1, **place),
            "file": onecopy.ImageFolder(scratch / "images", **place),
            "pixels": onecopy.ImageFolder(scratch / "images", store="pixels", **place),
            "list": onecopy.read_file_list(scratch / "list.txt", **place),
            "once": onecopy.once(dict, **place)(rows=ROWS, array=np.arange(3000), index=dict(ROWS)),
        }


@pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
def test_format_1_opens_whole(tmp_path):
    kept = Path(shutil.copytree(Path(__file__).parent / "format_1", folder_path(str(tmp_path / "kept"))))
    names = sorted(path.name for path in kept.iterdir())
    for path in kept.iterdir():
        path.chmod(0o600)
    opened = open_all(tmp_path.resolve() / "data", tmp_path / "kept")

    now = {path.name for path in kept.glob("*.kept")}
    assert len(now) == len(names) and len(now.intersection(names)) == 3  # The images have moved.
    assert [onecopy.stats(opened[name]).cached for name in ("samples", "file", "pixels")] == [3, 1, 1]
    for index, (image, more) in enumerate(opened["samples"]):
        assert np.array_equal(image, PIXELS + index)
        assert more["array"].tolist() == [index] * 4 and more["tensor"].tolist() == [[index] * 3] * 2
    assert np.array_equal(opened["file"][0][0], PIXELS) and np.array_equal(opened["pixels"][0][0], PIXELS)
    assert opened["list"] == opened["once"]["rows"] == ROWS
    assert opened["once"]["array"].tolist() == list(range(3000))
    assert opened["once"]["index"]["cats/599.jpg"] == 2
