"""Checking the samplers' arguments, and the states that they and `Loader` are given."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from numbers import Integral
from typing import Any

from torch.utils import data

from onecopy.errors import ArgumentError, UnsupportedError

State = Mapping[str, Any]  # What `state_dict` returns: numbers and text, in lists and dicts.


def check_dataset(dataset: object) -> None:
    if isinstance(dataset, data.Sampler) and not hasattr(dataset, "__getitem__"):
        if isinstance(dataset, data.WeightedRandomSampler):
            remedy = "DistributedSampler(dataset, weights=sampler.weights, num_samples=sampler.num_samples)"
        else:
            remedy = "DistributedSampler(dataset), with weights= or over a Subset to choose the samples"
        raise UnsupportedError(
            f"dataset is a {type(dataset).__name__}. Only its length would count, and its own choice of "
            "samples would be lost.",
            remedy=f"Use {remedy}.",
        )
    if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
        raise UnsupportedError(
            f"a sampler needs a map-style dataset with a length, not a {type(dataset).__name__}."
        )


def check_order(order: str, shuffle: bool, weighted: bool, num_samples: int | None, length: int) -> None:
    if order not in ("computed", "torch"):
        raise ArgumentError(f"order is {order!r}. It must be 'computed' or 'torch'.")
    if order == "torch" and (weighted or num_samples is not None):
        raise ArgumentError("torch's order knows neither weights nor num_samples.", remedy="Leave order out.")
    if weighted and not shuffle:
        raise ArgumentError("drawing by weights is random, and shuffle is False.", remedy="Leave one out.")
    if num_samples is None:
        return
    if isinstance(num_samples, bool) or not isinstance(num_samples, Integral) or num_samples < 1:
        raise ArgumentError(f"num_samples is {num_samples!r}.", remedy="Give a whole number from 1 up.")
    if not length:
        raise ArgumentError(f"num_samples is {num_samples:,}, but the dataset is empty.")


def check_state(state: object, settings: State, what: str, *, also: tuple[str, ...]) -> None:
    """Refuse a state that lacks a key, or was saved with other settings."""
    if not isinstance(state, Mapping) or not {*settings, *also} <= state.keys():
        raise ArgumentError(
            f"this is not the state of a onecopy {what}.", remedy="Pass what its state_dict() returned."
        )
    for name, value in settings.items():
        if state[name] != value:
            label = "dataset length" if name == "length" else name
            difference = f"{label} {state[name]!r}, and this {what} has {value!r}"
            raise ArgumentError(
                f"the state was saved with {'other weights' if name == 'weights' else difference}.",
                remedy="Resume with the same dataset and settings, or start the epoch anew with set_epoch.",
            )
