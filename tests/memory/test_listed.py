"""Listings that share one keyed store, and what every store with slots can do for many slots at once."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support.stores import Rows, key_of, new_identity, payload_of

from onecopy import OnecopyWarning
from onecopy.memory.inventory import inventory
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore, ListedStore
from onecopy.memory.stores.records import RecordStore
from onecopy.memory.stores.views import Views

SIZE = 9000


def listed(identity, numbers, changed=None, **placement):
    keyed = KeyedStore.open(identity, Placement.of(**placement))
    listing = replace(identity, key=key_of(hash(tuple(numbers))).hex(), slots=len(numbers))
    return ListedStore.over(keyed, listing, Rows(numbers, changed))


def fill(store, numbers=None):
    """Store what is missing, and return its numbers."""
    numbers = numbers or store.entries.numbers.tolist()
    missing = [(slot, number) for slot, number in enumerate(numbers) if store.read(slot) is None]
    assert all(store.put(slot, [payload_of(number, SIZE)]) for slot, number in missing)
    return [number for _, number in missing]


def located(store, slots):
    mapping, offsets, lengths = store.locate(np.array(slots), Views())
    return [None if n < 0 else mapping[at : at + n].tobytes() for at, n in zip(offsets, lengths)]


def test_a_traceback_can_print_the_mapping_of_located_records(tmp_path):
    fill(store := listed(new_identity(), range(10)))
    mapping = store.locate(np.arange(10), Views()).mapping
    with open(tmp_path / "copy", "wb", buffering=0) as file:  # It stops where `repr` would get SIGBUS.
        unread = len(mapping) - file.write(mapping)
    del mapping
    assert unread == 0


def test_listings_share_their_entries_whichever_opened_first():
    identity = new_identity()
    first, second = listed(identity, range(10)), listed(identity, range(14, 4, -1))
    assert second.count() == (0, 0) and fill(first) == list(range(10))
    assert second.count(look=False) == (0, 0) and second.count() == (5, 0)
    assert fill(second) == [14, 13, 12, 11, 10] and second.keyed.count() == 15
    assert located(second, [9, 0]) == [payload_of(5, SIZE), payload_of(14, SIZE)]
    assert (key_of(14), 1, b"14.jpg") in second.keyed.notes()
    (entry,) = [entry for entry in inventory() if entry.name == identity.name]
    assert (entry.cached, entry.total) == (15, 15)


def test_a_row_is_stamped_once_for_all_handles_and_again_after_a_recheck():
    identity = new_identity()
    fill(filler := listed(identity, range(11)))
    store, twin = listed(identity, range(10)), listed(identity, range(10), {3: 2})
    assert fill(store) == fill(store) == fill(twin) == []
    assert (store.entries.stamped, twin.entries.stamped) == (10, 0)
    twin.recheck()
    assert twin.count() == (9, 0) and fill(twin) == [3] and filler.keyed.count() == 11


def test_a_replaced_record_stays_readable_while_anyone_has_the_store_open(tmp_path):
    identity, place = new_identity(), {"keep": True, "directory": tmp_path}
    with closing(listed(identity, range(4), **place)) as early:
        fill(early)
        for stamp in range(2, 6):
            with closing(listed(identity, range(5), dict.fromkeys(range(5), stamp), **place)) as later:
                assert len(fill(later)) == 5
        assert located(early, range(4)) == [payload_of(number, SIZE) for number in range(4)]


def test_an_unpickled_listing_finds_its_records_after_they_have_moved(tmp_path):
    identity, place = new_identity(), {"keep": True, "directory": tmp_path}
    with closing(listed(identity, range(4), **place)) as store:
        fill(store)
        store.mark_failed(0, discard=True)
        store.mark_failed(1, discard=True)
        saved = pickle.dumps(store)
    with closing(pickle.loads(saved)) as store:
        assert located(store, range(4)) == [None, None, payload_of(2, SIZE), payload_of(3, SIZE)]


@pytest.fixture(params=["by slot", "by key"])
def open_store(request):
    """Opens a store of six slots."""
    if request.param == "by key":
        return lambda identity, **placement: listed(identity, range(6), **placement)
    return lambda identity, **placement: RecordStore.open(
        replace(identity, slots=6), Placement.of(**placement)
    )


def test_locate_proves_what_an_earlier_run_left(open_store, tmp_path):
    identity, place = new_identity(), {"keep": True, "directory": tmp_path}
    with closing(open_store(identity, **place)) as store:
        assert located(store, [0]) == [None]
        fill(store, range(4))
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes().replace(b"2.0 2.0", b"2.0 X.0", 1))
    with closing(open_store(identity, **place)) as store:
        store.mark_failed(5)
        with pytest.warns(OnecopyWarning, match="damaged record"):
            payloads = located(store, [3, 2, 0, 4, 5])
        assert payloads == [payload_of(3, SIZE), None, payload_of(0, SIZE), None, None]
        assert fill(store, range(4)) == [2]


def test_records_go_from_one_store_to_another(open_store):
    sender, receiver = open_store(new_identity()), open_store(new_identity())
    fill(sender, range(5))
    fill(receiver, range(1))
    slots, sizes = sender.measure(np.arange(5))
    data = np.empty(sizes.sum(), np.uint8)
    sender.read_records(slots, sizes, data)
    receiver.put_records(slots, sizes, data)
    assert located(receiver, range(6)) == [payload_of(number, SIZE) for number in range(5)] + [None]
