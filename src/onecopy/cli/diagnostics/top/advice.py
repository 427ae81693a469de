"""What a reading means, in words."""

from statistics import median_low

from onecopy.cli.diagnostics.top import jobs
from onecopy.cli.diagnostics.top.readings import Reading, Row
from onecopy.memory.sizes import format_size

_MB = 10**6
# A forked worker copies some of the interpreter's own objects, whatever its dataset.
_COPYING_BYTES, _COPIED_BYTES = 24 * _MB, 64 * _MB
# Above what a process holds that has only imported its libraries.
_LARGE_BYTES, _LARGE_WITH_PYTORCH_BYTES = 80 * _MB, 480 * _MB
_SIMILAR = 0.15
_NEARLY_FULL = 0.9
_SHARE = "onecopy.audit(dataset) names the attributes, and `dataset = onecopy.share(dataset)` keeps one copy."
_OF_RANKS = (
    " with their libraries and model. If each builds the dataset, build it once for all of them: "
    "`dataset = onecopy.once(MyDataset)(...)`. onecopy.audit(dataset) says how much that saves."
)
_OF_WORKERS = f" with their libraries. Spawn and forkserver send each worker the whole dataset. {_SHARE}"
_AFTER_FORK = (
    ", made after the fork. If each fills a cache of its own, use onecopy.cache(dataset, name); "
    "if each builds the same data, use onecopy.once."
)


def advise(reading: Reading) -> list[str]:
    leaders = [row for row in reading.rows if row.process.role in ("rank", "main", "child")]
    # Ranks that were started by hand carry no mark but their common command line.
    commands = [row.process.command for row in leaders]
    ranks = [row for row in leaders if row.process.role == "rank" or commands.count(row.process.command) > 1]
    workers = [row for row in reading.rows if row.process.role == "worker"]
    forked = [row for row in workers if _inherits(row, reading)]
    builders = [row for row in forked if _copied_before(row, reading) < row.usage.own_bytes / 2]
    notes = [
        _copy_on_write(forked, reading),
        _similar_copies(ranks, "ranks", _OF_RANKS),
        _similar_copies([row for row in workers if not _inherits(row, reading)], "workers", _OF_WORKERS),
        _near_limit(reading),
        _similar_copies(builders, "forked processes", _AFTER_FORK),
    ]
    if reading.denied:
        pids = ", ".join(map(str, reading.denied))
        notes.append(f"The total leaves out processes that you have no permission to read: {pids}.")
    return [note for note in notes if note]


def _copy_on_write(workers: list[Row], reading: Reading) -> str | None:
    cause = (
        "Reading a Python object writes its reference count, so a forked worker copies each page it reads."
    )
    if copying := [row for row in workers if row.copied_bytes > _COPYING_BYTES]:
        copied = format_size(sum(row.copied_bytes for row in copying))
        subject = "1 worker is" if len(copying) == 1 else f"{len(copying)} workers are"
        return f"{subject} growing by copy-on-write: {copied} so far. {cause} {_SHARE}"
    sizes = [size for row in workers if (size := _copied_before(row, reading)) > _COPIED_BYTES]
    if sizes:
        subject = "1 worker has" if len(sizes) == 1 else f"{len(sizes)} workers have"
        return f"{subject} probably grown by copy-on-write, by {format_size(sum(sizes))}. {cause} {_SHARE}"
    return None


def _copied_before(worker: Row, reading: Reading) -> int:
    """Estimate from one reading: what the worker owns, and no longer shares of its parent's heap."""
    parent = _parent(worker, reading)
    still_shared = worker.usage.anonymous_bytes - worker.usage.own_bytes
    return min(worker.usage.own_bytes, parent.usage.anonymous_bytes - still_shared) if parent else 0


def _similar_copies(rows: list[Row], who: str, cause: str) -> str | None:
    """Speak of the largest group of large heaps that are close in size, if it has two or more."""
    sizes = [size for row in rows if _is_large(size := _heap_bytes(row), row.process.pid)]
    groups = ([other for other in sizes if size <= other <= size * (1 + _SIMILAR)] for size in sizes)
    if similar := max((group for group in groups if len(group) > 1), key=sum, default=[]):
        each = format_size(median_low(similar))
        return f"{len(similar)} {who} hold similar private copies, of about {each} each{cause}"
    return None


def _heap_bytes(row: Row) -> int:
    # What a rank shares with its own forked workers is still a copy that no other rank uses.
    return row.usage.own_bytes if row.process.forked else row.usage.anonymous_bytes


def _is_large(nbytes: int, pid: int) -> bool:
    return nbytes > _LARGE_WITH_PYTORCH_BYTES or (nbytes > _LARGE_BYTES and not jobs.uses_pytorch(pid))


def _near_limit(reading: Reading) -> str | None:
    limit = min(reading.limit_bytes or reading.machine_bytes, reading.machine_bytes)
    if reading.total_bytes < _NEARLY_FULL * limit:
        return None
    return (
        f"The job takes {reading.total_bytes / limit:.0%} of the {format_size(limit)} it may use, and the "
        "kernel kills a process at the limit. Lower num_workers or max_bytes, or ask for more memory."
    )


def _inherits(worker: Row, reading: Reading) -> bool:
    """Tell whether a worker got its dataset by fork. A forkserver is a helper, and has none to give."""
    parent = _parent(worker, reading)
    return worker.process.forked and (parent is None or parent.process.role != "helper")


def _parent(child: Row, reading: Reading) -> Row | None:
    return next((row for row in reading.rows if row.process.pid == child.process.parent_pid), None)
