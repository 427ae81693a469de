"""The few lines that a job ends with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onecopy.hooks.loops import Loop
from onecopy.memory.sizes import format_size
from onecopy.readers.file_cache import FileCache
from onecopy.text import printable

_MOST_LOOPS = 4
_MOST_NAMES = 6
_LEAST_SHARE = 0.05  # of a loop's time. If it waits less, no faster loading would be noticed.
_LARGE_FILE_BYTES = 60_000  # about twice what a photo takes at the size that most models see


def report(loops: Sequence[Loop], files: FileCache) -> str:
    loops = sorted(loops, key=lambda loop: -loop.waited_seconds)
    lines = [line for loop in loops[:_MOST_LOOPS] for line in _about(loop)]
    if rest := loops[_MOST_LOOPS:]:
        lines.append(f"Other loops ({len(rest)}) waited {_time(sum(loop.waited_seconds for loop in rest))}.")
    if count := files.store.count():
        lines.append(f"The cache holds {count:,} files in {format_size(files.store.nbytes)}.")
    lines.append(_advice(loops, files))
    return "".join(f"onecopy: {printable(line)}\n" for line in lines)


def _about(loop: Loop) -> list[str]:
    where = f" at {loop.place}" if loop.place else ""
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
    return lines if reads or fused else [*lines, "  It uses no reader or transform that onecopy knows."]


def _advice(loops: Sequence[Loop], files: FileCache) -> str:
    slow = [loop for loop in loops if _share(loop) >= _LEAST_SHARE]
    if slow and (change := _for_speed(slow[0], files)):
        return f"To gain most, {change}"
    for loop in loops:
        if loop.long_list and loop.workers:
            name, rows = loop.long_list
            return f"To save RAM, pass {name} through onecopy.share(): each worker copies its {rows:,} rows."
    if not slow:
        return "Loading keeps up, so there is little more to gain."
    return f"To gain most, raise num_workers from {slow[0].workers}, if there are cores to spare."


def _for_speed(loop: Loop, files: FileCache) -> str | None:
    if files.store.full and _counted(loop, "unstored"):
        return "give the cache more room, with --max-bytes or --directory: it is full."
    if not loop.workers:
        return f"give the loader of {loop.dataset} workers, with num_workers=."
    return None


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
