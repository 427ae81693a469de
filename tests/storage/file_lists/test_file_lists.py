import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onecopy
from onecopy import OnecopyError, read_file_list
from onecopy.identity.hashing import fingerprint
from onecopy.memory.inventory import inventory

ROWS = [("cats/a 1.jpg", 0), ("cats/é.jpg", 1), ("dogs/c.jpg", -1)]
PATHS, LABELS = (list(column) for column in zip(*ROWS))


def saved(folder, content, name="list.txt"):
    path = folder / name
    if isinstance(content, np.ndarray):
        np.save(path := path.with_suffix(".npy"), content)
    elif isinstance(content, pa.Table):
        pyarrow.parquet.write_table(content, path := path.with_suffix(".parquet"))
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("separator", [",", "\t", ";", " ", ", ", "   "])
@pytest.mark.parametrize(
    "header", ["", "path{}label\n", "Image File{}Class\n", "Training set\n\npic{}kind\n"]
)
@pytest.mark.parametrize("row", ["{}{}{}\n", '"{}"{}"{}"\r\n\r\n', "{}{}{} \r"])
def test_a_list_as_people_save_it_gives_the_same_rows(tmp_path, separator, header, row):
    text = "\ufeff" + header.format(separator) + "".join(row.format(p, separator, y) for p, y in ROWS)
    assert read_file_list(saved(tmp_path, text.rstrip())) == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (
            "a.jpg\nmy photo 2.jpg\nx, y.jpg\n",
            [("a.jpg", None), ("my photo 2.jpg", None), ("x, y.jpg", None)],
        ),
        ("my a.jpg\nmy b.jpg\n", [("my a.jpg", None), ("my b.jpg", None)]),
        ("filename\na.jpg\n", [("a.jpg", None)]),
        ("a,b.jpg 1\nc,d.jpg 2\n", [("a,b.jpg", 1), ("c,d.jpg", 2)]),
        ('"a,b.jpg",1\nc.jpg,2\n', [("a,b.jpg", 1), ("c.jpg", 2)]),
        ("a.jpg,sea lion\nb.jpg,NA\nc.jpg,747\n", [("a.jpg", "sea lion"), ("b.jpg", "NA"), ("c.jpg", "747")]),
        ("a.jpg\ttench, Tinca\n", [("a.jpg", "tench, Tinca")]),
        ("a.jpg,a.png\nb.jpg,b.png\n", [("a.jpg", "a.png"), ("b.jpg", "b.png")]),
        ("label,width,file\n1,640,a.jpg\n", [("a.jpg", 1)]),
        ("clips/a 1\nclips/b 2\n", [("clips/a", 1), ("clips/b", 2)]),
        ("id,breed\n00ab,pug\n00cd,collie\n", [("00ab", "pug"), ("00cd", "collie")]),
        ("README,3\nb.jpg,1\nc.jpg,2\n", [("README", 3), ("b.jpg", 1), ("c.jpg", 2)]),
        ("README,2.5\nb.jpg,1.5\n", [("README", 2.5), ("b.jpg", 1.5)]),
        ("a.jpg,1,\n,,\nb.jpg,+2,\n", [("a.jpg", 1), ("b.jpg", 2)]),
        ("a.jpg,1.0\nb.jpg,2e+00\n", [("a.jpg", 1), ("b.jpg", 2)]),
        ("a.jpg,1\nb.jpg,2.5\n", [("a.jpg", 1.0), ("b.jpg", 2.5)]),
        ("# made by prep.py\n#seed: 3\na.jpg\n# part 2\nb.jpg\n", [("a.jpg", None), ("b.jpg", None)]),
        ("# old.jpg,0\n" * 600 + "a.jpg,1\n", [("a.jpg", 1)]),
        ("# fold 1\nclips/a 1\n# fold 2\nclips/b 2\n", [("clips/a", 1), ("clips/b", 2)]),
        ("# id, then breed\n00ab,pug\n00cd,collie\n", [("00ab", "pug"), ("00cd", "collie")]),
        ("# v2\n#label,width,file\n1,640,a.jpg\n", [("a.jpg", 1)]),
        ("# images, labels\nlabel,path\n1,a.jpg\n", [("a.jpg", 1)]),
        ('"#1.jpg",#cat\n#2.jpg,#dog\n', [("#1.jpg", "#cat"), ("#2.jpg", "#dog")]),
        ("[2020] a.jpg,1\n{b}.jpg,2\n", [("[2020] a.jpg", 1), ("{b}.jpg", 2)]),
        ("path,label\na.jpg,\n", [("a.jpg", None)]),
        ("mask,path\na.png,clips/a\n", [("clips/a", "a.png")]),
        ("path,label\na.jpg,cat\npath,label\nb.jpg,dog\n", [("a.jpg", "cat"), ("b.jpg", "dog")]),
        ("image\na.jpg\nb/image\nimage\nc.jpg\n", [("a.jpg", None), ("b/image", None), ("c.jpg", None)]),
    ],
)
def test_paths_and_labels_are_told_apart(tmp_path, text, rows):
    assert read_file_list(saved(tmp_path, text)) == rows


