"""How full a dataset's caches are."""

from collections.abc import Iterable
from dataclasses import dataclass

from onecopy.datasets.tree import Selection, selections
from onecopy.memory.sizes import format_size
from onecopy.stored_names import public


@dataclass(frozen=True)
class Stats:
    total: int  # distinct samples that the dataset can reach
    cached: int
    failed: int  # whose last load failed
    nbytes: int  # of the whole caches behind them, without the index
    given_back_bytes: int = 0  # by those caches, as RAM ran short

    def __getstate__(self) -> dict[str, int]:
        """Keys hash this, so they stay the same where nothing was given back."""
        return {name: value for name, value in vars(self).items() if value or name != "given_back_bytes"}

    def __str__(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        given = f", {format_size(self.given_back_bytes)} given back" if self.given_back_bytes else ""
        return f"{self.cached:,} of {self.total:,} samples cached ({format_size(self.nbytes)}{given}){failed}"


@public
def stats(dataset: object) -> Stats:
    """Count a dataset's cached and failed samples. Every process on the machine gets the same answer.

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


def stats_of(parts: Iterable[Selection]) -> Stats:
    stores = [(part, part.cache.store) for part in parts]
    rows = [
        (part.total, *store.count(part.slots), store.nbytes, store.given_back_bytes) for part, store in stores
    ]
    return Stats(*(sum(row[column] for row in rows) for column in range(5)))
