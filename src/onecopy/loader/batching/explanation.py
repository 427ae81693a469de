"""What `Loader.explain` says."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.shards.cache import ShardCache
from onecopy.loader.batching.device import Destination
from onecopy.loader.batching.routes import Route, Routes, obstacle_to_threads
from onecopy.loader.randomness.seeds import has_workers
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.views import Views
from onecopy.results.cached.leaf import CachedSource
from onecopy.text import printable
from onecopy.transforms.imaging import extension

_CACHES_MEASURED, _SAMPLES_MEASURED = 64, 256  # the latter in each cache


def explanation(loader: DataLoader[Any], routes: Routes, destination: Destination) -> str:
    obstacle, workers, rows = obstacle_to_threads(loader, routes), loader.num_workers, routes.rows
    is_collated = loader.batch_sampler is not None and loader.collate_fn is default_collate
    is_gathered = is_collated and (
        rows.is_plain or (not obstacle and rows.seems_to_serve(len(routes.dataset)))
    )
    if not workers:
        place = "in the training loop's own thread (num_workers=0)"
    else:
        place = f"in {workers} worker processes" if obstacle else f"on up to {workers} threads"
    if obstacle:
        lines = [f"Samples are made {place}, because {printable(obstacle)}."]
    elif is_gathered:
        large = f", or {place} where a batch is large" if workers else ""
        lines = [f"Every step is fused: rows are gathered as whole batches, by the loop's own thread{large}."]
        if has_workers(loader) and rows.private_bytes:
            lines.append(
                f"Each pass reads a copy of {format_size(rows.private_bytes)}, since num_workers keeps "
                "edits out of it. Shared data needs none."
            )
    else:
        lines = [f"Every step is fused: samples are written straight into their batch, {place}."]
    alike = defaultdict(list)
    for route in routes.all:
        steps = " indexed for many rows at once" if is_gathered and rows.is_plain else _steps(route)
        alike[_title(route), _remark(route) + steps].append(route.cache)
    lines += [_block(title, steps, caches) for (title, steps), caches in alike.items()]
    if not destination.is_host:
        lines.append(f"Batches are copied to {destination.device}, one ahead of the loop.")
    if extension.kernels is None and not is_gathered:
        lines.append("The compiled kernels are not in use, so slower ones run. `onecopy doctor` says why.")
    return "\n".join(lines)


def _title(route: Route) -> str:
    title, cache = type(route.leaf).__name__, route.cache
    if isinstance(route.leaf, CachedSource) and route.leaf._machine_cache.is_spent:
        return f"cache({route.leaf._title()!r})"
    if cache is None:
        return title
    maker = title if isinstance(cache, ImageCache | ShardCache) else "cache"
    return f"{maker}({cache.name!r}), stored as {cache.store.segment.identity.form or 'its samples'}"


def _remark(route: Route) -> str:
    remark = route.leaf._machine_cache.remark() if isinstance(route.leaf, CachedSource) else ""
    return remark and f"\n  {printable(remark)}"


def _steps(route: Route) -> str:
    lines = (line for pipeline, example, _ in route.calls() for line in pipeline.explain(*example))
    return "".join(f"\n  {line}" for line in lines)


def _block(title: str, steps: str, caches: list[SampleCache | None]) -> str:
    """Describe some leaves that are read alike."""
    if cached := [cache for cache in caches if cache is not None]:
        text = f"{printable(title)}, {_mean_size(cached)}:{steps or ' gathered from the cache'}"
    else:
        text = f"{printable(title)}:{steps or ' read as written'}"
    return text + (f"\n  ({len(caches)} times)" if len(caches) > 1 else "")


def _mean_size(caches: list[SampleCache]) -> str:
    lengths: list[int] = []
    for cache in caches[:: -(-len(caches) // _CACHES_MEASURED)]:
        slots = np.linspace(0, len(cache.store) - 1, _SAMPLES_MEASURED).astype(np.int64)
        lengths += [
            size for size in cache.store.locate(np.unique(slots), Views()).lengths.tolist() if size > 0
        ]
    if not lengths:
        return "little or nothing cached yet"
    return f"about {format_size(sum(lengths) // len(lengths))} a sample"
