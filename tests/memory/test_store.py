"""The record store against a dict, and its file against damage."""

import os
import pickle
import tempfile
import uuid
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecopy import OnecopyError, OnecopyWarning
from onecopy.memory.segments.header import HEADER_BYTES, Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.log import MAX_RECORD_BYTES
from onecopy.memory.stores.records import MAX_SAMPLES, RecordStore
from onecopy.memory.stores.views import Views

SLOTS = 8
slots = st.integers(0, SLOTS - 1)


def new_identity(length=SLOTS):
    return Identity("samples", "test store", uuid.uuid4().hex, length)


def contents(store, read):
    return {index: payload.tobytes() for index in range(len(store)) if (payload := read(index)) is not None}


@given(st.lists(st.tuples(st.booleans(), slots, st.none() | st.lists(st.binary(max_size=200), max_size=4))))
def test_two_handles_agree_with_a_dict_in_which_the_first_write_wins(steps):
    identity, stored, failed = new_identity(), {}, set()
    stores = [RecordStore.open(identity, Placement()) for _ in range(2)]
    for second, index, parts in steps:
        if parts is None:
            stores[second].mark_failed(index)
            failed.add(index)
        else:
            assert stores[second].put(index, parts)
            stored.setdefault(index, b"".join(parts))
        for store in stores:
            assert (
                contents(store, store.read) == contents(store, partial(store.view, views=Views())) == stored
            )
            assert store.count() == (len(stored), len(failed - stored.keys()))


@given(st.integers(0, 3000), st.lists(st.integers(0, 700), min_size=SLOTS, max_size=SLOTS))
def test_a_store_stays_within_max_bytes_and_warns_once(max_bytes, sizes):
    store = RecordStore.open(new_identity(), Placement(max_bytes=max_bytes))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        taken = [store.put(index, [bytes(size)]) for index, size in enumerate(sizes)]
    assert store.nbytes <= max_bytes
    assert taken == [store.has(index) for index in range(SLOTS)]
    assert len(caught) == (not all(taken))


def test_a_payload_may_have_more_parts_than_one_system_call_takes():
    store, parts = RecordStore.open(new_identity(), Placement()), [b"%d" % n for n in range(5000)]
    store.put(0, parts)
    assert store.read(0).tobytes() == b"".join(parts)


def test_a_view_outlives_growth_and_close():
    store = RecordStore.open(new_identity(), Placement())
    store.put(0, [b"first"])
    view = store.view(0, Views())
    store.put(1, [bytes(1 << 20)])
    assert len(store.view(1, Views())) == 1 << 20
    store.close()
    assert view.tobytes() == b"first"


@pytest.mark.parametrize("use", [lambda s: s.read(0), lambda s: s.put(0, [b""]), RecordStore.count])
def test_a_closed_store_says_so_and_its_twins_go_on(use):
    store = RecordStore.open(new_identity(), Placement())
    store.put(0, [b"kept"])
    twins = store.duplicate(), pickle.loads(pickle.dumps(store))
    store.close()
    store.close()
    with pytest.raises(OnecopyError, match="is closed"):
        use(store)
    assert [twin.read(0).tobytes() for twin in twins] == [b"kept", b"kept"]


def test_what_exceeds_a_limit_is_refused_before_any_memory_is_taken():
    with pytest.raises(OnecopyError, match="ConcatDataset"):
        RecordStore.open(new_identity(MAX_SAMPLES + 1), Placement())
    with pytest.raises(OnecopyError, match="smaller samples"):
        RecordStore.open(new_identity(), Placement()).put(0, [np.empty(MAX_RECORD_BYTES + 1, np.uint8)])


BODY = new_identity().body_offset
offsets = st.integers(12, 500) | st.integers(HEADER_BYTES, HEADER_BYTES + 63) | st.integers(BODY, BODY + 1500)


@given(st.dictionaries(offsets, st.integers(0, 255), max_size=6), st.none() | offsets)
def test_a_damaged_file_gives_the_right_payload_or_none_and_heals(damage, length):
    identity, payloads = new_identity(), {index: bytes([index]) * 40 * index for index in range(SLOTS)}
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore", OnecopyWarning)
        placement = Placement(keep=True, directory=directory)
        with closing(RecordStore.open(identity, placement)) as store:
            for index, payload in payloads.items():
                store.put(index, [payload])
        (file,) = Path(directory).glob("*/*")
        with open(file, "r+b", buffering=0) as opened:
            for offset, value in damage.items():
                os.pwrite(opened.fileno(), bytes([value]), offset)
            if length is not None:
                opened.truncate(length)
        with closing(RecordStore.open(identity, placement)) as store:
            assert contents(store, partial(store.view, views=Views())).items() <= payloads.items()
            for index, payload in payloads.items():
                store.put(index, [payload])
            assert contents(store, store.read) == payloads
