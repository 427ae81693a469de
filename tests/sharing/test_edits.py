"""An edit of a shared row takes effect, except in the copy from which a dataset makes a sample."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import tracemalloc
from collections import UserDict, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import onecopy
from onecopy import share
from onecopy.identity.hashing import fingerprint
from onecopy.memory.stores.blob import is_shared

COUNT = 600
Pair = namedtuple("Pair", "path boxes")


@dataclass
class Record:
    label: int
    boxes: list


def flat(i):
    return {"path": f"{i}.jpg", "label": 0}


def nested(i):
    return {"id": i, "boxes": [[0, 0]], "tags": {"a"}, "mask": np.zeros((2, 2)), "weights": torch.zeros(2, 2)}


def read_all(rows):
    """Read enough for every row that is not held to be let go."""
    for _ in rows:
        pass
    gc.collect()


def same(shared, plain):
    return list(map(repr, shared)) == list(map(repr, plain))


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (flat, "rows[5]['label'] = 1"),
        (flat, "rows[5]['label'] = 0.0"),
        (flat, "rows[5]['label'] += 1; rows[5]['label'] += 1"),
        (flat, "rows[5]['class'] = rows[5].pop('label')"),
        (flat, "for row in rows: row['label'] = 1"),
        (flat, "for row in rows[3:9] + rows.copy()[-1:]: del row['path']"),
        (flat, "for row in reversed(rows): row.update(label=2)"),
        (flat, "row = rows[5]; read_all(rows); row['label'] = 1; del row"),
        (flat, "first, second = rows[5], rows[5]; first['a'] = 1; second['b'] = 2"),
        (flat, "rows[5]['load'] = read_all"),
        (lambda i: [i, 0], "rows[7][1] = 1"),
        (lambda i: (i, []), "rows[7][1].append(1)"),
        (lambda i: Pair("a", []), "rows[7].boxes.append(1)"),
        (lambda i: Record(0, []), "rows[7].label = 1; rows[8].boxes += [1]"),
        (lambda i: Record(0, []), "boxes = rows[7].boxes; read_all(rows); boxes.append(1); del boxes"),
        (nested, "rows[5]['boxes'][0][1] = 4; rows[6]['tags'].clear()"),
        (nested, "rows[5]['mask'][0] = 1; rows[6]['weights'].add_(1)"),
        (lambda i: np.zeros(4), "rows[5].shape = 2, 2"),
        (lambda i: {"mask": np.zeros(4)}, "rows[5]['mask'] = rows[5]['mask'].astype(int).reshape(2, 2)"),
        (lambda i: {"data": b"ab"}, "rows[5]['data'] = np.frombuffer(rows[5]['data'], 'u1')"),
        (nested, "box = rows[5]['boxes'][0]; read_all(rows); box.append(1)"),
        (nested, "view = rows[5]['mask'][0]; read_all(rows); view += 1"),
        (nested, "view = rows[5]['weights'].numpy(); read_all(rows); view += 1"),
    ],
)
def test_an_edit_has_the_effect_that_it_has_on_a_list(make, edit):
    plain = [make(i) for i in range(50)]
    shared = share(plain)
    before = fingerprint(shared)
    for rows in (plain, shared):
        exec(edit, {"rows": rows, "read_all": read_all, "np": np})
    read_all(shared)
    assert same(shared, plain) and same(map(shared.__getitem__, range(50)), plain)
    assert same(pickle.loads(pickle.dumps(shared)), plain)
    assert fingerprint(shared) != before


def test_columns_and_other_processes_see_an_edit():
    rows = share([flat(i) for i in range(COUNT)])
    labels = rows.column("label")
    assert labels[5] == 0
    rows[5]["label"] = 7
    assert labels[5] == sum(labels) == np.array(labels).sum() == 7
    handle = ForkingPickler.dumps(rows)
    assert len(handle) < 2000 and pickle.loads(handle)[5]["label"] == 7
    boxes = share([{"boxes": []}]).column("boxes")
    boxes[0].append(1)
    assert boxes == [[1]]


def test_sharing_again_moves_edited_rows_back():
    data = share(SimpleNamespace(rows=[flat(i) for i in range(COUNT)]))
    for row in data.rows:
        row["label"] = 1
    again = share(data).rows
    assert again == data.rows and len(ForkingPickler.dumps(again)) < 2000


def test_a_defaultdict_gains_a_key_whose_default_is_edited():
    plain = defaultdict(list, {i: [i] for i in range(9)})
    shared = share(plain)
    for index in (plain, shared):
        index[3].append(0)
        index["new"].append(1)
        index["new"].append(2)
        for values in index.values():
            values.append(3)
    assert shared["only read"] == [] and "only read" not in shared
    for equal in (shared, pickle.loads(ForkingPickler.dumps(shared)), copy.deepcopy(shared), share(shared)):
        assert list(equal.items()) == list(plain.items()) and len(equal) == 10
        assert "new" in equal and equal.get("new") == [1, 2, 3]


def test_an_edit_through_a_wrapper_of_a_dict_takes_effect():
    items = share(UserDict({i: flat(i) for i in range(COUNT)}))
    row = items[5]
    row["label"] = 1
    assert is_shared(items.data) and items[5]["label"] == 1


def indexed():
    rows = [flat(i) for i in range(COUNT)]
    return SimpleNamespace(
        rows=rows, by_path={row["path"]: row for row in rows}, pairs=[(i, row) for i, row in enumerate(rows)]
    )


@pytest.mark.parametrize("make", [lambda: share(indexed()), onecopy.once(indexed)])
def test_a_row_that_lies_in_several_tables_is_still_one_object(make):
    data = make()
    data.rows[5]["label"] = 1
    data.pairs[6][1]["label"] = 2
    read_all(data.pairs)
    for each in (data, pickle.loads(ForkingPickler.dumps(data))):
        assert all(map(is_shared, vars(each).values()))
        assert [each.by_path[f"{i}.jpg"]["label"] for i in (4, 5, 6)] == [0, 1, 2]
        assert [Editing(each.rows)[i]["label"] for i in (4, 5, 6)] == [1, 2, 3]
        assert each.pairs[5][1] is each.rows[5]


class Editing:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return relabel(self.read(index))

    def read(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from map(relabel, self.rows)


def relabel(row):
    row["label"] += 1
    return row


def collate(rows):
    return [relabel(row)["label"] for row in rows]


@pytest.mark.parametrize(
    "load",
    [
        lambda rows: [Editing(rows)[i]["label"] for i in range(4)],
        lambda rows: [row["label"] for row in Stream(rows)],
        lambda rows: list(*DataLoader(rows, 4, collate_fn=collate)),
        lambda rows: list(*onecopy.Loader(rows, 4, collate_fn=collate, num_workers=0)),
    ],
)
def test_code_that_makes_samples_edits_its_own_copy(load):
    rows = share([flat(i) for i in range(4)])
    held = rows[1]
    rows[2]["label"] = 5
    assert load(rows) == load(rows) == [1, 1, 6, 1]
    assert [row["label"] for row in rows] == [0, 0, 5, 0] and held is rows[1]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_load_the_edited_rows(method):
    dataset = share(Editing([flat(i) for i in range(COUNT)]))
    dataset.rows[1]["label"] = 5
    loader = DataLoader(dataset, 3, sampler=[0, 1, 1], num_workers=1, multiprocessing_context=method)
    assert next(iter(loader))["label"].tolist() == [1, 6, 6]


class Searching(Editing):
    """Like Lhotse's `CutSet`, it hands on a row that it has looked for."""

    def __getitem__(self, index):
        return next(row for row in self.rows if row["id"] == index)


