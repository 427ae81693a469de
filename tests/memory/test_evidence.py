"""Evidence tells apart segments of one key."""

import os
from contextlib import closing
from dataclasses import replace

import pytest

from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore

FIRST, SECOND = "0" * 31 + "1", "f" * 32


@pytest.fixture
def identity():
    return Identity("samples", "evidence", os.urandom(16).hex(), 1, ("probe",))


def visit(identity, directory, **changes):
    """Fill a kept cache, and tell whether it was filled before."""
    placement = Placement(keep=True, directory=str(directory))
    with closing(RecordStore.open(replace(identity, **changes), placement)) as store:
        found = store.has(0)
        store.put(0, [b"sample"])
    return found


@pytest.mark.parametrize("as_file", [False, True])
def test_other_evidence_is_another_cache(identity, tmp_path, as_file):
    placement = Placement(directory=str(tmp_path) if as_file else None)
    stores = [RecordStore.open(replace(identity, evidence=e), placement) for e in ("", FIRST, SECOND, FIRST)]
    stores[1].put(0, [b"sample"])
    assert [store.has(0) for store in stores] == [False, True, False, True]


def test_other_evidence_replaces_a_kept_file_of_the_same_lineage(identity, tmp_path):
    found = [visit(identity, tmp_path, evidence=e, lineage="one") for e in ("", FIRST, FIRST, SECOND, SECOND)]
    assert found == [False, False, True, False, True]
    assert len(list(tmp_path.glob("*/*"))) == 1


def test_a_kept_file_is_not_taken_for_other_evidence_if_every_probe_failed(identity, tmp_path):
    assert [visit(identity, tmp_path, probes=(None,), evidence=e) for e in ("", FIRST)] == [False, False]


def test_kept_files_of_other_lineages_stay(identity, tmp_path):
    found = [visit(identity, tmp_path, evidence=e, lineage=e) for e in (FIRST, SECOND) * 2]
    assert found == [False, False, True, True]
