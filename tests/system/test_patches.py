import importlib
import inspect
import math
import pickle
import sys

import pytest

from onecopy.system.patches import Patches, unhooked, unhooked_members

LIBRARY = """
from math import gamma

def read(path, *, mode="r"):
    return path, mode

class Reader:
    def read(self):
        return 1

    @staticmethod
    def make():
        return 2
"""


@pytest.fixture
def importable(tmp_path, monkeypatch):
    (tmp_path / "a_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("a_library", None)


def noted(original):
    return lambda *args, **kwargs: ("hooked", original(*args, **kwargs))


@pytest.fixture
def patches(importable):
    patches = Patches()

    @patches.on_import("a_library")
    def _(module):
        patches.hook(module, "read", noted)
        patches.hook(module.Reader, "read", noted)
        patches.hook(module.Reader, "make", noted)

    return patches


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_hooks_last_until_the_last_holder_lets_go(patches, is_imported_first):
    finders = list(sys.meta_path)
    if is_imported_first:
        importlib.import_module("a_library")
    patches.hold()
    patches.hold()
    assert ("a_library" in sys.modules) == is_imported_first
    library = importlib.import_module("a_library")
    assert type(library.__loader__).__name__ == "SourceFileLoader"
    patches.release()
    results = library.read("a"), library.Reader().read(), library.Reader().make()
    assert results == (("hooked", ("a", "r")), ("hooked", 1), ("hooked", 2))
    patches.release()
    assert (library.read("a"), library.Reader().read(), library.Reader().make()) == (("a", "r"), 1, 2)
    assert sys.meta_path == finders
    assert not vars(library.read)


def test_a_function_that_was_kept_earlier_is_reached_and_still_pickles(patches):
    kept = importlib.import_module("a_library").read
    patches.hold()
    try:
        assert pickle.loads(pickle.dumps(kept))("a", mode="w") == ("hooked", ("a", "w"))
        assert unhooked(kept)("a") == ("a", "r")
        assert str(inspect.signature(kept)) == "(path, *, mode='r')"
    finally:
        patches.release()


def test_a_built_in_function_is_replaced_under_every_name_and_still_pickles(importable):
    library, kept, patches = importlib.import_module("a_library"), math.gamma, Patches()
    patches.on_import("math")(lambda module: patches.hook(module, "gamma", noted))
    patches.hold()
    try:
        assert library.gamma(4) == math.gamma(4) == ("hooked", 6)
        assert unhooked(math.gamma) is kept
        pickles = [pickle.dumps(each) for each in (kept, math.gamma, math.sin)]
    finally:
        patches.release()
    assert library.gamma is math.gamma is kept
    assert [pickle.loads(each) for each in pickles] == [kept, kept, math.sin]


def test_an_inherited_method_is_hooked_for_one_class_and_follows_its_base():
    base = type("Base", (), {"read": lambda self: 1})
    child, patches = type("Child", (base,), {}), Patches()
    patches.hold()
    patches.hook(child, "read", noted)
    assert unhooked(child.read) is base.read and "read" not in unhooked_members(child)
    base.read = lambda self: 2
    assert (child().read(), base().read()) == (("hooked", 2), 2)
    patches.release()
    assert "read" not in vars(child)