def test_a_statement_that_writes_to_a_datasets_sample_reaches_the_row():
    plain, shared = (Searching(rows(nested(i) for i in range(9))) for rows in (list, share))
    for dataset in (plain, shared):
        dataset[1]["id"] = -1
        dataset[2]["boxes"].append([1, 1])
        dataset[3]["weights"].add_(1)
        Subset(dataset, [4])[0]["mask"][0] += 1
    read_all(shared.rows)
    assert same(shared.rows, plain.rows) and shared.rows[1]["id"] == -1
    with pytest.raises(onecopy.OnecopyError, match="read-only"):
        TensorDataset(share(torch.zeros(4, 4)))[1][0][2] = 1


def test_a_statement_that_only_uses_a_sample_leaves_the_row():
    dataset = Editing(share([flat(0)]))
    dataset[0]["path"].encode()
    Subset(dataset, [0])[0]["path"].encode()
    assert dataset.rows == [flat(0)]


class Threaded(Editing):
    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: relabel(self.rows[index])).result()


def test_a_workers_threads_edit_copies_too():
    loader = DataLoader(Threaded(share([flat(0)])), 3, sampler=[0, 0, 0], num_workers=1)
    assert next(iter(loader))["label"].tolist() == [1, 1, 1]


class Noting(Editing):
    def __getitem__(self, index):
        self.rows[index]["label"] += 1
        self.rows[index + 1]["path"] = None
        self.rows[index + 2].setdefault("seen", []).append(index)
        del self.rows[index + 3]["path"]
        self.rows[index + 4].update(label=len(self.rows[index]["path"]))
        own = self.rows[index + 5]
        own["label"] = self.rows[index + 6].pop("label")
        return self.rows[index]["label"]


