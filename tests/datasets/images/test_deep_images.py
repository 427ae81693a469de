"""An image with more than 8 bits a pixel is never clipped by onecopy's own decoding."""

import shutil

import numpy as np
import pytest
from PIL import Image
from support import running
from support.servers import web_server
from torchvision import datasets
from torchvision import transforms as v1

from onecopy import ImageFolder, ImageList, Loader, OnecopyWarning, SampleError, cache, warm

RAMP = np.arange(64 * 64).reshape(64, 64)
CLIPPED = {
    "16 bits.png": RAMP.astype("u2"),
    "one pixel.png": np.where(RAMP == 9, 256, 0).astype("u2"),
    "big-endian.tif": RAMP.astype(">u2"),
    "16 bits.pgm": RAMP.astype("u2"),
    "negative.tif": (RAMP % 2 - 1).astype("i4"),
    "fractions.tif": (RAMP / RAMP.max()).astype("f4"),
    "not a number.tif": np.where(RAMP, 1, np.nan).astype("f4"),
}


def save(root, name, values):
    (root / "a").mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(root / "a" / name)
    return root


@pytest.fixture
def scans(tmp_path):
    for number in range(8):
        save(tmp_path / "scans", f"{number}.png", CLIPPED["16 bits.png"])
    return tmp_path / "scans"


@pytest.mark.parametrize("name", CLIPPED)
@pytest.mark.parametrize("options", [{}, {"size": 32}, {"store": "jpeg"}, {"store": "file", "size": 32}])
def test_an_image_that_would_be_clipped_is_an_error_that_names_loader(tmp_path, name, options):
    dataset = ImageFolder(save(tmp_path, name, CLIPPED[name]), **options)
    for _ in range(2):
        with pytest.raises(SampleError, match=f"{name}.*loader="):
            dataset[0]


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_an_image_whose_values_fit_loses_nothing(tmp_path, dtype):
    image, _ = ImageFolder(save(tmp_path, "0.tif", (RAMP % 256).astype(dtype)))[0]
    assert np.array_equal(image, np.dstack([RAMP % 256] * 3))


READS = {
    "indexing": lambda dataset: dataset[0],
    "warm": warm,
    "threads": lambda dataset: list(Loader(dataset, batch_size=4)),
    "workers": lambda dataset: list(Loader(dataset, batch_size=4, num_workers=1, collate_fn=list)),
}


@pytest.mark.filterwarnings("ignore:.*loader=:onecopy.OnecopyWarning")
@pytest.mark.parametrize("on_error", ["raise", "substitute"])
@pytest.mark.parametrize("read", READS)
def test_a_dataset_of_deep_images_is_not_substituted_away(scans, read, on_error):
    with pytest.raises(SampleError, match="loader="):
        READS[read](ImageFolder(scans, v1.PILToTensor(), size=32, on_error=on_error))


def test_a_stray_one_is_substituted_with_a_warning(tmp_path):
    save(save(tmp_path, "0.png", RAMP.astype("u2")), "1.png", RAMP.astype("u1"))
    dataset = ImageFolder(tmp_path, on_error="substitute")
    with pytest.warns(OnecopyWarning, match="0.png.*loader="):
        assert dataset[0] == dataset[1]


def test_lists_archives_and_urls_refuse_too(scans):
    archives = [ImageFolder(shutil.make_archive(scans, form, scans)) for form in ("zip", "tar")]
    with web_server(scans) as server:
        lists = [ImageList([("a/0.png", 0)], scans), ImageList([(f"{server.url}/a/0.png", 0)])]
        for dataset in archives + lists:
            with pytest.raises(SampleError, match="loader="):
                dataset[0]


def test_the_command_refuses_too(scans, tmp_path):
    assert "loader=" in running.onecopy("warm", scans, "--directory", tmp_path, status=1)


def test_the_users_own_code_reads_as_it_likes(scans):
    as_array = ImageFolder(scans, loader=lambda path: np.asarray(Image.open(path)))
    assert np.array_equal(as_array[0][0], RAMP)
    stock = datasets.ImageFolder(scans)
    assert cache(stock, "scans")[0] == stock[0]
    assert ImageFolder(scans, loader=lambda path: Image.open(path).convert("RGB"))[0] == stock[0]
