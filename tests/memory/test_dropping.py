"""Records that are dropped, purged or removed: their RAM returns, and no reader meets a wrong byte."""

import itertools
import os
import time
import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support.faults import Bell, Child, forked
from support.stores import EARLIER, SLOTS, by_key, by_slot, fill, key_of, new_identity, payload_of, read

from onecopy import OnecopyWarning
from onecopy.memory.segments.header import MOST_DROPS, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.memory.stores.views import Dropped, Views

SIZE = 100_000
pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")


either = pytest.mark.parametrize("open_store", [by_slot, by_key])


def put_all(store):
    return [store.put(slot, [payload_of(slot, SIZE)]) for slot in range(len(store))]


def records_held(store):
    """How many records' worth of RAM or disk the store takes."""
    return os.fstat(getattr(store, "keyed", store).segment.fd).st_blocks * 512 // SIZE


def is_right(payload, slot):
    return payload is None or payload.tobytes() == payload_of(slot, SIZE)


@either
def test_a_drop_gives_the_ram_back_once_and_the_second_ends_the_storing(open_store):
    identity = new_identity()
    store, twin = open_store(identity), open_store(identity)
    assert all(put_all(store)) and records_held(store) >= SLOTS
    assert store.drop(1) and twin.read(0) is None
    assert (store.count(), store.nbytes, records_held(store)) == ((0, 0), 0, 0)
    assert all(put_all(twin)) and not twin.drop(1) and store.count() == (SLOTS, 0)
    assert store.drop(MOST_DROPS) and not any(put_all(twin))
    assert (twin.count(), twin.verdicts[State.DROPS], records_held(twin)) == ((0, 0), MOST_DROPS, 0)


@either
def test_a_drop_makes_room_under_max_bytes(open_store):
    store = open_store(new_identity(), max_bytes=5.5 * SIZE)
    with pytest.warns(OnecopyWarning, match="max_bytes"):
        assert sum(put_all(store)) == 5
    store.drop(1)
    assert sum(put_all(store)) == 5


@either
def test_a_kept_cache_stays_dropped_and_stores_again_in_the_next_run(open_store, tmp_path):
    identity, place = new_identity(), {"keep": True, "directory": tmp_path, "max_bytes": 17 * SIZE}
    with closing(open_store(identity, **place)) as store:
        put_all(store)
        store.drop(MOST_DROPS)
    with closing(open_store(identity, **place)) as store:
        assert store.count() == (0, 0) and all(put_all(store))


@either
def test_work_on_views_counts_only_if_nothing_was_dropped_meanwhile(open_store):
    identity, early, late = new_identity(), Views(), Views()
    store = open_store(identity)
    put_all(store)
    view = store.view(3, early)
    assert early.run(view.tobytes) == payload_of(3, SIZE)

    def work(error):
        put_all(store)
        assert forked(lambda: open_store(identity).drop(1 + bool(error)))
        if error:
            raise error

    with pytest.raises(Dropped):
        early.run(work, None)
    assert store.view(3, late) is None and records_held(store) == 0
    with pytest.raises(ZeroDivisionError):
        late.run(divmod, 1, 0)
    with pytest.raises(Dropped):
        late.run(work, ValueError("zeros"))


def test_another_listing_never_follows_its_slots_to_dropped_records():
    identity = new_identity()
    store, other = by_key(identity), by_key(identity, SLOTS - 1)
    put_all(store)
    assert other.count() == (SLOTS - 1, 0)
    store.drop(1)
    assert (
        other.read(0) is None
        and other.view(1, Views()) is None
        and other.locate(np.array([2]), Views()).lengths == [-1]
    )
    assert records_held(store) == 0 and all(put_all(other)) and store.count() == (SLOTS - 1, 0)


