"""The keyed store against a dict, through growth, limits, damage and the reclaiming of dead records."""

import os
import pickle
import tempfile
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.stores import fill, key_of, keys_of, new_identity, payload_of, read

from onecopy import OnecopyError, OnecopyWarning
from onecopy.memory.inventory import inventory
from onecopy.memory.segments.header import HEADER_BYTES
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore


def kept(identity, directory, **more):
    return closing(KeyedStore.open(identity, Placement(keep=True, directory=str(directory), **more)))


def only_file(directory):
    (file,) = Path(directory).glob("*/*")
    return file


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5), st.integers(1, 3), st.none() | st.binary())))
def test_two_handles_agree_with_a_dict_in_which_a_new_stamp_replaces(steps):
    identity, model = new_identity(), {}
    stores = [KeyedStore.open(identity, Placement()) for _ in range(2)]
    for second, number, stamp, payload in steps:
        if payload is None:
            stores[second].remove(key_of(number))
            model.pop(number, None)
        else:
            assert stores[second].put(key_of(number), [payload], stamp, note=b"%d" % number)
            if model.get(number, [0])[0] != stamp:
                model[number] = stamp, payload
    for store in stores:
        assert sorted(store.notes()) == sorted((key_of(n), model[n][0], b"%d" % n) for n in model)
        assert store.count() == len(model)
        for number in range(6):
            stamp, payload = model.get(number, (None, None))
            assert store.stamp(key_of(number)) == stamp and read(store, number) == payload
            assert [read(store, number, s) for s in (1, 2, 3)] == [
                payload if s == stamp else None for s in (1, 2, 3)
            ]


def contains(store, keys):
    return store.index.find_many(keys)[1] != 0


def test_keys_that_differ_in_one_bit_never_give_each_others_payload():
    store, key = KeyedStore.open(new_identity(), Placement()), int.from_bytes(key_of(0), "little")
    store.put(key_of(0), [b"payload"])
    others = [(key ^ 1 << bit).to_bytes(16, "little") for bit in range(128)]
    assert not any(store.get(other) is not None for other in others)
    assert not contains(store, np.frombuffer(b"".join(others), np.uint64).reshape(-1, 2)).any()


def test_the_index_grows_and_gives_back_its_old_tables():
    store, count = KeyedStore.open(new_identity(), Placement()), 30_000
    early = pickle.loads(pickle.dumps(store))
    fill(store, range(count), size=8)
    assert early.count() == count and early.nbytes == 64 * count
    assert all(read(early, number) == payload_of(number, 8) for number in range(0, count, 7))
    for numbers in range(2 * count), range(count - 5, count + 5):
        assert contains(early, keys_of(numbers)).tolist() == [number < count for number in numbers]
    assert {key for key, _, _ in early.notes()} == {*map(key_of, range(count))}
    assert os.fstat(store.segment.fd).st_blocks * 512 < count * (64 + 140)


@pytest.mark.parametrize("max_bytes", [0, 5000, 40_000, 300_000])
def test_records_and_index_stay_within_max_bytes_with_one_warning(max_bytes):
    store = KeyedStore.open(new_identity(), Placement(max_bytes=max_bytes))
    with pytest.warns(OnecopyWarning, match="is full.*max_bytes") as caught:
        taken = [store.put(key_of(number), [b"x"]) for number in range(6000)]
    assert len(caught) == 1 and contains(store, keys_of(range(6000))).tolist() == taken
    assert store.nbytes + store.index.table.extent[1] <= max_bytes <= 400 * sum(taken)


def test_a_closed_store_says_so_and_its_twin_goes_on():
    store = KeyedStore.open(new_identity(), Placement())
    fill(store, [0])
    twin = store.duplicate()
    store.close()
    for use in store.count, lambda: read(store, 0), lambda: fill(store, [1]):
        with pytest.raises(OnecopyError, match="is closed"):
            use()
    assert read(twin, 0) == payload_of(0)


@pytest.mark.parametrize(("size", "count", "changed"), [(100, 1000, 500), (20_000, 100, 3), (20_000, 50, 50)])
def test_dead_records_do_not_pile_up_in_a_kept_file(tmp_path, size, count, changed):
    identity, stamps = new_identity(), np.ones(count, int)
    with kept(identity, tmp_path) as store:
        fill(store, range(count), size=size, stamp=1)
    first = only_file(tmp_path).stat()
    for stamp in range(2, 22):
        with kept(identity, tmp_path, max_bytes=3 * first.st_size) as store:
            numbers = np.random.default_rng(stamp).permutation(count)[:changed]
            fill(store, numbers.tolist(), size=size, stamp=stamp)
            stamps[numbers] = stamp
    with kept(identity, tmp_path) as store:
        for number, stamp in enumerate(stamps.tolist()):
            assert read(store, number, stamp) == payload_of(number, size, stamp)
    last = only_file(tmp_path).stat()
    assert last.st_blocks < 1.2 * first.st_blocks and last.st_size < 1.3 * first.st_size


def test_a_store_whose_entries_were_all_removed_shrinks(tmp_path):
    identity = new_identity()
    with kept(identity, tmp_path) as store:
        fill(store, range(10), size=100_000)
        for number in range(10):
            store.remove(key_of(number))
    with kept(identity, tmp_path) as store:
        assert (store.count(), store.nbytes) == (0, 0) and only_file(tmp_path).stat().st_size < 100_000


def test_ls_counts_the_entries_and_gives_their_form_and_size(tmp_path):
    identity = new_identity(form="PIL RGB")
    with kept(identity, tmp_path) as store:
        fill(store, range(1000), size=992)
    (entry,) = [entry for entry in inventory(str(tmp_path)) if entry.name == identity.name]
    assert (entry.cached, entry.total, entry.form, entry.sample_bytes) == (1000, None, "PIL RGB", 1024)


offsets = st.integers(HEADER_BYTES, HEADER_BYTES + 40) | st.integers(HEADER_BYTES, 170_000)


@given(st.sampled_from([200, 400]), st.dictionaries(offsets, st.binary(max_size=64)), st.none() | offsets)
def test_a_damaged_file_gives_the_right_payload_or_none_and_heals(count, damage, length):
    identity = new_identity()
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore", OnecopyWarning)
        with kept(identity, directory) as store:
            fill(store, range(count), size=20)
        with open(only_file(directory), "r+b", buffering=0) as file:
            for offset, data in damage.items():
                os.pwrite(file.fileno(), data, offset)
            if length is not None:
                file.truncate(length)
        with kept(identity, directory) as store:
            assert all(read(store, number) in (None, payload_of(number, 20)) for number in range(count))
            fill(store, range(count), size=20)
            assert all(read(store, number) == payload_of(number, 20) for number in range(count))