@pytest.mark.parametrize("columns", [["path", "label"], ["x", "z"], None])
@pytest.mark.parametrize("header", [True, False])
def test_the_index_that_pandas_writes_is_ignored(tmp_path, columns, header):
    pd.DataFrame(ROWS, columns=columns, index=[7, 3, 5]).to_csv(tmp_path / "list.csv", header=header)
    assert read_file_list(tmp_path / "list.csv") == ROWS


def test_parquet(tmp_path):
    frame = pd.DataFrame({"label": LABELS, "path": PATHS}, index=[7, 3, 5])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.assign(label=pd.Categorical(list("xyx"))).to_parquet(tmp_path / "b.parquet")
    assert read_file_list(tmp_path / "a.parquet") == ROWS
    assert read_file_list(tmp_path / "b.parquet") == list(zip(PATHS, "xyx"))


@pytest.mark.parametrize("suffix", [".csv", ".npy", ".parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"x": LABELS, "z": PATHS},
        {"id": list(map(str, LABELS)), "image": PATHS},
        {"id": [7, 3, 5], "name": list("xyz"), "path": PATHS, "label": LABELS},
    ],
)
def test_every_format_chooses_the_same_columns(tmp_path, suffix, columns):
    content = {
        ".csv": pd.DataFrame(columns).to_csv(index=False),
        ".npy": np.rec.fromarrays(list(columns.values()), names=list(columns)),
        ".parquet": pa.table(columns),
    }[suffix]
    assert read_file_list(saved(tmp_path, content)) == ROWS


@pytest.mark.parametrize(
    "array",
    [
        np.array(ROWS),
        np.asfortranarray(ROWS),
        np.array(ROWS, ">U20"),
        np.char.encode(np.array(ROWS), "utf-8"),
        np.array(ROWS, [("path", "U20"), ("label", "i2")]),
    ],
)
def test_npy_of_two_columns(tmp_path, array):
    assert read_file_list(saved(tmp_path, array)) == ROWS


@pytest.mark.parametrize(
    "labels",
    [np.array(LABELS), np.array(LABELS, "f4"), np.array(LABELS).astype("S")[:, None], "label\n0\n1\n-1"],
)
def test_labels_in_a_second_file(tmp_path, labels):
    assert read_file_list(saved(tmp_path, np.array(PATHS)), saved(tmp_path, labels, "labels.txt")) == ROWS


def test_a_name_that_is_not_utf8_still_opens_its_file(tmp_path):
    [(path, _)] = read_file_list(saved(tmp_path, np.array([b"caf\xe9.jpg"])))
    assert os.fsencode(path) == b"caf\xe9.jpg"


