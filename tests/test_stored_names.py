import pickle
from importlib import import_module

import pytest

from onecopy.identity.hashing import qualified_name
from onecopy.migrations.old_names import MOVED, RETIRED, Retired
from onecopy.stored_names import STORED, look_up


@pytest.mark.parametrize("stored", STORED)
def test_a_stored_name_is_found_and_keeps_its_place_in_keys(stored):
    assert look_up(stored) is look_up(STORED[stored])
    assert qualified_name(look_up(stored)) == f"onecopy.{stored}"
    assert pickle.loads(pickle.dumps(look_up(stored))) is look_up(stored)


@pytest.mark.parametrize("old", MOVED)
def test_an_old_name_leads_to_todays(old):
    assert look_up(old) is look_up(MOVED[old])


@pytest.mark.parametrize("old", sorted(RETIRED))
def test_a_retired_class_loads_as_its_arguments_and_attributes(old):
    module, _, name = f"onecopy.{old}".rpartition(".")
    loaded = pickle.loads(f"c{module}\n{name}\n(I7\ntR(Vsize\nI3\ndb.".encode())
    assert isinstance(loaded, Retired)
    assert (type(loaded).__name__, loaded.arguments, loaded.size) == (name, (7,), 3)


def test_unknown_names_are_missing():
    with pytest.raises(AttributeError, match="has no attribute 'Unknown'"):
        look_up("datasets.cached.Unknown")
    with pytest.raises(ModuleNotFoundError):
        import_module("onecopy.unknown")
