"""The releases clipped 16-bit images. What they kept of those is not served, and all the rest is."""

import warnings

import numpy as np
import pytest
from PIL import Image
from support.stored import KEEP

import onecopy

RAMP = np.arange(64 * 64).reshape(64, 64)


def make_scans(root):
    """Only the even ones are deep."""
    (root / "scans/a").mkdir(parents=True)
    for number in range(24):
        Image.fromarray(RAMP.astype("u1" if number % 2 else "u2")).save(root / f"scans/a/{number:02}.png")


def read(options):
    warnings.filterwarnings("ignore", ".*more than 8 bits")  # The release says that.
    dataset, found = onecopy.ImageFolder("scans", **options, **KEEP), []
    for index in range(len(dataset)):
        try:
            found.append(dataset[index][0].tobytes())
        except onecopy.SampleError as error:
            found.append("loader=" in str(error))
    return found


def count(options):
    return onecopy.stats(onecopy.ImageFolder("scans", **options, **KEEP)).cached


@pytest.mark.parametrize("options", [{}, {"size": 32}, {"size": 32, "store": "jpeg"}], ids=str)
def test_a_clipped_record_is_an_error_as_a_miss_is(options, project, second_release, today):
    make_scans(project)
    written = second_release(read, options)
    assert today(count, options) == (12 if options else 24)
    assert today(read, options) == [image if number % 2 else True for number, image in enumerate(written)]


def test_so_is_one_of_the_first_release(project, run_first_release, today):
    make_scans(project)
    program = "import onecopy; list(onecopy.ImageFolder('scans', size=32, keep=True, directory='kept'))"
    run_first_release(program, cwd=project)
    assert today(count, {"size": 32}) == 12
    assert today(read, {"size": 32})[::2] == [True] * 12
