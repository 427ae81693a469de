"""Labels get their type by one set of rules, whether or not their column is named."""

import numpy as np
import pandas as pd
import pytest

from onecopy import OnecopyError, read_file_list

LONG_ID = "1234567890123456789"


@pytest.fixture(params=[None, "label", 1])
def labels_of(request, tmp_path):
    def labels_of(cells, form="csv"):
        frame = pd.DataFrame({"path": [f"{i}.jpg" for i in range(len(cells))], "label": cells})
        if form == "npy":
            np.save(
                file := tmp_path / "list.npy", frame.to_records(index=False, column_dtypes={"path": "U9"})
            )
        elif form == "parquet":
            frame.to_parquet(file := tmp_path / "list.parquet")
        else:
            frame.to_csv(file := tmp_path / "list.csv", sep=";", index=False)
        return list(read_file_list(file, label_column=request.param).column(1))

    return labels_of


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["3", "-1", "+2", "007"], [3, -1, 2, 7]),
        (["3.0", "2e+00"], [3, 2]),
        (["1", "2.50", "-.5"], [1.0, 2.5, -0.5]),
        (["True", "FALSE"], [1, 0]),
        ([LONG_ID[:18], "1"], [int(LONG_ID[:18]), 1]),
        ([LONG_ID, "1"], [LONG_ID, "1"]),
        ([f"-{LONG_ID}0", f"-{LONG_ID}1"], [f"-{LONG_ID}0", f"-{LONG_ID}1"]),
        (["cat", "2.5", "true"], ["cat", "2.5", "true"]),
        (["0x10", "0x11"], ["0x10", "0x11"]),
        (["", "", "", "-1"], [np.nan, np.nan, np.nan, -1.0]),
        (["True", ""], [1.0, np.nan]),
        (["", ""], [None, None]),
    ],
)
def test_a_column_has_one_type(labels_of, cells, labels):
    assert repr(labels_of(cells)) == repr(labels)


@pytest.mark.parametrize("form", ["npy", "parquet"])
@pytest.mark.parametrize(
    ("cells", "labels"),
    [([1.0, np.nan], [1.0, np.nan]), ([1.0, 2.5], [1.0, 2.5]), ([1.0, 2.0], [1, 2]), ([True, False], [1, 0])],
)
def test_stored_numbers_follow_the_same_rules(labels_of, form, cells, labels):
    assert repr(labels_of(cells, form)) == repr(labels)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0.5", "NaN", "1.5"], "line 3.*'NaN' is not a number"),
        (["1", "--1", "2"], "line 3.*'--1' is not a number"),
        (["2", "1,5"], "line 3.*'1,5'.*comma"),
        (["cat", ""], "line 3.*no label"),
        ([LONG_ID[:18], ""], "line 2.*too long for a float"),
    ],
)
def test_what_is_no_number_among_numbers_is_refused(labels_of, cells, message):
    with pytest.raises(OnecopyError, match=message):
        labels_of(cells)


def test_a_late_fraction_makes_floats_and_a_late_id_does_not(labels_of):
    labels = labels_of(["1"] * 70_000 + ["0.5"])
    assert repr([labels[0], labels[-1], len(labels)]) == "[1.0, 0.5, 70001]"
    with pytest.raises(OnecopyError, match=f"line 70002.*{LONG_ID}"):
        labels_of(["1"] * 70_000 + [LONG_ID])


@pytest.mark.parametrize(("usual", "late"), [("1", ""), ("", "1")])
def test_a_late_blank_or_a_late_number_gives_what_a_frame_has(labels_of, tmp_path, usual, late):
    labels = labels_of([usual] * 66_000 + [late])
    np.testing.assert_array_equal(labels, pd.read_csv(tmp_path / "list.csv", sep=";")["label"])


def test_one_of_several_columns_may_be_all_blank(tmp_path):
    (file := tmp_path / "list.csv").write_text("scan,crack,rust\nx,,1\ny,,\nz,,0\n")
    rows = read_file_list(file, path_column=0, label_column=[1, 2])
    assert repr(list(rows)) == "[('x', (nan, 1.0)), ('y', (nan, nan)), ('z', (nan, 0.0))]"
