"""A large record is mapped and not copied, yet it is the caller's own whatever becomes of the cache."""

import gc
import os
import resource
import weakref
from collections import deque
from contextlib import closing

import nibabel
import numpy as np
import pytest
import torch
from support.served import outcomes, served
from support.stores import by_key, by_slot, give_back, key_of, new_identity, payload_of, store_of

import onecopy
from onecopy.memory.libc import Mapping
from onecopy.memory.pages import sees_writes
from onecopy.memory.segments import pins
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.readers.file_cache import FileCache
from onecopy.readers.libraries import PATCHES

SIZE, COUNT = 9_000_001, 4
pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
either = pytest.mark.parametrize("open_store", [by_slot, by_key])


def filled(open_store, identity=None, **placement):
    store = open_store(identity or new_identity(), **placement)
    assert all(store.put(slot, [payload_of(slot, SIZE)]) for slot in range(COUNT))
    return store


def watch(store):
    """Return what counts the records' worth of memory in a store's file, without being one of its users."""
    handle = os.open(f"/proc/self/fd/{getattr(store, 'keyed', store).segment.fd}", os.O_PATH)

    def count():
        return os.fstat(handle).st_blocks * 512 // SIZE

    weakref.finalize(count, os.close, handle)
    return count


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, Mapping)


def is_right(payload, slot):
    return payload.tobytes() == payload_of(slot, SIZE)


@either
def test_a_write_is_seen_by_no_other_read(open_store):
    store = filled(open_store)
    first, second = store.read(1), store.read(1)
    first[:] = 7
    assert is_mapped(first) and (first == 7).all()
    assert all(is_right(store.read(slot), slot) for slot in range(COUNT)) and is_right(second, 1)


@either
@pytest.mark.parametrize("end", ["give_back", "drop", "close", "close a file"])
def test_a_held_record_outlasts_the_cache_and_holds_no_other(open_store, end, tmp_path):
    store = filled(open_store, **({"directory": tmp_path} if end == "close a file" else {}))
    held, records = store.read(2), watch(store)
    {"give_back": lambda: give_back(store, 1e9), "drop": lambda: store.drop(1)}.get(end, store.close)()
    assert records() == 1 and is_right(held, 2)


def test_a_cache_that_is_forgotten_frees_what_is_not_held():
    store = filled(by_slot, identity := new_identity())
    held, records = store.read(2), watch(store)
    del store
    gc.collect()
    assert records() == 1 and by_slot(identity).count() == (0, 0) and is_right(held, 2)


def test_closing_one_handle_takes_nothing_from_another():
    store = filled(by_slot, identity := new_identity())
    held, twin = store.read(2), by_slot(identity)
    store.close()
    assert all(is_right(twin.read(slot), slot) for slot in range(COUNT)) and is_right(held, 2)


def test_a_record_is_given_back_once_its_reader_lets_go():
    store = filled(by_slot)
    held, records = store.read(2), watch(store)
    give_back(store, 1e9)
    assert store.read(2) is None and store._log.weight(0) >= SIZE
    del held
    give_back(store, 1e9)
    assert records() == 0 and store._log.weight(0) <= 0


def test_a_held_record_outlasts_its_entry_and_the_next_run_of_a_kept_cache(tmp_path):
    identity, place = new_identity(), Placement.of(keep=True, directory=tmp_path)
    with closing(KeyedStore.open(identity, place)) as store:
        for number in range(2):
            store.put(key_of(number), [payload_of(number, SIZE)], 1)
        discarded, replaced = store.get(key_of(0)), store.get(key_of(1))
        store.discard([key_of(0)])
        store.put(key_of(1), [b"new"], 2)
    with closing(KeyedStore.open(identity, place)) as store:
        assert store.get(key_of(1)).tobytes() == b"new"
    assert is_right(discarded, 0) and is_right(replaced, 1)


def test_a_forked_child_keeps_a_record_that_its_parent_has_let_go_of():
    store = filled(by_slot)
    held, (reader, writer) = store.read(1), os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(not is_right(held, 1))
    held[:] = 0
    del held
    store.drop(1)
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0


