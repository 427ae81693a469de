import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecopy import OnecopyError
from onecopy.memory.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("80GB", 80 * 10**9),
        ("80GiB", 80 << 30),
        (" 1.1 tb ", 11 * 10**11),
        ("512M", 512 * 10**6),
        ("0", 0),
        (8e10, 80 * 10**9),
        (np.int64(7), 7),
        pytest.param(10**400, 10**400, id="beyond a float"),
    ],
)
def test_sizes_are_read_exactly(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("size", ["80 bananas", "", "GB", "-1GB", "8iB", -1, True, math.nan, math.inf, b"1"])
def test_what_is_no_size_is_refused_with_an_example(size):
    with pytest.raises(OnecopyError, match="80GB"):
        parse_size(size)


@given(st.integers(0, 10**16))
def test_a_printed_size_reads_back_within_its_rounding(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.051)
