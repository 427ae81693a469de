import pickle
from importlib import import_module

import pytest

from onecopy.serialization.keys import qualified_name
from onecopy.stored_names import MOVED, RETIRED, Retired


def find(stored):
    module, _, name = f"onecopy.{stored}".rpartition(".")
    return getattr(import_module(module), name)


@pytest.mark.parametrize("stored", MOVED)
def test_a_moved_name_is_found_and_keeps_its_place_in_keys(stored):
    assert find(stored) is find(MOVED[stored])
    assert qualified_name(find(stored)) == f"onecopy.{stored}"
    assert pickle.loads(pickle.dumps(find(stored))) is find(stored)


@pytest.mark.parametrize("stored", sorted(RETIRED))
def test_a_retired_class_loads_as_its_arguments_and_attributes(stored):
    module, _, name = f"onecopy.{stored}".rpartition(".")
    old = pickle.loads(f"c{module}\n{name}\n(I7\ntR(Vsize\nI3\ndb.".encode())
    assert isinstance(old, Retired)
    assert (type(old).__name__, old.arguments, old.size) == (name, (7,), 3)


def test_an_unknown_name_in_a_former_module_is_missing():
    with pytest.raises(AttributeError, match="has no attribute 'Unknown'"):
        find("datasets.cached.Unknown")
