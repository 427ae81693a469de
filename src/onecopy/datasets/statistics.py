"""How full a dataset's caches are."""

from dataclasses import dataclass

from onecopy.datasets.tree import Selection, selections
from onecopy.memory.segments.header import State
from onecopy.memory.sizes import format_size
from onecopy.readers.file_cache import FileCache
from onecopy.stored_names import public

_LATER_FIELDS = ("given_back_bytes", "files")


@dataclass(frozen=True)
class Stats:
    total: int  # distinct samples that the dataset can reach
    cached: int
    failed: int  # whose last load failed
    nbytes: int  # of the whole caches behind them, without the index
    given_back_bytes: int = 0  # by those caches, as RAM ran short
    files: int = 0  # that are cached in place of samples, for sources that run as written

    def __getstate__(self) -> dict[str, int]:
        """Keys hash this, so they stay the same where the later fields are 0."""
        return {name: value for name, value in vars(self).items() if value or name not in _LATER_FIELDS}

    def __str__(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        given = f", {format_size(self.given_back_bytes)} given back" if self.given_back_bytes else ""
        size = f"{self.files:,} files, " * bool(self.files) + format_size(self.nbytes)
        return f"{self.cached:,} of {self.total:,} samples cached ({size}{given}){failed}"


@public
def stats(dataset: object) -> Stats:
    """Count a dataset's cached and failed samples. Every process on the machine gets the same answer.

    Where `cache` has fallen back to files, a sample counts as cached if its latest load left all its files
    cached, and `files` counts those.

    Args:
        dataset: A cached dataset, a `Subset` or `ConcatDataset` of them, or a memoized function. For a
            function, `total` and `cached` both count its stored results.

    Example:
        >>> print(onecopy.stats(train))
        1,024 of 50,000 samples cached (201 MB)
    """
    if count := getattr(type(dataset), "_count_", None):
        cached, *sizes = count(dataset)
        return Stats(cached, cached, 0, *sizes)
    return stats_of(selections(dataset))


def stats_of(parts: list[Selection]) -> Stats:
    rows = [(part.total, *part.cache.store.count(part.slots)) for part in parts]
    total, cached, failed = (sum(row[column] for row in rows) for column in range(3))
    files = _file_caches(parts)
    given_back = [part.cache.store.given_back_bytes for part in parts if part.cache.holds_samples]
    given_back += [each.store.state[State.GIVEN_BACK] for each in files]
    return Stats(total, cached, failed, nbytes_of(parts), sum(given_back), sum(map(FileCache.count, files)))


def nbytes_of(parts: list[Selection]) -> int:
    samples = sum(part.cache.store.nbytes for part in parts if part.cache.holds_samples)
    return samples + sum(each.nbytes for each in _file_caches(parts))


def _file_caches(parts: list[Selection]) -> list[FileCache]:
    caches = (files for part in parts if (files := part.cache.file_cache))
    return list({each.store.segment.inode(): each for each in caches}.values())
