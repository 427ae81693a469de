from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from support import photo
from torchvision import tv_tensors
from torchvision.transforms import Resize

from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.memory import codec
from onecopy.results.images import ResultImages


@dataclass
class Record:
    image: object
    label: int


def stored(result, size=None, store=None):
    return codec.decode(codec.join(codec.encode(ResultImages.of(size, store).prepare(result))))


def test_the_image_is_resized_wherever_it_lies_and_the_original_is_left_alone():
    image = photo(0)
    result = {"rows": [Record(image, 3)], "tags": torch.tensor([0.0, 1.0, 1.0, 0.0]), "mask_path": "a.png"}
    got = stored(result, size=30)
    assert got["rows"][0].image.tobytes() == Resize(30)(image).tobytes()
    assert (got["rows"][0].label, got["tags"].tolist()) == (3, [0, 1, 1, 0])
    assert result["rows"][0].image is image


@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
def test_an_array_comes_back_as_an_array_with_the_pixels_of_resize(channels):
    planes = [photo(seed).convert("L") for seed in range(channels[0] if channels else 1)]
    got = stored(np.dstack(planes).reshape(60, 80, *channels), size=30)
    assert np.array_equal(got, np.dstack([Resize(30)(plane) for plane in planes]).reshape(30, 40, *channels))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_jpeg_is_small_and_gives_back_the_same_type(mode, as_array):
    image = photo(1, 120, 160).convert(mode)
    image.info["source"] = "camera"
    result = (np.array(image) if as_array else image, 7)
    assert (
        sum(map(len, codec.encode(ResultImages.of(None, "jpeg").prepare(result)))) < np.array(image).size / 2
    )
    got, label = stored(result, store="jpeg")
    assert label == 7 and np.abs(np.float32(got) - np.float32(image)).mean() < 6
    assert got.flags.writeable if as_array else (got.mode, got.info) == (mode, image.info)


@pytest.mark.parametrize(
    "beside",
    [
        Image.new("P", (80, 60)),
        np.zeros((60, 80), np.uint8),
        np.zeros((60, 80), np.int64),
        torch.zeros(0, 4),
        tv_tensors.BoundingBoxes([[1, 2, 30, 40]], format="XYXY", canvas_size=(60, 80)),
        [[1, 2, 30, 40]],
        {"boxes": []},
        [{"segmentation": [[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]]}],
        {"object": [{"bndbox": {"xmin": "3"}}]},
    ],
)
def test_size_is_refused_beside_a_mask_or_boxes(beside):
    with pytest.raises(UnsupportedError, match="resize .*in your own code"):
        stored((photo(0), beside), size=30)


@pytest.mark.parametrize("result", ["a.jpg", torch.zeros(3, 8, 8), np.zeros((3, 8, 8), np.uint8)])
def test_a_result_with_no_image_is_refused(result):
    with pytest.raises(UnsupportedError, match="holds none"):
        stored(result, size=4)


def test_options_are_checked():
    assert ResultImages.of(None, None) is ResultImages.of(None, "pixels") is None
    with pytest.raises(ArgumentError, match="'pixels' or 'jpeg'"):
        ResultImages.of(None, "file")
    with pytest.raises(UnsupportedError, match="mode RGBA"):
        stored(Image.new("RGBA", (8, 8)), store="jpeg")
