"""`ImageList` over the lists that data sets publish: columns, several labels, and paths that need help."""

import math
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1

from onecopy import ImageList, Loader, OnecopyError, OnecopyWarning, read_file_list, stats
from onecopy.errors import MissingError
from onecopy.memory.inventory import inventory


@pytest.fixture
def rows(folder):
    return [(os.path.relpath(path, folder), label) for path, label in datasets.ImageFolder(folder).samples]


@pytest.fixture
def frame(rows):
    paths, labels = zip(*rows)
    return pd.DataFrame({"id": range(12), "file": paths, "kind": labels, "tall": [0, 1] * 6, "age": 0.5})


@pytest.fixture(params=["csv", "frame", "dicts", "named tuples"])
def table(request, frame, tmp_path):
    frame.to_csv(tmp_path / "list.csv", index=False)
    return {
        "csv": tmp_path / "list.csv",
        "frame": frame,
        "dicts": frame.to_dict("records"),
        "named tuples": list(frame.itertuples(index=False)),
    }[request.param]


@pytest.mark.parametrize("columns", [("file", "kind"), (1, 2)])
def test_columns_are_chosen_by_name_or_position(table, folder, rows, columns):
    dataset = ImageList(table, folder, path_column=columns[0], label_column=columns[1])
    assert dataset.samples == rows and dataset.classes == [0, 1, 2]
    assert list(dataset) == list(datasets.ImageFolder(folder))


@pytest.mark.parametrize(
    ("labels", "last"),
    [(["tall", "kind"], [1, 2]), (["kind", "age"], [2.0, 0.5]), (slice(2, 4), [2, 1]), (["tall"], [1])],
)
def test_several_labels_are_one_tensor(table, folder, labels, last):
    dataset = ImageList(table, folder, v1.PILToTensor(), path_column="file", label_column=labels, size=(8, 8))
    expected = torch.tensor(last)
    for label in (dataset[11][1], pickle.loads(pickle.dumps(dataset))[11][1]):
        assert label.dtype == expected.dtype and torch.equal(label, expected)
    ((_, stock),) = DataLoader(dataset, 12)
    ((_, ours),) = Loader(dataset, 12, num_workers=1)
    assert ours.dtype == stock.dtype and torch.equal(ours, stock) and torch.equal(ours[11], expected)


def test_a_list_that_was_read_before_gives_tensors_and_the_users_tuples_stay(frame, folder, tmp_path, rows):
    frame.to_csv(tmp_path / "list.csv", index=False)
    read = read_file_list(tmp_path / "list.csv", path_column="file", label_column=["kind", "tall"])
    assert ImageList(read, folder, is_valid_file=lambda path: "class2" in path)[1][1].tolist() == [2, 1]
    assert ImageList([(path, (label, 1)) for path, label in rows], folder)[0][1] == (0, 1)


def test_a_gap_among_several_labels_is_nan_and_text_is_refused(folder, rows):
    wide = [(path, label, None if label else 1, "x") for path, label in rows]
    first, second = ImageList(wide, folder, path_column=0, label_column=[1, 2])[11][1].tolist()
    assert first == 2 and math.isnan(second)
    with pytest.raises(OnecopyError, match="the label 'x'.*only numbers"):
        ImageList(wide, folder, path_column=0, label_column=[1, 3])


def test_a_column_that_is_not_there_or_not_named_shows_the_columns(table, folder):
    with pytest.raises(OnecopyError, match="(?s)breed.*kind"):
        ImageList(table, folder, path_column="file", label_column="breed")
    with pytest.raises(OnecopyError, match="(?s)9.*kind"):
        ImageList(table, folder, path_column=9, label_column="kind")


def test_rows_with_too_many_columns_name_the_arguments(frame, folder):
    with pytest.raises(OnecopyError, match="path_column and the label_column"):
        ImageList(frame.itertuples(), folder)
    with pytest.raises(OnecopyError, match="the data frame has several columns.*'tall'.*Pass label_column="):
        ImageList(frame, folder)


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        (["file"], {}),
        (["label", "file"], {}),
        (["age", "file"], {}),
        (["id", "file", "label", "age"], {}),
        (["age", "label", "file"], {"path_column": "FILE"}),
        (["age", "tall", "file"], {"label_column": "tall"}),
    ],
)
def test_a_frame_gives_the_rows_of_its_csv(frame, folder, tmp_path, columns, named):
    frame = frame.rename(columns={"kind": "label"})[columns]
    frame.to_csv(tmp_path / "list.csv", index=False)
    rows = ImageList(frame, folder, **named).samples
    assert rows == ImageList(tmp_path / "list.csv", folder, **named).samples and rows[0][0] == frame.file[0]


