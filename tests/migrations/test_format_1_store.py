"""Copying records out of a store by slot."""

from contextlib import closing
from pathlib import Path

import pytest
from support.stores import Rows, key_of, new_identity, payload_of

from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.keyed import KeyedStore, ListedStore
from onecopy.migrations.image_stores import Format1Store


@pytest.mark.parametrize("in_use", [False, True])
def test_the_old_store_gives_up_its_room_unless_it_is_in_use(tmp_path, in_use):
    identity, placement = new_identity(slots=50), Placement.of(keep=True, directory=tmp_path)
    payloads = [payload_of(number, 10_000) for number in range(50)]
    new = ListedStore.over(
        KeyedStore.open(new_identity(), Placement()), new_identity(slots=50), Rows(range(50))
    )
    with closing(Format1Store(Segment.open(identity, placement))) as old:
        assert all(old.put(number, [payload]) for number, payload in enumerate(payloads))
        other = Format1Store(Segment.open(identity, placement)) if in_use else None
        assert old.copy_to(new, 99) and old.copy_to(new, 99)
        assert (Path(old.segment.path).stat().st_blocks * 512 > 500_000) == in_use
    assert other is None or [other.read(number).tobytes() for number in range(50)] == payloads
    assert [new.keyed.get(key_of(number), 99).tobytes() for number in range(50)] == payloads