@either
def test_readers_see_no_wrong_byte_while_others_drop_write_and_are_killed(open_store):
    identity, started = new_identity(), Bell()
    store = open_store(identity)

    def churn():
        own = open_store(identity)
        for turn in itertools.count():
            put_all(own)
            if not turn:
                started.ring()
            own.drop(1)
            own.verdicts[State.DROPS] = 0

    def look(how):
        own, seen = open_store(identity), 0
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            while not own.state[State.CURSOR]:
                for slot, payload in how(own):
                    assert is_right(payload, slot)
                    seen += payload is not None
        return seen

    def copies(own):
        return [(slot, own.read(slot)) for slot in range(SLOTS)]

    def views(own):
        views = Views()
        mapping, offsets, lengths = own.locate(np.arange(SLOTS), views)
        found = [(0, own.view(0, views))]
        found += [(slot, mapping[offsets[slot] :][:SIZE]) for slot in np.flatnonzero(lengths > 0)]
        copied = [(slot, None if view is None else view.copy()) for slot, view in found]
        return copied if views.are_whole else []

    readers = [Child(look, copies), Child(look, views)]
    for round_ in range(12):
        writer = Child(churn)
        started.wait()
        time.sleep(0.005 * round_)  # to kill it at another point each time
        writer.kill()
    store.state[State.CURSOR] = 1
    assert min(reader.result() for reader in readers) > 0
    store.verdicts[State.DROPS] = 0
    assert store.drop(1) and records_held(store) == 0


def test_a_drop_also_frees_an_index_that_has_grown():
    store = KeyedStore.open(new_identity(), Placement())
    fill(store, range(3000))
    store.drop(1)
    assert (store.count(), store.nbytes, read(store, 7), records_held(store)) == (0, 0, None, 0)
    fill(store, range(1000))
    assert store.count() == 1000 and read(store, 7) == payload_of(7)


def test_a_purge_frees_the_entries_with_one_note_while_another_process_reads():
    store, started = KeyedStore.open(new_identity(), Placement()), Bell()

    def put(numbers, note):
        for number in numbers:
            assert store.put(key_of(number), [payload_of(number, SIZE)], note=note)

    def look():
        started.ring()
        while not store.state[State.CURSOR]:
            assert all(is_right(store.get(key_of(number)), number) for number in range(SLOTS))

    put([100, 101], b"stays")
    reader = Child(look)
    started.wait()
    for _ in range(100):
        put(range(SLOTS), b"goes")
        assert store.purge(b"goes") == SLOTS
    store.state[State.CURSOR] = 1
    reader.result()
    assert store.count() == store.nbytes // SIZE == 2 and read(store, 101) == payload_of(101, SIZE)
    assert records_held(store) < SLOTS and store.purge(b"goes") == 0


def test_an_entry_is_restamped_only_from_the_stamp_that_it_has():
    store = KeyedStore.open(new_identity(), Placement())
    fill(store, [1], stamp=5)
    assert not store.restamp(key_of(1), 4, 6) and not store.restamp(key_of(2), 5, 6)
    assert store.restamp(key_of(1), 5, 6)
    assert (read(store, 1, 5), read(store, 1, 6)) == (None, payload_of(1, stamp=5))


def test_a_listing_takes_entries_that_an_earlier_release_stamped():
    store = by_key(new_identity())
    fill(store.keyed, [0], stamp=1 + EARLIER)
    fill(store.keyed, [1], stamp=2)
    assert store.count() == (1, 0) and store.keyed.stamp(key_of(0)) == 1


@pytest.mark.parametrize("in_directory", [False, True])
def test_a_segment_knows_of_equal_ones_of_other_calls(in_directory, tmp_path):
    place = Placement.of(directory=tmp_path if in_directory else None)
    ours = new_identity(call="1 a 0")
    theirs = replace(ours, call="1 b 0")
    with closing(Segment.open(ours, place)):
        assert not Segment.has_equal(ours, place) and Segment.find(theirs, place) is None
        assert Segment.has_equal(theirs, place)
        assert not Segment.has_equal(replace(theirs, evidence="1" * 32), place)
    assert not Segment.has_equal(theirs, place)


def test_only_a_kept_file_is_found_as_kept_and_only_while_its_named_files_stay(tmp_path):
    identity, place = new_identity(), Placement.of(directory=tmp_path)
    with closing(Segment.open(identity, place)):
        assert Segment.find_kept(identity, place) is None
        Segment.open(identity, replace(place, keep=True)).close()
    for files, is_found in (7, True), (8, False), (7, True):  # The first stamp is adopted.
        found = Segment.find_kept(replace(identity, files=files), place)
        assert bool(found) == is_found
        if found:
            found.close()
