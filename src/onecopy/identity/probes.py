"""Probes: the few samples that are loaded to tell one source from another."""

PROBES = 8


def probe_indices(length: int) -> list[int]:
    """Spread the probes evenly, from the first sample to the last."""
    return sorted({(length - 1) * step // (PROBES - 1) for step in range(PROBES)}) if length else []