def test_a_frames_column_may_be_named_by_a_number(folder, rows):
    assert ImageList(pd.Series(dict(rows)).reset_index(), folder).samples == rows
    assert ImageList(pd.DataFrame(rows), folder).samples == rows


def test_ids_that_have_lost_their_zeros_are_named_as_the_cause(folder):
    with pytest.raises(MissingError, match="leading zeros.*dtype=str"):
        ImageList(pd.DataFrame({"id": [0, 3], "label": 1}), folder / "class0", suffix=".jpg")


def test_a_suffix_completes_ids_that_are_numbers(folder, tmp_path):
    (folder / "class0/003.jpg").rename(folder / "17.jpg")
    (tmp_path / "list.csv").write_text("id,label\n17,1\n")
    for table in (tmp_path / "list.csv", pd.DataFrame({"id": [17], "label": [1]})):
        dataset = ImageList(table, folder, path_column="id", label_column="label", suffix=".jpg")
        assert dataset.samples == [("17.jpg", 1)] and dataset[0][0].size == (71, 69)
    assert ImageList(table, folder, suffix=".jpg").samples == [("17.jpg", 1)]
    with pytest.raises(MissingError, match="Pass suffix='.jpg' with its dot"):
        ImageList(table, folder, suffix="jpg")


def test_a_leading_slash_starts_at_the_root_unless_the_file_is_there(folder, rows):
    stock = list(datasets.ImageFolder(folder))
    dataset = ImageList([(f"/{path}", label) for path, label in rows], folder)
    assert list(dataset) == stock and stats(ImageList(rows, folder)).cached == 12
    assert ImageList([(str(folder / rows[0][0]), 0)], folder / "class1")[0] == stock[0]


@pytest.mark.parametrize(
    ("spoil", "root", "advice"),
    [
        (lambda path, label: (path[:-4], label), "photos", "Pass suffix='.jpg'"),
        (lambda path, label: (path, label), "", "Pass root='.*photos'"),
        (lambda path, label: (f"photos/{path}", label), "photos", "without the leading 'photos'"),
        (lambda path, label: (path.replace("/", "\\"), label), "photos", "backslashes"),
        (lambda path, label: (str(label), path), "photos", "labels name files"),
        (lambda path, label: (path[7:], path[:6]), "photos", "folder of its label"),
        (lambda path, label: (f"{label}.png", label), "photos", "Check root"),
    ],
)
def test_a_list_whose_files_are_not_there_names_the_likely_cause(rows, tmp_path, spoil, root, advice):
    with pytest.raises(MissingError, match=f"none of the list's files.*{advice}"):
        ImageList([spoil(*row) for row in rows], tmp_path / root, on_error="substitute")


def test_classes_explain_themselves_where_labels_have_none(frame, folder, rows):
    several = ImageList(frame, folder, path_column="file", label_column=["kind", "tall"])
    arrays = ImageList([(path, np.eye(3)[label]) for path, label in rows], folder)
    for dataset, reason in ((several, "several labels"), (arrays, "not all numbers or all text")):
        assert not hasattr(dataset, "class_to_idx")
        with pytest.raises(OnecopyError, match=f"no classes.*{reason}"):
            _ = dataset.classes
    with pytest.warns(OnecopyWarning, match="no classes.*no labels"):
        assert ImageList([path for path, _ in rows], folder).classes == []


def test_its_rows_lie_in_the_directory_too(folder, rows, tmp_path):
    before = {entry.inode for entry in inventory() if os.getpid() in entry.pids}
    dataset = ImageList(rows, folder, directory=tmp_path / "ssd")
    dataset.samples.pop()
    new = [entry for entry in inventory() if os.getpid() in entry.pids and entry.inode not in before]
    assert len(new) == 3 and all(entry.path.startswith(str(tmp_path / "ssd")) for entry in new)


def test_a_gap_in_a_frame_is_no_class(folder, frame):
    frame["kind"] = [math.nan, 2, math.nan] + [1] * 9
    assert ImageList(frame[["file", "kind"]], folder).classes == [1, 2]
