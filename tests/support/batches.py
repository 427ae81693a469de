"""Comparing batches."""

import torch
from torch.utils import data
from torch.utils._pytree import tree_flatten

from onecopy import Loader


def assert_same(ours, theirs, exact=False):
    (leaves, structure), (expected_leaves, expected_structure) = tree_flatten(ours), tree_flatten(theirs)
    assert structure == expected_structure
    for leaf, expected in zip(leaves, expected_leaves):
        assert type(leaf) is type(expected)
        if isinstance(leaf, torch.Tensor):
            torch.testing.assert_close(leaf, expected, **({"atol": 0, "rtol": 0} if exact else {}))
        else:
            assert leaf == expected


def assert_like_stock(dataset, batch_size=5, workers=2, **options):
    expected = list(data.DataLoader(dataset, batch_size, **options))
    loader = Loader(dataset, batch_size, num_workers=workers, **options)
    assert len(loader) == len(expected)
    assert_same(list(loader), expected)
    return loader.explain()
