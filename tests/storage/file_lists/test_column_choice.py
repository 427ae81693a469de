"""Lists in the shapes that data sets publish: columns by name or position, and several labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecopy import OnecopyError, OnecopyWarning, read_file_list


@pytest.fixture
def read(tmp_path_factory):
    def read(*texts, **options):
        files = [tmp_path_factory.mktemp("list") / "list.txt" for _ in texts]
        for file, text in zip(files, texts):
            file.write_bytes(text.encode())
        return list(read_file_list(*files, **options))

    return read


PRODUCTS = "image_id class_id super_class_id path\n1 7 2 shoe/1_0.JPG\n2 8 2 shoe/2_0.JPG\n"
BIRDS = "1 001.Gull/Gull_9.jpg\n2 002.Tern/Tern_4.jpg\n"
X_RAYS = "01_000.png 0 1 0\n01_001.png 1 0 0\n"
FACES = "2\r\nBald Smiling Young \r\n000001.jpg -1  1  1\r\n000002.jpg  1 -1  1\r\n"
LEAVES = "image_id,healthy,rust,scab\nTrain_0,0,0,1\nTrain_1,1,0,0\n"
CLIPS = "clips/a 120 3\nclips/b 96 4\n"


@pytest.mark.parametrize(
    ("text", "options", "first", "second"),
    [
        (PRODUCTS, {}, ("shoe/1_0.JPG", 7), ("shoe/2_0.JPG", 8)),
        (PRODUCTS, {"label_column": "super_class_id"}, ("shoe/1_0.JPG", 2), ("shoe/2_0.JPG", 2)),
        (PRODUCTS, {"path_column": 3, "label_column": [2, "class_id"]}, ("shoe/1_0.JPG", (2, 7)), (2, 8)),
        (BIRDS, {"path_column": 1, "label_column": []}, ("001.Gull/Gull_9.jpg", None), None),
        (BIRDS, {"label_column": 0}, ("001.Gull/Gull_9.jpg", 1), 2),
        (X_RAYS, {"label_column": range(1, 4)}, ("01_000.png", (0, 1, 0)), (1, 0, 0)),
        (X_RAYS, {"path_column": 0, "label_column": 1}, ("01_000.png", 0), 1),
        (X_RAYS, {"label_column": -1}, ("01_000.png", 0), 0),
        (X_RAYS, {"label_column": np.array([2, 2])}, ("01_000.png", (1, 1)), (0, 0)),
        (FACES, {"label_column": "Smiling"}, ("000001.jpg", 1), -1),
        (FACES, {"label_column": ["Bald"]}, ("000001.jpg", (-1,)), (1,)),
        (FACES, {"path_column": 0, "label_column": slice(1, None)}, ("000001.jpg", (-1, 1, 1)), (1, -1, 1)),
        (LEAVES, {"label_column": ["healthy", "rust", "scab"]}, ("Train_0", (0, 0, 1)), (1, 0, 0)),
        (LEAVES, {"label_column": [1, 2, 3]}, ("Train_0", (0, 0, 1)), (1, 0, 0)),
        (LEAVES.upper(), {"label_column": "scab"}, ("TRAIN_0", 1), 0),
        ("sep=,\nLeaves of 2020,,,\n" + LEAVES, {"path_column": 0, "label_column": 3}, ("Train_0", 1), 0),
        ("uid;size;kind\nx;1,5;3\ny;2,5;4\n", {"path_column": 0, "label_column": 2}, ("x", 3), 4),
        (CLIPS, {"label_column": 2}, ("clips/a", 3), 4),
        ("image,0,1\na.jpg,0,1\nb.jpg,1,0\n", {"label_column": [1, 2]}, ("a.jpg", (0, 1)), (1, 0)),
        ("image,0,1\na.jpg,0,1\nb.jpg,1,0\n", {"label_column": "1"}, ("a.jpg", 1), 0),
        (
            "uid;age;fit\nx;1.5;True\ny;2;False\n",
            {"path_column": 0, "label_column": [1, 2]},
            ("x", (1.5, 1)),
            (2.0, 0),
        ),
        (
            "Image Index,Finding Labels,Age\na.png,Mass|Edema,5\nb.png,No Finding,6\n",
            {"label_column": ["Finding Labels", "Age"]},
            ("a.png", ("Mass|Edema", 5)),
            ("No Finding", 6),
        ),
        ("id,tags,n\n17,a b,1\n18,c,2\n", {"path_column": "id", "label_column": "tags"}, ("17", "a b"), "c"),
        (
            '# file a b\n  "my  a.jpg"  1 2 \nb.jpg 3 4\n',
            {"label_column": ["a", "b"]},
            ("my  a.jpg", (1, 2)),
            (3, 4),
        ),
        ('"cat","dog"\n"a.jpg",1,0\n"b.jpg",0,1\n', {"label_column": "dog"}, ("a.jpg", 0), 1),
        ("split path label\ntrain a.jpg 1\ntest b.jpg 2\n", {}, ("a.jpg", 1), 2),
        ("a.jpg a.png 1\nb.jpg b.png 2\n", {"path_column": 1, "label_column": 2}, ("a.png", 1), 2),
        # Spaces in paths stay where nothing speaks of further columns.
        ("my a.jpg 1\nmy b.jpg 2\n", {"label_column": 1}, ("my a.jpg", 1), 2),
        ("path label\n01 a.jpg 1\n02 b.jpg 2\n", {"label_column": "label"}, ("01 a.jpg", 1), 2),
        ("Image File Class\nmy a.jpg 1\nmy b.jpg 2\n", {}, ("my a.jpg", 1), 2),
        ('"01 a.jpg"\n"02 b.jpg"\n', {}, ("01 a.jpg", None), None),
        ("Day 1 a.jpg 1\nDay 2 b.jpg 2\n", {}, ("Day 1 a.jpg", 1), 2),
        ("01 a.jpg 1\nb.jpg 2\n", {}, ("01 a.jpg", 1), 2),
    ],
)
def test_published_shapes(read, text, options, first, second):
    rows = read(text, **options)
    assert len(rows) == 2 and repr(rows[0]) == repr(first)
    assert repr(second) in (repr(rows[1]), repr(rows[1][1]))


def test_label_column_refers_to_the_file_of_labels(read):
    for labels in ("1 5\n2 6\n", "1,5\n2,6\n", "id\tkind\n1\t5\n2\t6\n"):
        rows = read(BIRDS, labels, path_column=1, label_column=1)
        assert rows == [("001.Gull/Gull_9.jpg", 5), ("002.Tern/Tern_4.jpg", 6)]
    with pytest.raises(OnecopyError, match=r"which hold the labels.*1: \('5'\).*Pass label_column="):
        read(BIRDS, "1 5\n2 6\n", path_column=1)
    assert read("a.jpg\nb.jpg\n", "sea lion\nsea cow\n") == [("a.jpg", "sea lion"), ("b.jpg", "sea cow")]


@pytest.mark.parametrize("form", ["csv", "spaces", "parquet", "records", "matrix"])
def test_every_format_takes_columns(tmp_path, form):
    frame, file = pd.DataFrame({"n": [3, 4], "x": [0.5, 1.0], "id": [17, 18]}), tmp_path / "list.npy"
    if form in ("records", "matrix"):
        np.save(file, frame.to_records(index=False) if form == "records" else frame.astype(str).to_numpy(str))
    elif form == "parquet":
        frame.to_parquet(file := tmp_path / "list.parquet")
    else:
        frame.to_csv(file := tmp_path / "list.txt", sep="," if form == "csv" else " ", index=False)
    for path, labels in [(2, [1, 0])] + ([] if form == "matrix" else [("id", ["x", "n"])]):
        rows = read_file_list(file, path_column=path, label_column=labels)
        assert repr(list(rows)) == "[('17', (0.5, 3)), ('18', (1.0, 4))]"


def test_a_matrix_of_labels_in_a_second_file(tmp_path):
    np.save(tmp_path / "paths.npy", ["a.jpg", "b.jpg"])
    np.save(tmp_path / "labels.npy", np.eye(2, 3, dtype=bool))
    rows = read_file_list(tmp_path / "paths.npy", tmp_path / "labels.npy", label_column=slice(None))
    assert rows == [("a.jpg", (1, 0, 0)), ("b.jpg", (0, 1, 0))]


def test_several_labels_are_compact_and_a_late_fraction_makes_floats(tmp_path):
    file = tmp_path / "list.txt"
    file.write_text("".join(f"{i:06}.jpg {i % 2} -1 {i % 7}\n" for i in range(70_000)) + "z.jpg 0 1 0.5\n")
    rows = read_file_list(file, label_column=[1, 2])
    assert rows[69_999] == ("069999.jpg", (1, -1)) and rows.nbytes < 12 * len(rows)
    assert pickle.loads(pickle.dumps(rows.column(1)))[3] == (1, -1)
    assert repr(read_file_list(file, label_column=[1, 3])[1]) == "('000001.jpg', (1, 1.0))"
    scores = read_file_list(file, label_column=3).column(1)
    assert repr([scores[6], scores[-1], len(scores)]) == "[6.0, 0.5, 70001]"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (BIRDS, {}, r"0: \('1'\), 1: \('001.Gull/Gull_9.jpg'\).*Pass path_column= and label_column="),
        (X_RAYS, {}, r"not clear which.*3: \('0'\).*label_column="),
        (X_RAYS, {"path_column": 0}, "which hold the labels.*Pass label_column="),
        (CLIPS, {}, "not clear which"),
        ("a.jpg a.png 1\nb.jpg b.png 2\n", {"label_column": 2}, "which hold the paths.*Pass path_column=,"),
        (FACES, {}, r"0: \('000001.jpg'\), 1: 'Bald' \('-1'\).*Pass label_column="),
        (LEAVES, {}, r"3: 'scab'.*Pass label_column=.*several labels"),
        ("a.jpg" + " 1" * 40, {}, r"10: \('1'\), \.\.\., 40: "),
        ("a.jpg 1\nb.jpg 2 3\nc.jpg 1\n", {}, "line 2.*too many columns"),
        (FACES, {"label_column": "smilng"}, "no column 'smilng'.*such as 'Smiling'"),
        (LEAVES, {"path_column": "file"}, "no column 'file'.*'image_id'"),
        (LEAVES, {"label_column": range(1, 10**12)}, "no column 4"),
        (LEAVES, {"label_column": slice(4, None)}, "no column in slice"),
        (X_RAYS, {"label_column": "Mass"}, "no header with a column named 'Mass'"),
        ("a.jpg\nb.jpg\n", {"label_column": 1}, "no column 1"),
        ("path,x,x\na.jpg,1,2\n", {"label_column": "x"}, "several columns named 'x'"),
        (X_RAYS, {"path_column": 0, "label_column": [0, 1]}, "label_column names too"),
        (X_RAYS + "c.png 1 0\n", {"label_column": 1}, "line 3.*too few columns"),
        (X_RAYS + "my c.png 1 0 0\n", {"label_column": 1}, "line 3.*too many columns.*Quote"),
        (X_RAYS + 'c.png "1 0 0\n' + X_RAYS, {"label_column": 1}, "line 3.*quote"),
        (
            LEAVES + ",1,1,0\n",
            {"path_column": 3, "label_column": [1, 0]},
            r"line 4.*no label in label_column\[1\]",
        ),
        (LEAVES + "Train_2,1,n/a,0\n", {"label_column": [1, 2]}, "line 4.*'n/a'.*not a number"),
        ("path;size\na.jpg;1,5\nb.jpg;2,25\n", {"label_column": 1}, "line 2.*'1,5'.*comma"),
        (LEAVES, {"label_column": 1.0}, "label_column holds 1.0"),
        (LEAVES, {"label_column": {1, 2}}, "label_column holds"),
        (LEAVES, {"label_column": slice("rust", "scab")}, "takes positions"),
        (LEAVES, {"path_column": [0]}, r"path_column holds \[0\]"),
        (LEAVES, {"path_column": True}, "path_column holds True"),
    ],
)
def test_a_doubt_or_fault_shows_the_columns_and_the_way_out(read, text, options, message):
    with pytest.raises(OnecopyError, match=message):
        read(text, **options)


@given(
    st.lists(st.sampled_from(["a.jpg", "b", "1", "2.5", "path", "label", *'\n\n,\t   "#'])).map("".join),
    st.sampled_from([None, 0, 1, "path"]),
    st.sampled_from([None, 0, 2, -1, "b", [1, "label"], [], slice(1, None)]),
)
def test_any_text_and_columns_give_rows_or_our_own_error(read, text, path_column, label_column):
    try:
        rows = read(text, path_column=path_column, label_column=label_column)
    except OnecopyError as error:
        assert "list.txt" in str(error)
    else:
        assert all(path and "\n" not in path for path, _ in rows)


SIGNS = "Filename;Width;Roi.X1;ClassId\n0.ppm;53;6;16\n1.ppm;42;5;1\n"
LONG_ID = "1234567890123456789"


@pytest.mark.parametrize(
    ("text", "label_column", "rows"),
    [
        (SIGNS, None, [("0.ppm", 16), ("1.ppm", 1)]),
        (SIGNS, "Roi.X1", [("0.ppm", 6), ("1.ppm", 5)]),
        ("url,label\nhttp://host/7,cat\n", None, [("http://host/7", "cat")]),
        ("id,0,1\na,1,0\nb,0,1\n", slice(1, None), [("a", (1, 0)), ("b", (0, 1))]),
        ("\ufeffpath,label\na.jpg,cat\n" * 2, None, [("a.jpg", "cat")] * 2),
        ("\ufeffa.jpg 3\n" * 2, None, [("a.jpg", 3)] * 2),
        (f"a.jpg,{LONG_ID}0\nb.jpg,{LONG_ID}1\n", 1, [("a.jpg", f"{LONG_ID}0"), ("b.jpg", f"{LONG_ID}1")]),
    ],
)
def test_no_header_becomes_a_row_and_no_two_labels_merge(read, text, label_column, rows):
    assert read(text, label_column=label_column) == rows


@pytest.mark.parametrize("thousands", [".", " ", "\xa0"])
def test_a_decimal_comma_is_refused_with_thousands_too(read, thousands):
    with pytest.raises(OnecopyError, match="numbers with a comma"):
        read(f"path;weight\na.jpg;2,5\nb.jpg;1{thousands}200,25\n", label_column="weight")


@pytest.mark.parametrize(
    "text", ["url,a,b\n{0},1,0\n", "path,label\na.jpg,1\n{0},1,2\n", "a.jpg,1\nb.jpg,{0}\n"]
)
@pytest.mark.parametrize(
    "url", ["http://me:" + "hunter2" * 40 + "@host/a.jpg", "http://host/a.jpg?sig=hunter2"]
)
def test_a_message_shows_no_credentials(read, text, url):
    with pytest.raises(OnecopyError, match="http://") as caught:
        read(text.format(url))
    assert "hunter2" not in str(caught.value)


def test_a_list_with_credentials_is_not_kept(read, tmp_path):
    url = "http://host/b.jpg?sig=hunter2"
    with pytest.warns(OnecopyWarning, match="not kept.*credentials"):
        assert read(f"a.jpg,1\n{url},2\n", keep=True, directory=tmp_path) == [("a.jpg", 1), (url, 2)]
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
