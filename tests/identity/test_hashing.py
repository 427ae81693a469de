import functools
import os

import numpy as np
import pandas as pd
import pytest
import torch

import onecopy
from onecopy.identity.hashing import fingerprint


def module_with(hook=None, **attributes):
    module = torch.nn.Identity()
    vars(module).update(attributes)
    if hook:
        module.register_forward_hook(hook)
    return module


def cached_function(source):
    exec(f"def scale(x): return {source}", namespace := {})
    return functools.cache(namespace["scale"])


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda order: pd.Series(pd.Categorical(["a", "b"], list(order))), "ab", "ba"),
        (lambda ordered: pd.Series(pd.Categorical(["a", "b"], ordered=ordered)), False, True),
        (lambda number: pd.Series([number, None], dtype="Int64"), 2**60, 2**60 + 1),
        (lambda number: pd.Series(0, pd.Index([number, None], "Int64")), 2**60, 2**60 + 1),
        (lambda field: np.zeros(1, [(field, "i4")])[0], "top", "left"),
        (lambda value: module_with(hook_size=value), 1, 2),
        (module_with, lambda *call: call[2] + 1, lambda *call: call[2] + 2),
        (cached_function, "2 * x", "3 * x"),
    ],
)
def test_values_that_act_differently_have_different_keys(make, one, other):
    assert fingerprint(make(one)) == fingerprint(make(one)) != fingerprint(make(other))


def test_once_follows_a_link_to_another_folder(tmp_path):
    for release in ("first", "second"):
        (tmp_path / release / f"in-{release}").mkdir(parents=True)
        (tmp_path / "current").symlink_to(release)
        assert onecopy.once(os.listdir)(tmp_path / "current") == [f"in-{release}"]
        (tmp_path / "current").unlink()


def test_once_notices_a_changed_file_whose_name_is_bytes(tmp_path):
    for size in (1, 2):
        (tmp_path / "rows").write_bytes(bytes(size))
        assert onecopy.once(os.path.getsize)(os.fsencode(tmp_path / "rows")) == size
