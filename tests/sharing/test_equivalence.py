"""Code that asks what a value is, or that has captured `self`, behaves after `share` as before."""

import copy
import dataclasses
import functools
import gc
import json
import random
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision.transforms import v2

import onecopy
from onecopy import share
from onecopy.memory.stores.blob import is_shared

COUNT = 600
NUMBERS = list(range(COUNT))
PAIRS = [(i, i) for i in NUMBERS]
RECORDS = [{"id": i, "boxes": [i]} for i in NUMBERS]
ITEMS = {str(i): [i] for i in NUMBERS}


@dataclasses.dataclass
class Holder:
    value: object


def kinds(value):
    return [
        isinstance(value, kind) for kind in (list, tuple, dict, defaultdict, OrderedDict, Sequence, Mapping)
    ]


@pytest.mark.parametrize(
    "value", [NUMBERS, tuple(NUMBERS), ITEMS, defaultdict(list, ITEMS), OrderedDict(ITEMS)]
)
@pytest.mark.parametrize("route", [share, onecopy.once(copy.copy)], ids=["share", "once"])
def test_isinstance_answers_as_before(value, route):
    shared = route(value)
    assert is_shared(shared) and kinds(shared) == kinds(copy.copy(shared)) == kinds(value)
    assert shared == value == shared
    assert json.dumps({"in": shared}, default=str) == json.dumps({"in": value})
    assert json.dumps(shared, indent=1) == json.dumps(value, indent=1)


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (NUMBERS, lambda rows: ([-1] + rows, rows + rows, random.Random(0).sample(rows, 9))),  # noqa: RUF005
        (tuple(NUMBERS), lambda rows: ((-1,) + rows, rows + rows, rows * 2)),  # noqa: RUF005
        (PAIRS, lambda rows: [make(rows).tolist() for make in (np.array, torch.tensor, torch.LongTensor)]),
        (PAIRS, lambda rows: pd.DataFrame({"pair": rows}).to_dict()),
        (NUMBERS, lambda rows: pd.DataFrame(rows).to_dict()),
        (RECORDS, lambda rows: pd.DataFrame(rows).to_dict()),
        (RECORDS, lambda rows: dataclasses.asdict(Holder(rows))),
        (ITEMS, lambda items: (pd.DataFrame(items).to_dict(), {**items}, dataclasses.asdict(Holder(items)))),
        ([torch.full((2,), i) for i in NUMBERS], lambda rows: torch.stack(rows, dim=1).tolist()),
    ],
)
def test_libraries_see_every_row(value, use):
    assert use(share(value)) == use(value)


def test_json_still_refuses_other_objects():
    with pytest.raises(TypeError, match="Holder is not JSON serializable"):
        json.dumps([share(NUMBERS), Holder(1)])


class Scaled:
    def __init__(self, bind):
        self.rows, self.scale = list(NUMBERS), 1
        self.load = bind(self)

    def scaled(self, index):
        return self.rows[index] * self.scale


def decorated(function):
    @functools.wraps(function)
    def wrapper(index):
        return function(index)

    return wrapper


def recursive(self):
    def load(index):
        return load(index - 1) + self.scale if index else 0

    return load


@pytest.mark.parametrize(
    "bind",
    [
        lambda self: lambda index: self.rows[index] * self.scale,
        lambda self: lambda index, owner=self: owner.scaled(index),
        lambda self: lambda index, *, owner=self: owner.scaled(index),
        lambda self: self.scaled,
        lambda self: decorated(self.scaled),
        recursive,
        lambda self: functools.partial(Scaled.scaled, self),
        lambda self: functools.partial(lambda index: self.scaled(index)),
        lambda self: functools.lru_cache(self.scaled),
        lambda self: (lambda steps: lambda index: steps[0](index))([self.scaled]),
        lambda self: (lambda proxy: lambda index: proxy.scaled(index))(weakref.proxy(self)),
        lambda self: (lambda read: lambda index: read(index) * self.scale)(self.rows.__getitem__),
        lambda self: v2.Compose([v2.Lambda(lambda index: self.scaled(index))]),
        lambda self: onecopy.fuse(v2.Compose([lambda index: self.scaled(index)])),
        lambda self: onecopy.memoize(self.scaled),
        lambda self: onecopy.memoize(lambda index: self.scaled(index)),
    ],
)
def test_a_callable_over_self_follows_the_copy(bind):
    original = Scaled(bind)
    shared = share(original)
    shared.scale = 2
    assert is_shared(shared.rows) and (shared.load(3), original.load(3)) == (6, 3)
    gone = weakref.ref(original)
    del original
    gc.collect()
    assert gone() is None and shared.load(4) == 8


def test_a_long_list_of_callables_over_self_follows_the_copy():
    shared = share(Scaled(lambda self: [functools.partial(self.scaled, i) for i in NUMBERS]))
    shared.scale = 2
    assert shared.load[3]() == 6


def test_what_else_a_closure_holds_stays_the_callers_own():
    trainer, log, epoch = torch.nn.Module(), list(NUMBERS), 0
    trainer.scale = 1
    trainer.data = Scaled(lambda self: lambda: (log.append(self.scale), trainer.scale, epoch))
    trainer.rows = trainer.data.rows
    trainer.data = share(trainer.data)
    trainer.scale, trainer.data.scale, epoch = 2, 3, 4
    assert trainer.data.load() == (None, 2, 4) and log[-1] == 3
    assert share(SimpleNamespace(load=decorated, rows=NUMBERS)).load is decorated
