import copy
import datetime
import pickle
import random
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecopy import OnecopyError, SharedDict, SharedList, share
from onecopy.errors import ReadOnlyError
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob
from onecopy.sharing.containers.blocks import BLOCK_ROWS
from onecopy.sharing.containers.shared_list import write_rows

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Clip:
    video: str
    frame: int


texts = st.text(st.characters(exclude_categories=())) | st.text("aé\udce9\0", max_size=4)
cells = [texts, st.integers(), st.floats(allow_nan=False), st.booleans(), st.none(), st.binary()]
keys = st.recursive(
    st.one_of(cells), lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=4
)
values = st.recursive(keys, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6)
shaped = st.one_of(
    *map(st.lists, cells),
    st.lists(st.tuples(texts, st.integers())),
    st.lists(st.tuples(texts, st.none(), st.booleans()).map(list)),
    st.lists(st.fixed_dictionaries({"path": texts, "score": st.floats(allow_nan=False)})),
    st.lists(texts.map("dir/é{}é.jpg".format), min_size=60, max_size=140),
)


@given(shaped | st.lists(values), st.slices(10))
def test_a_shared_list_reads_as_the_list(rows, part):
    shared = share(rows)
    assert isinstance(shared, SharedList)
    assert list(shared) == rows == shared
    assert [shared[i] for i in range(-len(rows), len(rows))] == rows + rows
    assert list(map(type, shared)) == list(map(type, rows))
    assert shared[part] == rows[part]
    assert list(reversed(shared)) == rows[::-1]
    assert all(
        shared.index(row) == rows.index(row) and shared.count(row) == rows.count(row) for row in rows[:3]
    )
    with pytest.raises(IndexError):
        shared[len(rows)]


@given(st.dictionaries(keys, values), st.lists(keys))
def test_a_shared_dict_reads_as_the_dict(items, others):
    shared = share(items)
    assert isinstance(shared, SharedDict)
    assert list(shared.items()) == list(items.items())
    assert shared == items == shared
    assert shared.keys() == items.keys()
    for key in [*items, *others]:
        assert (key in shared, shared.get(key, "absent")) == (key in items, items.get(key, "absent"))


@pytest.mark.parametrize(
    "row",
    [
        Path("a/b.jpg"),
        (np.str_("a"), np.int64(3)),
        np.float16(1.5),
        Point(1, "a"),
        Clip("a", 1),
        2**70,
        (),
        {1: {2}},
    ],
)
def test_rows_keep_their_types(row):
    assert [repr(read) for read in share([row, row])] == [repr(share([row])[0])] * 2 == [repr(row)] * 2


def test_blocks_of_different_shapes_make_one_list():
    rows = [(f"a/{i}.jpg", i) for i in range(2 * BLOCK_ROWS + 5)]
    rows[BLOCK_ROWS + 7] = ("odd", 2**80)
    shared = share(iter(rows))
    assert shared == rows
    assert all(shared[i] == rows[i] for i in random.Random(0).sample(range(len(rows)), 2000))
    assert shared.column(-1) == [label for _, label in rows]


def test_shuffled_paths_stay_compact():
    draw = random.Random(0).randrange
    rows = [
        (f"/data/imagenet/train/n{(c := draw(10**8)):08}/n{c:08}_{draw(10**5)}.JPEG", c % 1000)
        for _ in range(5000)
    ]
    assert share(rows).nbytes <= 48 * len(rows)


def test_a_refilled_row_is_stored_as_it_was():
    def refilled(row):
        for row["n"] in range(3):
            yield row

    assert share(refilled({})) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_a_column_serves_as_targets():
    targets = share([(f"{i}.jpg", i % 3) for i in range(6)]).column(1)
    assert np.array(targets).dtype == np.int64
    assert np.array(targets).tolist() == list(targets) == [0, 1, 2, 0, 1, 2]
    assert targets[np.int32(-1)] == 2
    assert targets[np.array([1, 5])] == targets[np.array([0, 1, 0, 0, 0, 1], bool)] == [1, 2]
    assert sorted(random.sample(targets, 6)) == sorted(targets)


def test_keys_are_found_by_their_equals():
    day = datetime.date(2020, 1, 2)
    shared = share({1: "a", ("x", 2.0): "b", Path("p"): "c", Clip("v", 1): "d", day: "e"})
    probes = [True, 1.0, np.uint8(1), (np.str_("x"), 2), Path("p"), Clip("v", 1), day]
    assert "".join(shared[key] for key in probes) == "aaabcde"
    assert "p" not in shared and object() not in shared
    with pytest.raises(KeyError):
        shared[2]


def test_a_defaultdict_gives_its_default_and_does_not_store_it():
    shared = share(defaultdict(lambda: [0], a=[1]))
    assert (shared["b"], shared.get("b"), "b" in shared, len(shared)) == ([0], None, False, 1)
    assert pickle.loads(pickle.dumps(shared))["b"] == [0]
    assert share(Counter("aa"))["b"] == 0


@pytest.mark.parametrize(
    ("value", "methods"),
    [
        (
            [2, 1],
            "append extend insert pop remove clear sort reverse __setitem__ __delitem__ __iadd__ __imul__",
        ),
        ({2: 1}, "update pop popitem clear setdefault __setitem__ __delitem__ __ior__"),
    ],
)
def test_every_write_is_refused(value, methods):
    shared = share(value)
    for method in methods.split():
        with pytest.raises(ReadOnlyError, match="read-only"):
            getattr(shared, method)(0)
    assert shared == value


@pytest.mark.parametrize("value", [[str(i) for i in range(5000)], {str(i): i for i in range(5000)}])
def test_multiprocessing_gets_a_handle_and_anything_else_the_values(value):
    shared = share(value)
    handle = ForkingPickler.dumps(shared)
    assert len(handle) < 2000
    assert type(received := pickle.loads(handle)) is type(shared) and received == value
    for private in (
        pickle.loads(pickle.dumps(shared)),
        copy.deepcopy(shared),
        copy.copy(shared),
        shared.copy(),
    ):
        assert type(private) is type(value) and private == value


def test_a_fingerprint_follows_content_and_not_place():
    rows = [("a.jpg", 1), ("b.jpg", 2)]
    layouts = []

    def build(writer):
        writer.append(b"something else")
        layouts.append(write_rows(writer, rows))
        return b""

    moved = SharedList(Blob.of_content("shared", "moved", Placement(), build), layouts[0])
    assert list(moved) == rows
    assert fingerprint(moved) == fingerprint(share(rows))
    others = [
        moved,
        moved.column(0),
        moved.column(1),
        share(rows[::-1]),
        share(dict(rows)),
        share({"a.jpg": 1}),
    ]
    assert len(set(map(fingerprint, others))) == len(others)


def test_rows_that_cannot_be_stored_are_named():
    cyclic = [1]
    cyclic.append(cyclic)
    with pytest.raises(OnecopyError, match=r"row 1.*cyclic"):
        share(cyclic)
    with pytest.raises(OnecopyError, match=r"row 2.*lambda"):
        share([0, 1, lambda: 2])
    with pytest.raises(OnecopyError, match="object cannot be the key"):
        share({object(): 1})
