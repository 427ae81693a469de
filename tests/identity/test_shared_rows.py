"""Results that were made from a shared list follow an edit of its rows."""

import warnings

import pandas as pd
import pytest

import onecopy
from onecopy.errors import OnecopyWarning


class Labels:
    def __init__(self):
        self.rows = [{"label": 0} for _ in range(600)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        row = self.rows[index + 1]
        row["label"] += 1
        return row["label"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda source, name: onecopy.cache(source, name).__getitem__,
        lambda source, _: onecopy.memoize(source.__getitem__),
    ],
    ids=["cache", "memoize"],
)
def test_a_hit_follows_an_edit(wrap, name):
    source = onecopy.share(Labels())
    read = wrap(source, name)
    with warnings.catch_warnings():
        warnings.simplefilter("error", OnecopyWarning)
        assert [read(4) for _ in range(3)] == [1, 1, 1]
        source.rows[5]["label"] = 7
        assert read(4) == 8


def test_once_notices_a_function_that_edits_a_shared_frame():
    @onecopy.once
    def weigh(frame):
        frame["weight"] = 2

    first, second = (onecopy.share(pd.DataFrame({"label": [0, 1]})) for _ in range(2))
    with pytest.warns(OnecopyWarning, match="changes its arguments"):
        weigh(first)
    weigh(second)
    assert "weight" in first and "weight" in second


def test_once_notices_a_function_that_edits_shared_rows():
    @onecopy.once
    def relabel(rows):
        rows[5]["label"] = 7

    first, second = (onecopy.share(Labels().rows) for _ in range(2))
    with pytest.warns(OnecopyWarning, match="changes its arguments"):
        relabel(first)
    relabel(second)
    assert first[5] == second[5] == {"label": 7}
