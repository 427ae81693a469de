"""Probes: the few samples that are loaded to tell one source from another."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onecopy.attributes import is_a
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.identity.hashing import fingerprint
from onecopy.memory.codec import as_stored
from onecopy.samples import leaves_of
from onecopy.system.patches import storing

PROBES = 8


def probe_indices(length: int) -> list[int]:
    """Spread the probes evenly, from the first sample to the last."""
    return sorted({(length - 1) * step // (PROBES - 1) for step in range(PROBES)}) if length else []


def digest_of(load: Callable[[Any], object], argument: object) -> str | None:
    """Load a probe, and return a digest of what a hit would give. None says that the load failed."""
    with suppress(Exception), GeneratorWatch(), storing():
        return fingerprint(as_stored(forget_step_addresses(load(argument))))
    return None


def forget_step_addresses(sample: object) -> Any:
    """Remove the `id` of each step from MONAI's history of a tensor, since it holds in one process only."""
    if monai := sys.modules.get("monai.transforms"):
        for leaf in leaves_of(sample):
            if is_a(leaf, sys.modules["monai.data"].MetaTensor):
                monai.reset_ops_id(leaf)
    return sample
