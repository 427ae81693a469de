"""The few lines that a job ends with."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from onecopy.hooks.loops import Loop
from onecopy.memory.sizes import format_size
from onecopy.readers.file_cache import FileCache
from onecopy.text import printable

_MOST_LOOPS = 4
_MOST_NAMES = 6
_LEAST_SHARE = 0.05  # of a loop's time. If it waits less, no faster loading would be noticed.
_RARE = 8  # A step that sees one sample in so many gains little, or takes whole batches as MixUp does.
_USUAL_SIDE = 224
_OVERSIZE = 3  # how many times the pixels that the model sees make an original large


def report(loops: Sequence[Loop], files: FileCache) -> str:
    loops = sorted(loops, key=lambda loop: -loop.waited_seconds)
    lines = [line for loop in loops[:_MOST_LOOPS] for line in _about(loop)]
    if rest := loops[_MOST_LOOPS:]:
        lines.append(f"Other loops ({len(rest)}) waited {_time(sum(loop.waited_seconds for loop in rest))}.")
    if any(_counted(loop, "hit", "stored") for loop in loops) and files.nbytes:
        lines.append(f"The cache holds {files.count():,} files in {format_size(files.nbytes)}.")
    lines.append(_advice(loops))
    return "".join(f"onecopy: {printable(line)}\n" for line in lines)


def _about(loop: Loop) -> list[str]:
    where = f" at {loop.place}" if loop.place else ""
    where += "" if loop.samples is None else f" ({loop.samples:,} samples)"
    lines = [
        f"The loop over {loop.dataset}{where} waited {_time(loop.waited_seconds)} for data, "
        f"{_share(loop):.0%} of its {_time(loop.seconds)}."
    ]
    if reads := _counted(loop, "hit", "stored", "unstored"):
        hits = _counted(loop, "hit").total()
        lines.append(
            f"  Cached: {reads.total():,} reads by {_names(reads)}, {hits / reads.total():.0%} hits."
        )
    if fused := _counted(loop, "fused"):
        lines.append(f"  Fused: {_names(fused)}.")
    if written := _counted(loop, "as written"):
        lines.append(f"  Run as written: {_names(Counter(step.partition(': ')[0] for step in written))}.")
    if len(lines) == 1 and not loop.explains_itself:
        lines.append("  Nothing was cached or fused: it uses no reader or transform that onecopy knows.")
    return lines


def _advice(loops: Sequence[Loop]) -> str:
    """Name one change: for the loop that has waited longest, or else for RAM."""
    loop = loops[0]
    is_slow = _share(loop) >= _LEAST_SHARE
    change = _for_full_cache(loop) or _for_large_images(loop) or _for_written_step(loop) or _for_resizes(loop)
    if change and is_slow:
        return f"To gain most, {change}"
    if large := max((each.large_list for each in loops if each.large_list), default=None):
        return (
            f"To save RAM, pass {large[1]} through onecopy.share(): each rank and worker copies its "
            f"{format_size(large[0])}."
        )
    if not is_slow:
        return f"Loading keeps up. To save CPU, {change}" if change else "Loading keeps up."
    if not loop.workers and loop.is_resting:
        return "Its batches are quick to make, so there is little to gain."
    return f"To gain most, raise num_workers from {loop.workers} for {loop.dataset}, if cores are idle."


def _for_full_cache(loop: Loop) -> str | None:
    if not (missed := _counted(loop, "full").total()):
        return None
    return f"give the full cache more room, by --max-bytes or --directory: it left out {missed:,} reads."


def _for_large_images(loop: Loop) -> str | None:
    originals, pixels = _counted(loop, "decoded", "cropped").total(), _counted(loop, "pixels").total()
    side = max(map(int, _counted(loop, "side")), default=_USUAL_SIDE)
    if (
        originals <= _counted(loop, "resized", "resized anew").total()
        or pixels < originals * _OVERSIZE * side**2
    ):
        return None
    size = math.ceil(side * 8 / 7)  # as 256 is to 224
    is_lazy = "Image.open" in _counted(loop, "pixels")
    resize = f", or begin the transform with Resize({size})" if is_lazy else ""
    return (
        f"cache smaller images, if the model can do with them: each has {pixels / originals / 1e6:.2g} "
        f"megapixels. Pass size={size} to onecopy.cache or onecopy.ImageFolder{resize}."
    )


def _for_written_step(loop: Loop) -> str | None:
    if not (steps := _counted(loop, "as written")):
        return None
    step, calls = steps.most_common(1)[0]  # Of equals, the first to have run.
    if calls * _RARE <= max(_counted(loop, "fused").values(), default=0):
        return None
    name, _, reason = step.partition(": ")
    return f"replace the step {name} with one that is fused, or move it to the end: {reason}."


def _for_resizes(loop: Loop) -> str | None:
    if _counted(loop, "resized anew").total() <= _counted(loop, "resized", "stored").total():
        return None
    return (
        "let the cache hold resized images. It cannot where their sizes are drawn, where they do not fit, or "
        "where the files are used in another way too."
    )


def _counted(loop: Loop, *kinds: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for (kind, name), count in list(loop.counts.items()):
        if kind in kinds and count:
            total[name] += count
    return total


def _names(counts: Counter[str]) -> str:
    names = [name for name, _ in counts.most_common(_MOST_NAMES)]
    return ", ".join(names) + (f" and {len(counts) - len(names)} more" if len(counts) > len(names) else "")


def _share(loop: Loop) -> float:
    return min(loop.waited_seconds / loop.seconds, 1.0) if loop.seconds > 0 else 0.0


def _time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
