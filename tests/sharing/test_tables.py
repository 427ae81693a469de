"""Values that keep their library's own type: Arrow's, Hugging Face's and SciPy's, and frames of bytes."""

import gc
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import warnings
import weakref
from collections import deque
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse as sp
import torch
from support.ranks import succeed

import onecopy
from onecopy import OnecopyWarning, share
from onecopy.memory.inventory import inventory
from onecopy.sharing.containers import shared_buffers

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")

ROWS = 2000
HANDLE_BYTES = 100_000  # Each value has 1.6 MB or more. A dataset's class names are in its handle.


def blobs(count=ROWS, size=1000):
    generator = np.random.default_rng(0)
    return [generator.bytes(size) for _ in range(count)]


def table():
    gaps = [None if row % 7 == 0 else row for row in range(ROWS)]
    boxes = [[{"x": row / 2}] * (row % 3) for row in range(ROWS)]
    return pa.table({"image": blobs(), "label": gaps, "boxes": boxes}, metadata={"split": "train"})


def hugging_face():
    features = datasets.Features(
        image=datasets.Value("binary"), label=datasets.ClassLabel(names=list(map(str, range(1000))))
    )
    return datasets.Dataset.from_dict({"image": blobs(), "label": np.arange(ROWS) // 2}, features)


def lengths(batch):
    return {"length": list(map(len, batch["image"]))}


def sparse():
    return sp.random(ROWS, 500, 0.2, "csr", random_state=0)


def content(value):
    if sp.issparse(value):
        return value.toarray().tobytes()
    if isinstance(value, datasets.Dataset):
        return repr(value[:50]), repr(value[-1]), len(value), value.format["type"], value.features
    if isinstance(value, dict):
        return {key: content(item) for key, item in value.items()}
    return value.to_pylist() if hasattr(value, "to_pylist") else pd.DataFrame(value).to_numpy().tolist()


def through_once(value):
    holder = (each for each in [value])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*reads holder")
        return onecopy.once(lambda: next(holder))()


def as_attribute(value):
    return share(SimpleNamespace(data=value)).data


VALUES = {
    "table": table,
    "batch": lambda: table().to_batches()[0],
    "array": lambda: pa.array(blobs()),
    "dictionary": lambda: pa.array(blobs()).dictionary_encode(),
    "chunks": lambda: pa.chunked_array([blobs()[start : start + 100] for start in range(0, ROWS, 100)]),
    "slice": lambda: table().slice(3, 1500),
    "arrow-frame": lambda: pa.concat_tables([table()] * 2).select([0]).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow-column": lambda: pd.array(blobs(), "binary[pyarrow]"),
    "bytes-frame": lambda: pd.DataFrame({"image": blobs(), "label": range(ROWS)}),
    "short-bytes-frame": lambda: pd.DataFrame({"image": blobs(20, 100_000)}),
    "short-bytes-array": lambda: np.array(blobs(20, 100_000), object),
    "dataset": hugging_face,
    "formatted": lambda: hugging_face().with_format("torch", ["label"]),
    "transformed": lambda: hugging_face().with_transform(lengths),
    "shuffled": lambda: hugging_face().select(np.arange(9000) * 7 % ROWS),
    "joined": lambda: datasets.concatenate_datasets([hugging_face(), hugging_face().select(range(9))]),
    "splits": lambda: hugging_face().train_test_split(0.1, seed=0),
    "csr": sparse,
    "csc": lambda: sp.csc_array(sparse()),
    "coo": lambda: sp.coo_array(sparse()),
    "bsr": lambda: sparse().tobsr((2, 2)),
    "dia": lambda: sp.dia_array((np.ones((400, 500)), range(400)), (500, 500)),
}


@pytest.mark.parametrize("way", [share, as_attribute, through_once])
@pytest.mark.parametrize("kind", VALUES)
def test_a_value_keeps_its_type_and_is_sent_as_a_handle(kind, way):
    plain = VALUES[kind]()
    shared = way(plain)
    message = ForkingPickler.dumps(shared)
    assert len(message) < HANDLE_BYTES
    received = pickle.loads(message)
    assert isinstance(shared, type(plain)) and type(received) is type(shared)
    assert content(received) == content(shared) == content(plain)
    assert onecopy.audit(SimpleNamespace(data=shared)).findings == []
    torch.save(shared, file := io.BytesIO())
    assert b"onecopy" not in file.getvalue()
    assert content(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) == content(plain)


def test_what_is_made_from_a_shared_value_without_a_copy_is_sent_as_a_handle_too():
    rows, dataset, matrix = share((table(), hugging_face(), sparse()))
    for made in (rows.slice(5), rows["image"], dataset.with_format("numpy").shuffle(0), matrix.T):
        assert len(message := ForkingPickler.dumps(made)) < HANDLE_BYTES
        assert content(pickle.loads(message)) == content(made)
    private = table()
    assert pickle.loads(ForkingPickler.dumps(private)).equals(private)
    assert share(rows) is rows and dataset.map(lengths, batched=True)[3]["length"] == 1000


def shared_bytes():
    return sum(each.nbytes for each in inventory() if os.getpid() in each.pids)


@pytest.mark.parametrize("way", [share, through_once])
def test_a_table_and_its_pieces_are_stored_once_and_the_original_is_freed(way):
    gc.collect()
    before, allocated, whole = shared_bytes(), pa.total_allocated_bytes(), table()
    rows = [(whole.select([0]).slice(row, 1), row) for row in range(600)]
    shared = way(SimpleNamespace(images=whole["image"], boxes=whole["boxes"], whole=whole, rows=rows))
    assert shared.rows[599][0].equals(whole.select([0]).slice(599, 1))
    assert shared_bytes() - before < 1.2 * whole.nbytes
    del whole, rows
    gc.collect()
    assert pa.total_allocated_bytes() <= allocated


FREED = """
import os, sys, onecopy, pandas, pyarrow, pyarrow.parquet

def private_bytes():
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "RssAnon" in line)

def load(read, name):
    return read(os.path.join(sys.argv[1], name))

for read in (pyarrow.parquet.read_table, pandas.read_parquet):
    for way in (lambda name: onecopy.share(load(read, name)), lambda name: onecopy.once(load)(read, name)):
        small, before = way("small"), private_bytes()
        large = way("large")
        assert private_bytes() - before < 30_000_000, (read, private_bytes() - before)
"""


def test_the_allocators_do_not_keep_the_private_copy(tmp_path):
    for name, count in (("small", 9), ("large", 4000)):
        pyarrow.parquet.write_table(pa.table({"image": blobs(count, 20_000)}), tmp_path / name)
    subprocess.run([sys.executable, "-c", FREED, tmp_path], check=True)


def test_a_row_that_is_a_slice_takes_only_its_own_room():
    whole = table()
    rows = share(iter(whole.to_batches(20)))
    assert rows.nbytes < 1.2 * whole.nbytes and pa.Table.from_batches(list(rows)).equals(whole)


def test_the_memory_goes_with_the_last_view():
    shared = share(table())
    pages = weakref.ref(shared_buffers.find(np.frombuffer(shared["image"].chunk(0).buffers()[2], "u1"))[0])
    column = shared["image"]
    del shared
    gc.collect()
    assert column.to_pylist() == blobs() and pages() is not None
    del column
    assert pages() is None


def test_ranks_that_read_one_file_and_take_their_own_slices_hold_one_copy(tmp_path):
    pyarrow.parquet.write_table(table(), path := tmp_path / "train.parquet")

    def rank(number):
        mine = share(pyarrow.parquet.read_table(path, use_threads=False).slice(number * 500, 500))
        torch.distributed.barrier()
        assert mine["image"][0].as_py() == blobs()[number * 500]
        buffer = np.frombuffer(mine["image"].chunk(0).buffers()[2], "u1")
        return shared_buffers.find(buffer)[0].blob.segment.inode()

    assert len(set(succeed(3, rank))) == 1


def answer(pipe, matrix, rows):
    pipe.send((matrix.data[0], matrix.sum(), rows[7]["image"], onecopy.audit(rows).findings))
    matrix.data[0] = -1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_write_to_a_matrix_reaches_later_workers_and_nobody_else(method):
    plain = sparse()
    edited, other = share(plain), share(plain)
    edited.data[0] = 9
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=answer, args=(theirs, edited, share(hugging_face())))
    worker.start()
    theirs.close()
    assert ours.recv() == (9, edited.sum(), blobs()[7], [])
    worker.join()
    assert edited.data[0] == 9 and other.data[0] == plain.data[0] != 9


@pytest.mark.parametrize("has_page_map", [True, False])
@pytest.mark.parametrize("edit", ["m[3, 4] = 5", "m *= 2", "m.sort_indices()", "m.max()", "m.setdiag(1)"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_a_matrix_takes_every_edit(edit, has_page_map, monkeypatch):
    if not has_page_map:
        monkeypatch.setattr(shared_buffers, "sees_writes", lambda: False)
    plain = sparse()[:, ::-1]  # SciPy sorts such indices in place, even for a read.
    shared = share(plain)
    for matrix in (plain, shared):
        exec(edit, {"m": matrix})
    assert content(pickle.loads(ForkingPickler.dumps(shared))) == content(shared) == content(plain)


def test_each_caller_of_once_gets_a_matrix_of_its_own():
    build = onecopy.once(sparse)
    build().data[:] = 0
    assert content(build()) == content(sparse())


def test_a_table_that_is_mapped_from_a_file_stays_there(tmp_path):
    hugging_face().save_to_disk(tmp_path)
    mapped = datasets.load_from_disk(tmp_path)
    shared = share(SimpleNamespace(dataset=mapped, table=mapped.data.table))
    assert shared.dataset is mapped and shared.table is mapped.data.table


def test_samples_that_are_slices_do_not_use_up_descriptors():
    shared, before = share(table()), len(os.listdir("/proc/self/fd"))
    kept = [pickle.loads(ForkingPickler.dumps(shared.slice(row, 1))) for row in range(40)]
    assert len(os.listdir("/proc/self/fd")) < before + 10 and kept[39].equals(shared.slice(39, 1))


def test_a_column_that_a_shared_frame_gains_is_shared_by_another_call():
    frame = share(pd.DataFrame({"label": range(ROWS)}))
    assert share(frame) is frame
    frame["image"] = blobs()
    assert len(ForkingPickler.dumps(again := share(frame))) < HANDLE_BYTES and again.image[5] == blobs()[5]


@pytest.mark.parametrize("way", [share, through_once])
@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: set(blobs()), "dict.fromkeys"),
        (lambda: deque(blobs()), r"list\(value\)"),
        (lambda: bytes(2_000_000), "memoryview"),
        (lambda: io.BytesIO(bytes(2_000_000)), "BytesIO"),
        (lambda: sparse().tolil(), "tocsr"),
        (lambda: sparse()[:400].todok(), "tocsr"),
        (lambda: pd.DataFrame({"label": 0, "image": [None, *blobs()]}), "column 'image'"),
        (lambda: np.ma.masked_equal(np.arange(300_000), 0), "MaskedArray"),
        (lambda: torch.ones(400, 400).to_sparse(), "Tensor"),
    ],
    ids=["set", "deque", "bytes", "file", "lil", "dok", "gaps", "subclass", "sparse-tensor"],
)
def test_what_stays_private_is_named(build, named, way):
    value = build()
    with pytest.warns(OnecopyWarning, match=f"stays private.* extra .*{named}"):
        assert isinstance(way(SimpleNamespace(extra=value, rows=list(range(ROWS)))).extra, type(value))