def test_mappings_take_no_descriptors_and_are_limited_in_number(monkeypatch):
    monkeypatch.setattr(pins, "_MOST_MAPPINGS", 12)
    store = filled(by_slot)
    before = len(os.listdir("/proc/self/fd"))
    held = [store.read(0) for _ in range(14)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert is_mapped(held[0]) and not is_mapped(held[-1]) and is_right(held[-1], 0)
    del held
    assert is_mapped(store.read(0))


def test_a_process_without_a_free_descriptor_gets_a_copy():
    store = filled(by_slot)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        payload = store.read(3)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not is_mapped(payload) and is_right(payload, 3)


VOLUME = np.arange(70 * 80 * 100, dtype=np.float32).reshape(70, 80, 100)


def test_memoize_and_cache_give_mappings_that_may_be_written(name):
    dataset = onecopy.cache([VOLUME, torch.from_numpy(VOLUME)], name)
    load = onecopy.memoize(lambda scale: VOLUME * scale)
    for _ in range(3):
        results = dataset[0], dataset[1], load(1)
        for result in results:
            assert (result[:] == VOLUME).all()
            result += 1
    assert is_mapped(results[0]) and is_mapped(results[2])
    give_back(store_of(dataset), 1e9)
    assert (results[1].numpy() == VOLUME + 1).all()


@pytest.fixture
def files(name):
    PATCHES.hold()
    with closing(FileCache(name, Placement.of())) as cache:
        yield cache
    PATCHES.release()


@pytest.mark.parametrize("order", "CF")
def test_np_load_gives_a_mapping_though_each_file_has_many_samples(files, tmp_path, order):
    np.save(path := tmp_path / "a.npy", expected := np.array(VOLUME, order=order))
    with served(files) as reading:
        reading.samples = 10**9
        for _ in range(3):
            volume = np.load(path)
            assert volume.strides == expected.strides and (volume == expected).all()
            volume += 1
    assert is_mapped(volume) and outcomes(reading, "hit") == [2]


@pytest.mark.parametrize("suffix", ["nii", "nii.gz"])
def test_nibabel_gives_a_mapping_and_the_same_slices(files, tmp_path, suffix):
    nibabel.save(nibabel.Nifti1Image(VOLUME, np.eye(4)), path := tmp_path / f"a.{suffix}")
    with served(files):
        for _ in range(2):
            proxy = nibabel.load(path).dataobj
            whole = np.asanyarray(proxy)
            assert is_mapped(whole) and (whole == VOLUME).all()
            whole += 1
            for part in np.s_[3:9, 2, ::-2], np.s_[..., None, -1], np.s_[1, 2, 3], np.s_[5:5]:
                assert type(proxy[part]) is type(VOLUME[part]) and np.array_equal(proxy[part], VOLUME[part])
        with pytest.raises(ValueError, match="fancy"):
            proxy[[1, 2]]


@pytest.mark.skipif(not sees_writes(), reason="needs the page map")
def test_records_are_copied_while_their_readers_overwrite_them():
    store = filled(by_slot)

    def count_mapped(written_bytes):
        count = 0
        for _ in range(32):
            payload = store.read(0)
            payload[:written_bytes] = 7
            count += is_mapped(payload)
        return count

    assert count_mapped(SIZE // 10) == 32
    count_mapped(SIZE)
    assert count_mapped(SIZE) < 8
    count_mapped(0)
    assert count_mapped(0) == 32 and is_right(store.read(0), 0)


def test_every_pass_by_hand_over_mapped_samples_is_checked(name, monkeypatch):
    checks = []
    monkeypatch.setattr("onecopy.identity.checks._TIME_SHARE", 1e-9)
    monkeypatch.setattr("onecopy.identity.checks.fingerprint", lambda value: checks.append(1) or "same")
    dataset = onecopy.cache([np.full(pins.LEAST_MAPPED_BYTES, n, np.uint8) for n in range(2)], name)
    for _ in range(12):
        dataset[0], dataset[1]
    assert len(checks) >= 2 * 11


def test_a_large_sample_that_is_read_again_by_hand_is_checked_ever_more_seldom(name, monkeypatch):
    checks = []
    monkeypatch.setattr("onecopy.identity.checks._TIME_SHARE", 1e-9)
    monkeypatch.setattr("onecopy.identity.checks.fingerprint", lambda value: checks.append(1) or "same")
    dataset = onecopy.cache([np.ones(16 << 20, np.uint8)], name)
    for _ in range(20):
        dataset[0]
    assert 2 <= len(checks) <= 2 * 6


def test_no_held_record_is_spoiled_by_another_process_that_keeps_shrinking():
    store, data = by_slot(new_identity()), payload_of(0, pins.LEAST_MAPPED_BYTES)
    if not (child := os.fork()):
        for _ in range(150):
            store.put(0, [data])
            os.sched_yield()
            give_back(store, 1e9)
        os._exit(0)
    held = deque(maxlen=4)
    while not os.waitpid(child, os.WNOHANG)[0]:
        store.put(0, [data])
        if (payload := store.read(0)) is not None:
            held.append(payload)
        assert all(each.tobytes() == data for each in held)
