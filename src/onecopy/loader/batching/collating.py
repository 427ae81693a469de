"""Collating samples, with an error that names the cause when they do not fit together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from onecopy.errors import SampleError, UnsupportedError
from onecopy.system.torch_internals import tree_leaves
from onecopy.workers.in_place import Columns


def collate(function: Callable[[Any], Any], samples: list[Any], columns: Columns | None = None) -> Any:
    """`columns` may hold some of the samples' tensors."""
    try:
        return columns.collate(samples) if columns and function is default_collate else function(samples)
    except TypeError as error:
        if function is not default_collate or "NoneType" not in str(error):
            raise
        raise UnsupportedError(
            "a sample holds None, which cannot go into a batch. For an ImageList without labels, pass "
            "target_transform=bool. Otherwise return a number in its place, or pass a collate_fn."
        ) from error
    except RuntimeError as error:
        if function is not default_collate or not any(
            s in str(error) for s in ("equal size", "not resizable")
        ):
            raise
        raise SampleError(
            f"the samples of a batch differ in size ({_two_sizes(samples) or error}). Bring them to one "
            "size with a crop or Resize((height, width)), or pass a collate_fn that takes ragged samples."
        ) from error


def _two_sizes(samples: list[Any]) -> str | None:
    sizes = [
        [tuple(leaf.shape) for leaf in tree_leaves(sample) if hasattr(leaf, "shape")] for sample in samples
    ]
    pairs = (pair for other in sizes[1:] for pair in zip(sizes[0], other))
    return next((f"{first} and {second}" for first, second in pairs if first != second), None)
