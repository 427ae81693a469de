"""Stores that shrink: what they lose, what they keep, and how they grow again."""

import os
import time
from contextlib import closing

import numpy as np
import pytest
from support.faults import forked, held, wait_until
from support.stores import SLOTS, by_key, by_slot, fill, give_back, key_of, new_identity, payload_of, read

from onecopy import OnecopyWarning
from onecopy.memory import budget
from onecopy.memory.segments.header import STATE_OFFSET, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores import quota
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.memory.stores.views import Views
from onecopy.system.cgroups import group_folders, group_id

SIZE = 100_000
ALL = np.arange(SLOTS)
pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
either = pytest.mark.parametrize("open_store", [by_slot, by_key])


def put_all(store):
    return [store.put(slot, [payload_of(slot, SIZE)]) for slot in range(len(store))]


def ram_of(store):
    return os.fstat(getattr(store, "keyed", store).segment.fd).st_blocks * 512


def assert_holds(store, first):
    """Every way to ask agrees that the slots from `first` on are stored, and that no others are."""
    expected = first <= ALL
    assert store.count() == (SLOTS - first, 0) and store.count(ALL[::2]) == (expected[::2].sum(), 0)
    assert [store.has(slot) for slot in range(SLOTS)] == expected.tolist()
    assert (store.cached(ALL) == expected).all() and (store.empty(ALL) != expected).all()
    assert ((store.locate(ALL, Views()).lengths >= 0) == expected).all()
    assert np.count_nonzero(store.measure(ALL)[1]) == SLOTS - first
    for slot in range(SLOTS):
        for found in store.view(slot, Views()), store.read(slot):
            assert found is None if slot < first else found.tobytes() == payload_of(slot, SIZE)


@either
def test_the_oldest_records_go_and_may_be_stored_again(open_store):
    identity = new_identity()
    store, twin = open_store(identity), open_store(identity)
    put_all(store)
    before = ram_of(store)
    forked(lambda: give_back(open_store(identity), 5 * SIZE))
    assert abs(before - ram_of(store) - 5 * SIZE) < 8192 and abs(store.nbytes - 11 * SIZE) < 8192
    (entry,) = held(identity.name)
    assert entry.given_back_bytes == twin.given_back_bytes == pytest.approx(5 * SIZE, abs=64)
    assert entry.cached == 11
    assert_holds(twin, 5)
    assert all(put_all(store))
    assert_holds(twin, 0)
    give_back(twin, 100 * SIZE)
    assert_holds(store, SLOTS)
    assert store.nbytes == 0 and ram_of(store) < SIZE


@either
def test_a_lost_sample_can_fail(open_store):
    store = open_store(new_identity())
    put_all(store)
    give_back(store, SIZE)
    store.mark_failed(0)
    store.mark_failed(1)
    assert store.count() == (SLOTS - 1, 1)


def test_a_listing_finds_what_another_has_stored_again():
    identity = new_identity()
    store, other = by_key(identity), by_key(identity, SLOTS + 1)
    put_all(store)
    assert other.count() == (SLOTS, 0)
    give_back(store, 5 * SIZE)
    assert other.count() == (11, 0)
    put_all(store)
    assert other.count() == (SLOTS, 0) and other.read(0).tobytes() == payload_of(0, SIZE)


@either
def test_a_kept_cache_opens_with_what_it_had_left(open_store, tmp_path):
    identity, place = new_identity(), {"keep": True, "directory": tmp_path}
    with closing(open_store(identity, **place)) as store:
        put_all(store)
        give_back(store, 2 * SIZE)
    with closing(open_store(identity, **place)) as store:
        assert_holds(store, 2)
        assert store.given_back_bytes == 0 and all(put_all(store))
    with closing(open_store(identity, **place)) as store:
        assert_holds(store, 0)


