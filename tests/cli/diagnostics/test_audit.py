import pickle
import random
import threading
import tracemalloc
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
import scipy.sparse as sp
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

import onecopy

ROWS = 30_000


class Holder(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        raise AssertionError("an audit loads no sample")


@dataclass
class Row:
    path: str
    weight: float


def paths(count=ROWS):
    return [f"train/image_{index:020d}.jpg" for index in range(count)]


def images():
    return [bytes(1000) + path.encode() for path in paths(2000)]


def attributes(dataset):
    return [finding.attribute for finding in onecopy.audit(dataset).findings]


def pooled_labels():
    labels = [f"class {index:0200d}" for index in range(3000)]
    return [(path, labels[index % 3000]) for index, path in enumerate(paths())]


@pytest.mark.parametrize(
    "build",
    [
        lambda: [(path, index) for index, path in enumerate(paths())],
        lambda: [{"path": path, "box": [index / 3, 1.0]} for index, path in enumerate(paths())],
        lambda: {path: index for index, path in enumerate(paths())},
        lambda: set(paths()),
        lambda: [Row(path, index / 3) for index, path in enumerate(paths())],
        lambda: pd.DataFrame({"path": paths(), "other": paths()}, dtype=object),
        lambda: [np.zeros(index % 100) for index in range(ROWS)],
        lambda: list(np.zeros((ROWS, 100))),
        lambda: [np.zeros(200)[:10] for _ in range(ROWS)],
        lambda: [(row[:-1], row[1:]) for row in map(np.zeros, [200] * ROWS)],
        lambda: pd.DataFrame({"path": paths(), "label": 0}, dtype=object).to_records(),
        lambda: ["x" * 1000] * 200_000,
        pooled_labels,
    ],
    ids=[
        "tuples",
        "dicts",
        "dict",
        "set",
        "objects",
        "frame",
        "arrays",
        "views",
        "crops",
        "two-views-a-row",
        "records",
        "one-string",
        "pooled-labels",
    ],
)
def test_a_size_is_close_to_what_was_allocated(build):
    tracemalloc.start()
    try:
        dataset = Holder(table=build())
        allocated = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    (finding,) = onecopy.audit(dataset).findings
    assert finding.attribute == "table"
    assert finding.nbytes == pytest.approx(allocated, rel=0.25)


@pytest.mark.parametrize(
    "build",
    [
        lambda: list(torch.zeros(ROWS, 1000)),
        lambda: [row for _ in range(ROWS // 100) for row in torch.zeros(100, 1000)],
        lambda: [torch.zeros(1000)[:10] for _ in range(ROWS)],
        lambda: [torch.zeros(1000) for _ in range(ROWS)],
        lambda: list(
            map(pa.array(np.zeros(ROWS * 1000, "f4")).slice, range(0, ROWS * 1000, 1000), [1000] * ROWS)
        ),
    ],
    ids=["rows-of-one", "rows-of-batches", "crops", "whole", "arrow-slices"],
)
def test_views_count_the_memory_that_they_keep_alive_once(build):
    (finding,) = onecopy.audit(Holder(table=build())).findings
    assert finding.rank_bytes == pytest.approx(ROWS * 4000, rel=0.15)


def test_each_kind_is_copied_only_where_it_really_is(tmp_path):
    np.save(tmp_path / "mapped.npy", np.zeros(2_000_000))
    dataset = Holder(
        rows=paths(),
        array=np.zeros(1_000_000),
        frame=pd.DataFrame({"path": paths(100_000)}, dtype="string[pyarrow]"),
        tensor=torch.zeros(3_000_000),
        mapped=np.load(tmp_path / "mapped.npy", mmap_mode="r"),
        view_of_shared=torch.zeros(1_000_000).share_memory_().numpy(),
        shared=torch.zeros(1_000_000).share_memory_(),
        meta=torch.zeros(1_000_000, device="meta"),
        small=paths(100),
    )
    findings = onecopy.audit(dataset).findings
    costs = {
        finding.attribute: [
            size > 10**6 for size in (finding.rank_bytes, finding.fork_bytes, finding.spawn_bytes)
        ]
        for finding in findings
    }
    assert costs == {
        "rows": [True, True, True],
        "array": [True, False, True],
        "frame": [True, False, True],
        "tensor": [True, False, False],
        "mapped": [False, False, True],
        "view_of_shared": [False, False, True],
    }
    assert [finding.attribute for finding in findings[:3]] == ["mapped", "tensor", "array"]


def test_it_looks_through_wrappers_and_nested_objects():
    inner = Holder(index=SimpleNamespace(splits={"train": paths(2 * ROWS)}))
    dataset = Subset(ConcatDataset([Holder(rows=paths()), inner, inner]), [0])
    assert attributes(dataset) == ["dataset.datasets[1].index.splits['train']", "dataset.datasets[0].rows"]


def test_many_small_datasets_add_up():
    assert attributes(ConcatDataset([Holder(rows=paths(500)) for _ in range(100)])) == ["datasets[*].rows"]


def test_an_alias_counts_once_and_is_fixed_as_a_whole():
    rows = paths()
    (finding,) = onecopy.audit(Holder(samples=rows, imgs=rows)).findings
    assert (finding.attribute, finding.fix) == ("samples", "dataset = onecopy.share(dataset)")


def test_cycles_and_code_that_raises_do_no_harm():
    def refuse(*_):
        raise RuntimeError("an audit runs none of the dataset's code")

    hooks = dict.fromkeys(
        ["__getattribute__", "__len__", "__iter__", "__getitem__", "__sizeof__", "__repr__"], refuse
    )
    hostile = type("Hostile", (), {"__slots__": ("rows", "unset"), "broken": property(refuse), **hooks})()
    hostile.rows = type("Rows", (list,), hooks)(paths())
    dataset = Holder(part=hostile, loop=[], chain=None, sparse=torch.eye(3).to_sparse(), rest=iter(range(5)))
    dataset.me = dataset
    dataset.loop.extend([dataset.loop, dataset])
    for _ in range(3000):
        dataset.chain = SimpleNamespace(rest=dataset.chain)
    state = random.getstate()
    assert attributes(dataset) == ["part.rows"]
    assert random.getstate() == state and next(dataset.rest) == 0


@pytest.mark.parametrize("columns", [40, 200])
def test_the_report_shows_names_as_text_in_a_terminal_and_a_notebook(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    report = onecopy.audit(Holder(**{"<b>\x1b[31m": paths()}))
    table, _, fixes = str(report).partition("To keep one copy")
    assert "<b>\\x1b[31m" in table and "30,000" in table and "onecopy.share" in fixes
    assert max(map(len, table.splitlines())) <= columns
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert "\x1b" not in str(report) + report._repr_html_()


@pytest.mark.parametrize(
    "build",
    [
        paths,
        lambda: tuple(paths()),
        lambda: dict.fromkeys(paths()),
        lambda: set(paths()),
        lambda: {*paths(), None},
        lambda: bytes(10**7),
        lambda: np.zeros(10**6),
        lambda: np.array(paths(), object),
        lambda: torch.zeros(10**6),
        lambda: [np.full(100_000, index) for index in range(20)],
        lambda: pd.DataFrame({"path": paths(100_000), "label": range(100_000)}),
        lambda: pd.DataFrame({"image": images()}),
        lambda: pa.table({"image": images()}),
        lambda: pa.array(images()).dictionary_encode(),
        lambda: datasets.Dataset.from_dict({"image": images()}),
        lambda: sp.eye(200_000, format="csr"),
        lambda: sp.eye(ROWS, format="lil"),
        lambda: sp.eye(ROWS, format="dok"),
        lambda: polars.DataFrame({"image": images()}),
        lambda: deque(paths()),
    ],
    ids=[
        "list",
        "tuple",
        "dict",
        "set",
        "mixed-set",
        "bytes",
        "array",
        "object-array",
        "tensor",
        "few-arrays",
        "frame",
        "frame-of-bytes",
        "arrow",
        "arrow-dictionary",
        "hugging-face",
        "csr",
        "lil",
        "dok",
        "polars",
        "deque",
    ],
)
@pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
def test_the_suggested_line_leaves_nothing_to_find(build):
    dataset = Holder(table=build())
    (finding,) = onecopy.audit(dataset).findings
    exec(finding.fix, {"self": dataset, "np": np, "onecopy": onecopy})
    report = onecopy.audit(dataset)
    assert report.findings == [] and "nothing" in str(report)


@dataclass(frozen=True)
class Frozen(Dataset):
    rows: list


@pytest.mark.parametrize(
    "build",
    [
        lambda: datasets.Dataset.from_dict({"image": images()}),
        lambda: Subset(datasets.Dataset.from_dict({"image": images()}), [0]),
        lambda: Holder(index=SimpleNamespace(graph=sp.eye(200_000, format="coo"))),
        lambda: Holder(splits=datasets.Dataset.from_dict({"image": images()}).train_test_split(0.1, seed=0)),
        lambda: Frozen(paths()),
    ],
    ids=["hugging-face", "subset", "nested", "splits", "frozen"],
)
def test_a_dataset_whose_code_cannot_take_a_line_is_shared_whole(build):
    names = {"dataset": build(), "onecopy": onecopy}
    (finding,) = onecopy.audit(names["dataset"]).findings
    exec(finding.fix, names)
    assert attributes(names["dataset"]) == []


@pytest.mark.parametrize(
    "build",
    [
        lambda: pd.DataFrame({"boxes": [[index] for index in range(ROWS)]}),
        lambda: pd.Index(paths(), dtype=object),
        lambda: np.ma.zeros(10**6),
        lambda: torch.zeros(10**6, requires_grad=True),
        lambda: torch.ones(400, 400).to_sparse(),
        lambda: "x" * 10**7,
        lambda: Image.new("RGB", (1000, 1000)),
        lambda: [(path, threading.Lock()) for path in paths()],
        lambda: {object(): path for path in paths()},
        lambda: SimpleNamespace(names=set(paths())),
    ],
    ids=["lists", "index", "masked", "grad", "sparse", "text", "image", "locks", "odd-keys", "nested-set"],
)
def test_no_line_is_suggested_that_would_not_help(build):
    (finding,) = onecopy.audit(Holder(table=build())).findings
    assert finding.fix.startswith("# table") and "onecopy.share" not in finding.fix


@pytest.mark.parametrize("attribute", ["train-files", "class", "a\nb"])
def test_the_suggested_line_runs_whatever_the_attribute_is_called(attribute):
    names = {"dataset": Holder(**{attribute: paths()}), "onecopy": onecopy}
    exec(onecopy.audit(names["dataset"]).findings[0].fix, names)
    assert attributes(names["dataset"]) == []


def test_a_shared_dataset_has_no_findings():
    dataset = Subset(
        Holder(rows=paths(), pixels=np.ones(10**6), labels=torch.ones(10**6)), list(range(10**5))
    )
    assert len(attributes(dataset)) == 4
    assert attributes(onecopy.share(dataset)) == []


def test_a_cache_reports_its_sources_tables_by_their_own_names(name):
    class Source(Holder):
        def __getitem__(self, index):
            return len(self.rows[index])

    source = Source(rows=paths())
    assert attributes(onecopy.cache(source, name)) == ["rows"]
    assert attributes(onecopy.cache(Subset(source, [0]), name)) == ["dataset.rows"]
    assert attributes(onecopy.cache(onecopy.share(source), name)) == []


def test_image_datasets_have_no_findings_until_their_rows_are_edited(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "cats" / "0.png")
    image = (tmp_path / "cats" / "0.png").read_bytes()
    # With so many links, any write in a later test of this process might be taken for a change to one.
    for index in range(1, 8000):
        (tmp_path / "cats" / f"{index:080d}.png").write_bytes(image)
    folder = onecopy.ImageFolder(tmp_path)
    assert attributes(folder) == []
    assert attributes(onecopy.ImageList(list(folder.samples))) == []
    folder.samples.sort(reverse=True)
    assert attributes(folder) == ["samples"]
    folder.captions, wanted = paths(), list(folder.samples)
    for finding in onecopy.audit(folder).findings:
        exec(finding.fix, {"dataset": folder, "onecopy": onecopy})
    assert attributes(folder) == [] and list(folder.samples) == wanted
    assert folder[5][1] == 0 and list(pickle.loads(pickle.dumps(folder)).samples) == wanted


@pytest.mark.parametrize(("mode", "pixel_bytes"), [("L", 1), ("I;16", 2), ("RGB", 4)])
def test_decoded_images_count_by_their_pixels(mode, pixel_bytes):
    (finding,) = onecopy.audit(Holder(images=[Image.new(mode, (200, 100)) for _ in range(100)])).findings
    assert finding.nbytes == pytest.approx(2_000_000 * pixel_bytes, rel=0.1)
