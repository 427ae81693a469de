"""What `Loader.explain` says."""

from __future__ import annotations

from collections import Counter

from onecopy.loading.device import Destination
from onecopy.loading.plan import Branch, Plan
from onecopy.loading.recipe import name_of
from onecopy.text import printable


def explanation(plan: Plan, obstacle: str, workers: int, destination: Destination) -> str:
    if not workers:
        place = "in the training loop's own thread (num_workers=0)"
    else:
        place = f"in {workers} worker processes" if obstacle else f"on {workers} threads"
    if obstacle:
        lines = [f"Samples are made {place}, because {obstacle}."]
    else:
        lines = [f"Every step is fused: samples are written straight into their batch, {place}."]
    where = "in the workers" if obstacle and workers else place
    blocks = Counter(
        "\n".join(map(printable, _branch(branch, where, destination))) for branch in plan.branches
    )
    lines += [block + (f"\n  ({count} times)" if count > 1 else "") for block, count in blocks.items()]
    if not destination.is_host:
        lines.append(f"Batches are copied to {destination.device}, one ahead of the loop.")
    return "\n".join(lines)


def _branch(branch: Branch, where: str, destination: Destination) -> list[str]:
    steps = list(branch.recipe.explain(branch.form))
    if not steps:
        return [f"{branch.source}: " + ("read as written" if branch.obstacle else "gathered from the cache")]
    lines, width, unsure = [f"{branch.source}:"], max(len(name_of(step)) for step, _, _ in steps), False
    for position, (step, reason, on_floats) in enumerate(steps):
        if reason:
            verdict, unsure = f"runs as written {where}: {reason}", True
        elif on_floats and not any(later for _, later, _ in steps[position:]):
            verdict = f"fused, on the batch, on {destination.device}"
        else:
            verdict = f"fused, {where}"
        lines.append(f"  {name_of(step):<{width}}  {verdict}")
    if unsure and not steps[-1][1]:
        lines.append("  Steps after an unknown one are fused wherever it returns an 8-bit RGB or gray image.")
    return lines