def test_every_format_gives_one_compact_list_across_blocks(tmp_path):
    rows = [
        (f"/data/train/n{i // 1300:08}/n{i // 1300:08}_{i * 7919 % 10**5}.JPEG", i // 1300)
        for i in range(140_000)
    ]
    pd.DataFrame(rows, columns=["path", "label"]).to_parquet(tmp_path / "list.parquet")
    text = "".join(f"{path} {label}\n" for path, label in rows)
    files = [
        saved(tmp_path, text),
        saved(tmp_path, text.replace(" ", ","), "a.csv"),
        saved(tmp_path, np.array(rows)),
    ]
    expected = onecopy.share(rows)
    assert expected == rows
    assert expected.nbytes <= 20 * len(rows)
    for file in [*files, tmp_path / "list.parquet"]:
        assert fingerprint(read_file_list(file)) == fingerprint(expected)
    with pytest.raises(OnecopyError, match=r"line 140002: the label 'cat'"):
        read_file_list(saved(tmp_path, text + "\nx.jpg cat\n", "late.txt"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,1\n\nb.jpg\nc.jpg,2\n", "line 3.*too few columns"),
        ("a.jpg\nb.jpg,1\nc.jpg,2\n", "line 1.*too few columns"),
        ("a.jpg 1\nb.jpg\nc.jpg\n", "line 2.*too few columns"),
        ("a.jpg,1\nb,c.jpg,1\nd.jpg,1\n", "line 2.*too many columns"),
        ("path,label\na.jpg,1\nb.jpg,cat\n", "line 3.*'cat'.*mixes"),
        ("a.jpg,1\nb.jpg,2\nTotal,3\n", "line 3.*total"),
        ("a.jpg,1\nb.jpg,2\ntotal,3\n", "line 3.*total"),
        ("a.jpg,cat\nb.jpg,\n", "line 2.*no label"),
        ("#1.jpg,1\nb.jpg,2\n", "line 1.*comment, or a path"),
        ("# nothing yet\n", "only comments"),
        ('a.wav,Yes.\nb.wav,"Come in," he said.\nc.wav,No.\n', "line 2.*quote"),
        ("a.jpg,1\n,2\nc.jpg,2\n", "line 2.*path is empty"),
        ('a.jpg,1\n"b.jpg,1\nc.jpg,1\n', "line 2.*quote"),
        ('a.jpg,x\nb.jpg,"y\nc.jpg,z\n', "line 2.*quote"),
        ("a.jpg,1,640\nb.jpg,2,480\n", "which hold the labels.*Pass label_column="),
        ("path,width,height\na.jpg,1,2\n", "not clear which"),
        ("Training set 2024\na.jpg 1\nb.jpg 2\n", "line 1.*title"),
        ("a.jpg sea lion\nb.jpg dog\nc.jpg dog\n", "line 1.*too many columns.*Quote"),
        ("a.jpg dog\nb.jpg sea lion\nc.jpg dog\n", "line 2.*too many columns.*Quote"),
        pytest.param("a.jpg 1\n" + "x" * 10**7, "line 2.*limit of 8192", id="long line"),
        ("a.jpg,1\né.jpg,2\n".encode("latin-1"), "line 2.*UTF-8"),
        ("a.jpg,1\n".encode("utf-16"), "line 1.*UTF-8"),
        ("\n", "lists no files"),
        ("path,label\n", "lists no files"),
        (np.array(ROWS, object), r"pickle.*once\(np.load\)"),
        (np.array(ROWS).T, "shape"),
        (np.arange(3), "row 1.*number"),
        (np.array([("a.jpg", "1"), ("b.jpg", "x")]), "row 2.*'x'"),
        (np.array([("cat", "a.jpg"), ("dog", "b.jpg")]), r"1: \('a.jpg'\).*Pass path_column="),
        (np.array([("path", "label"), ("a.jpg", "cat"), ("b.jpg", "dog")]), "row 1.*header"),
        (np.array([ord("a"), 0x110000], np.uint32).view("U2"), "damaged.*no text"),
        (np.array([2**32 - 1, 1], ">u4").view([("path", ">U1"), ("label", ">i4")]), "damaged.*no text"),
        (pa.table([["a.jpg"], [1]], names=["x", "x"]), "several columns named 'x'"),
        (pa.table({"path": pa.array([b"a\xff.jpg"]).view(pa.string())}), "Parquet.*UTF8"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, content, message):
    path = saved(tmp_path, content)
    with pytest.raises(OnecopyError, match=f"{path}.*{message}"):
        read_file_list(path)


def test_files_that_are_missing_short_or_of_unequal_length(tmp_path):
    paths = saved(tmp_path, np.array(PATHS))
    with pytest.raises(FileNotFoundError, match=r"absent\.txt"):
        read_file_list(paths, tmp_path / "absent.txt")
    with pytest.raises(OnecopyError, match=r"list\.npy' has 3 rows and .*labels\.npy' has 2"):
        read_file_list(paths, saved(tmp_path, np.arange(2), "labels"))
    for name in ("cut.npy", "cut.parquet"):
        with pytest.raises(OnecopyError, match=name):
            read_file_list(saved(tmp_path, paths.read_bytes()[:-9] if "npy" in name else b"PAR1", name))


@given(st.lists(st.sampled_from(["a.jpg", "b", "1", "path", "label", *'\n\n\r,;\t "#/é'])).map("".join))
def test_any_text_gives_rows_or_our_own_error(tmp_path_factory, text):
    try:
        rows = read_file_list(saved(tmp_path_factory.mktemp("any"), text))
    except OnecopyError as error:
        assert "list.txt" in str(error)
    else:
        assert all(path and "\n" not in path for path, _ in rows)


def test_a_kept_list_outlives_its_run_and_is_replaced_when_its_file_changes(tmp_path):
    path, home = saved(tmp_path, "a.jpg 1\n"), str(tmp_path / "kept")
    code = (
        f"import onecopy, sys; rows = onecopy.read_file_list({str(path)!r}, keep=True, directory={home!r});"
        "print(len(rows), 'pyarrow' in sys.modules, 'pandas' in sys.modules, 'torch' in sys.modules)"
    )

    def run():
        return subprocess.check_output([sys.executable, "-c", code], text=True).strip()

    assert [run(), run()] == ["1 True False False", "1 False False False"]
    path.write_text("a.jpg 1\nb.jpg 2\n")
    assert run() == "2 True False False"
    assert [entry.kept for entry in inventory(home) if entry.name == str(path)] == [True]