def test_a_statement_that_writes_through_the_container_takes_effect_in_getitem_too():
    plain, shared = Noting([flat(i) for i in range(7)]), Noting(share([flat(i) for i in range(7)]))
    assert shared[0] == plain[0] == 1
    assert shared.rows == [*plain.rows[:5], flat(5), flat(6)]
    with pytest.raises(onecopy.OnecopyError, match="read-only"):
        exec("def __getitem__(table): table[1][0] = 1\n__getitem__(table)", {"table": share(np.eye(2))})


@pytest.mark.parametrize("make", [flat, nested, lambda i: Record(i, [i])])
def test_rows_that_were_only_read_are_let_go(make):
    rows = share(map(make, range(2000)))
    rows[0]
    tracemalloc.start()
    try:
        for _ in rows:
            pass
        streamed = tracemalloc.get_traced_memory()[1]
        assert len(list(rows)) == 2000
        listed = tracemalloc.get_traced_memory()[1]
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert max(streamed, left) < listed / 3
    assert fingerprint(rows) == fingerprint(share(map(make, range(2000))))


def test_no_edit_is_lost_between_threads():
    rows = share([{"seen": []} for _ in range(COUNT)])

    def visit(number):
        for index in range(COUNT):
            rows[(index * 7 + number) % COUNT]["seen"].append(number)

    threads = [threading.Thread(target=visit, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(sorted(row["seen"]) == [0, 1, 2, 3] for row in rows)


@pytest.mark.parametrize(
    "edit",
    [
        "frame.loc[3, 'label'] = 1",
        "frame.iat[3, 1] = 'b'",
        "frame.at[3, 'boxes'].append(1)",
        "frame['path'].array[3] = 'b'",
        "frame['label'] += 1",
        "frame.replace(0, 1, inplace=True)",
    ],
)
def test_a_write_to_a_frame_takes_effect(edit):
    plain = pd.DataFrame({"label": [0] * 9, "path": ["a"] * 9, "boxes": [[] for _ in range(9)]})
    shared = share(plain)
    try:
        for frame in (shared, plain):
            exec(edit, {"frame": frame})
    except ValueError as error:  # pandas 2 has no copy-on-write by default.
        assert "read-only" in str(error) and pd.__version__.startswith("2.")
    assert pickle.loads(ForkingPickler.dumps(shared)).to_dict() == shared.to_dict() == plain.to_dict()


def test_json_and_the_collector_are_left_alone_until_they_are_needed():
    program = """
import gc, json, onecopy
before = json.encoder.c_make_encoder, list(gc.callbacks)
from onecopy import SharedDict, SharedList, once, share
assert before == (json.encoder.c_make_encoder, gc.callbacks)
assert json.dumps(share([1, 2]), default=str) == "[1, 2]"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_python_ends_in_peace_with_rows_still_lent():
    program = "import onecopy, torch; rows = onecopy.share([torch.ones(2)]); rows[0]"
    subprocess.run([sys.executable, "-c", program], check=True)