@pytest.mark.parametrize("mark", [1 << 40, 70_001])
def test_a_damaged_mark_loses_nothing(tmp_path, mark):
    identity, place = new_identity(), {"keep": True, "directory": tmp_path}
    with closing(by_slot(identity, **place)) as store:
        put_all(store)
        os.pwrite(store.segment.fd, mark.to_bytes(8, "little"), STATE_OFFSET + 8 * State.DEAD_END)
    with closing(by_slot(identity, **place)) as store:
        assert_holds(store, 0)


def test_an_index_outlasts_the_records_around_it(tmp_path):
    identity, place = new_identity(), Placement.of(keep=True, directory=tmp_path)
    with closing(KeyedStore.open(identity, place)) as store:
        fill(store, range(3000), size=1000)
        assert store.index.table.offset < store.segment.size() - 100 * 1088
        give_back(store, store.segment.size() - store.segment.identity.body_offset - 50 * 1088)
        assert store.count() == len(list(store.notes())) == 50 and store.nbytes == 50 * 1088
        assert store.stamp(key_of(2949)) is None and read(store, 2950) == payload_of(2950, 1000)
    with closing(KeyedStore.open(identity, place)) as store:
        assert store.count() == 50
        fill(store, range(9000))
        assert store.count() == 9000 and read(store, 7) == payload_of(7)


def test_keys_that_never_repeat_do_not_grow_the_index():
    store = KeyedStore.open(new_identity(), Placement())
    for start in range(0, 10_000, 500):
        fill(store, range(start, start + 500))
        give_back(store, 1 << 40)
    assert ram_of(store) < 200_000


@either
def test_room_that_is_given_back_counts_under_max_bytes(open_store):
    store = open_store(new_identity(), max_bytes=5.5 * SIZE)
    with pytest.warns(OnecopyWarning, match="max_bytes"):
        assert sum(put_all(store)) == 5
    give_back(store, 2 * SIZE)
    put_all(store)
    assert store.count() == (5, 0) and store.has(0)


@either
def test_a_full_cache_grows_again_once_there_is_room(open_store, monkeypatch):
    store = open_store(new_identity())
    put_all(store)
    give_back(store, 5 * SIZE)
    with monkeypatch.context() as short:
        short.setattr(budget, "spare_ram_bytes", lambda share: 0)
        with pytest.warns(OnecopyWarning, match="has given back 500.0 kB as RAM ran short"):
            assert not store.put(0, [payload_of(0, SIZE)])
        store.verdicts[State.FULL] = time.monotonic_ns() - 10**9
        assert store.full
    wait_until(lambda: not store.full)
    assert all(put_all(store))
    assert_holds(store, 0)


def test_only_a_group_that_is_charged_for_a_cache_shrinks_it():
    if not (payers := [group_id(folder) for folder in group_folders("memory")]):
        pytest.skip("needs control groups")
    store = by_slot(new_identity())
    put_all(store)
    strangers = {*range(1, 10_000), *(1 << place for place in range(64))} - {*payers}
    assert not any(map(store._log.weight, strangers))
    assert min(map(store._log.weight, [0, *payers])) >= SLOTS * SIZE


@pytest.mark.parametrize(("count", "are_told_apart"), [(0, False), (63, True), (64, False), (70, False)])
def test_any_group_shrinks_a_cache_whose_payers_are_not_all_known(
    monkeypatch, tmp_path, count, are_told_apart
):
    *folders, stranger = [tmp_path / str(number) for number in range(count + 1)]
    for folder in (*folders, stranger):
        folder.mkdir()
    monkeypatch.setattr(quota, "group_folders", lambda _: folders)
    identity, kept = new_identity(), {"keep": True, "directory": tmp_path / "kept"}
    with closing(by_slot(identity, **kept)) as store:
        put_all(store)
    with closing(by_slot(identity, **kept)) as store:  # A kept file stays charged to them.
        assert_holds(store, 0)
        assert all(store._log.weight(group_id(folder)) for folder in folders)
        assert (store._log.weight(group_id(stranger)) == 0) == are_told_apart
