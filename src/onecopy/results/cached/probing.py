"""Loading a few samples of a source twice, to learn what it gives, if it is random and where to split it.

The first load of each probe runs as written. The second runs as a miss will. Only digests are kept, since
eight samples may not fit in memory together.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from onecopy.attributes import attributes
from onecopy.errors import UnsupportedError
from onecopy.identity.definitions import is_users
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.unseeded import ProbeDrawWatch
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import digest_of, forget_step_addresses, probe_indices
from onecopy.memory.codec import as_stored
from onecopy.results.cached.split.observing import Observer
from onecopy.results.cached.split.placeholders import CannotSplit
from onecopy.results.cached.split.splitting import (
    STEERS,
    Layout,
    Load,
    Replay,
    Split,
    SplitPoint,
    SplitRecord,
    splitting_view,
)
from onecopy.results.cached.split.stand_ins import (
    HuggingFaceRows,
    batch_view,
    quiet_transforms,
    replacing,
    shallow_copy,
    transforms_of,
    view_of,
)
from onecopy.results.cached.split.step_lists import Arguments
from onecopy.results.cached.summaries import Summary, digests_by_path, geometry_beside_first
from onecopy.results.images import ResultImages
from onecopy.samples import Path, Source
from onecopy.system.io_counters import bytes_moved

_LEAST_FILE_BYTES = 128

# How a source's `__getitems__` reads:
Batches = Literal[
    "rows",  # as `__getitem__` would, or it has none
    "bulk",  # so too for the probes, but by code of the user's, which may treat other samples otherwise
    "view",  # through `self[index]`
    "transform",  # by one call of a Hugging Face transform
    "own",  # in another way
]


@dataclass
class Findings:
    """What the probes of one source have shown. It is plain data, which can leave the process that probed."""

    digests: list[str | None]  # of the records; None where a load failed
    outlines: list[str | None]  # of their types and shapes, where two loads agree
    split: SplitPoint | None = None
    randomness: str | None = None  # what `__getitem__` does, if what would be stored is random
    keeps_transform: bool = False  # whether it has a random transform that cannot be split off
    unfit: UnsupportedError | None = None  # why `size=` or `store=` cannot act on the records
    may_store: bool = True  # False where nothing shows that a load gives what its cache stands for
    form: str = ""
    geometry: str | None = None  # a mask or boxes that the samples have beside their first element
    names_only_files: bool = False
    reads_after_cache: bool = False  # whether the steps that were split off read files
    batches: Batches = "rows"
    sample_bytes: int = 0  # of a record's arrays and images, on average
    has_arrays: bool = False


class Prober:
    """Probes a shallow copy of a source, and leaves the generators as they were."""

    def __init__(
        self, source: Source, length: int, images: ResultImages | None = None, *, allow_random: bool = False
    ) -> None:
        self._original, self.source = source, shallow_copy(source)
        self._indices = probe_indices(length)
        self._images = images
        self._allow_random = allow_random
        self._draws = ProbeDrawWatch(self.source)
        distinct = {id(value): (name, value) for name, value in reversed(transforms_of(self.source).items())}
        self._observers = [Observer(name, value, self._draws) for name, value in distinct.values()]
        self._pinned = quiet_transforms(self.source)
        self._samples: dict[int, Summary] = {}  # as written
        self._parts: dict[int, list[tuple[Path, object]]] = {}  # of those samples
        self._arguments: dict[tuple[str, int], list[str]] = {}  # digests, by the transform's name and index
        self._keeps_state = False  # whether the latest load, after others, has assigned an attribute
        self._findings = Findings([], [])

    def run(self) -> Findings:
        findings = self._findings
        with PrivateGenerators(self.source).restored():
            self._load_as_written()
            findings.batches = self._kind_of_batches()
            records = self._load_again()
        if findings.split and isinstance(self.source, HuggingFaceRows):
            findings.batches = "transform"
        for index in self._indices:
            sample, record = self._samples.get(index), records.get(index)
            is_steady = bool(
                findings.split or self._images or (sample and record and sample.outline == record.outline)
            )
            findings.digests.append(record.digest if record else None)
            findings.outlines.append(record.outline if record and is_steady else None)
        present = [record for record in records.values() if not record.is_none]
        findings.names_only_files = bool(present) and all(record.names_only_files for record in present)
        if present:
            findings.sample_bytes = sum(each.array_bytes + each.image_bytes for each in present) // len(
                present
            )
            findings.has_arrays = any(each.array_bytes for each in present)
            findings.form = (
                present[0].form if len({each.sized_form for each in present}) > 1 else present[0].sized_form
            )
            findings.form += " as JPEG" if self._images and self._images.image_store.store == "jpeg" else ""
        return findings

    def load(self, index: int) -> bool:
        """Like `record`, but tell whether that worked."""
        with suppress(Exception):
            self.record(index)
            return True
        return False

    def record(self, index: int) -> object:
        """After `run`, load a sample as a miss will, and return what that would store."""
        point = self._findings.split
        with GeneratorWatch(), PrivateGenerators(self.source).restored():
            if point is None:
                record = view_of(self.source, self._pinned)[index]
            else:
                transform = getattr(self.source, point.name)
                view = splitting_view(self.source, point.name, transform, self._pinned)
                record = Split(transform, point).load(view, index)
        return record if self._images is None or record is None else self._images.prepare(record)

    def _kind_of_batches(self) -> Batches:
        source: Any = self.source
        if not callable(getattr(type(source), "__getitems__", None)):
            return "rows"
        ordered, asked = list(self._samples), []

        def read(index: int) -> object:
            asked.append(index)
            return source[index]

        def digest(load: Callable[[list[int]], Any], indices: list[int]) -> str | None:
            with PrivateGenerators(source).restored():
                return digest_of(load, list(indices))

        whole = None
        for indices in ([*ordered[::-1], ordered[-1]], ordered) if ordered else ():  # HDF5 needs the second.
            if whole := digest(batch_view(source, read).__getitems__, indices):
                break
        if asked:
            return "view"
        if whole is not None and whole == digest(lambda some: [source[index] for index in some], indices):
            return "bulk" if is_users(type(source).__getitems__) and not self._allow_random else "rows"
        return "transform" if isinstance(source, HuggingFaceRows) else "own" if ordered else "view"

    def _load_as_written(self) -> None:
        stand_ins: dict[str, Any] = {observer.name: observer.stand_in for observer in self._observers}
        view = view_of(self.source, self._pinned | replacing(self.source, stand_ins))
        for index in self._indices:
            before = attributes(self.source)
            for observer in self._observers:
                observer.begin_load()
            # A sample that fails is reported when it is read.
            with suppress(Exception), GeneratorWatch():
                self._note_sample(index, as_stored(forget_step_addresses(view[index])))
                now = attributes(self.source)
                self._keeps_state = any(value is not before.get(name) for name, value in now.items())

    def _note_sample(self, index: int, sample: object) -> None:
        self._samples[index] = Summary.of(sample)
        self._findings.geometry = self._findings.geometry or geometry_beside_first(sample)
        self._arguments |= {(each.name, index): each.arguments for each in self._observers}
        if self._observers:
            self._parts[index] = digests_by_path(sample)

    def _load_again(self) -> dict[int, Summary]:
        """Load the records of the probes, split if that is possible and of any use."""
        loaded = [index for index, sample in self._samples.items() if not sample.is_none]
        candidates = [each for each in self._observers if each.was_called or (each.is_random and not loaded)]
        observer = max(candidates, key=lambda each: each.is_random, default=None)
        if observer is None or (cut := self._cut_of(observer)) == len(observer.pipeline.steps):
            return self._load_whole()
        point = SplitPoint(observer.name, cut, "any", observer.is_random, observer.outlines)
        split = Split(observer.pipeline.transform, point)
        view = splitting_view(self.source, observer.name, split.pipeline.transform, self._pinned)
        records: dict[int, Summary] = {}
        reads: list[bool] = []
        earlier: tuple[int, object] | None = None
        try:
            if observer.is_steered or (self._keeps_state and observer.reads(self.source, self._original)):
                raise CannotSplit(STEERS)
            for index in loaded:
                with suppress(Exception):
                    record = self._split_one(split, view, index)
                    self._check_layout(point, record)
                    point.layout = point.layout if records else record.layout
                    records[index] = self._summarize(record.laid_out(point.layout), point.layout)
                    if earlier is not None:
                        reads.append(self._finish_later(split, *earlier))
                    earlier = index, record.laid_out(point.layout)
        except CannotSplit as fault:
            if observer.is_random:
                self._findings.randomness = f"has a random self.{observer.name}, and {fault}"
                self._findings.keeps_transform = not self._allow_random
            return self._load_whole(skipping=0 if self._images else len(records) + 1)
        self._findings.split, self._findings.reads_after_cache = point, bool(reads) and all(reads)
        return records

    def _finish_later(self, split: Split, index: int, record: object) -> bool:
        """Complete a record after another sample has been loaded, as a hit will. Tell if that read files."""
        with GeneratorWatch():
            record, before = as_stored(record), bytes_moved().read
            sample = split.finish(record)
        reads_files = bytes_moved().read - before > _LEAST_FILE_BYTES
        if not split.point.is_random and (
            type(sample) is Replay or fingerprint(as_stored(sample)) != self._samples[index].digest
        ):
            raise CannotSplit(STEERS)
        return reads_files

    def _check_layout(self, point: SplitPoint, record: SplitRecord) -> None:
        """`allow_random` freezes any random transform but a classifier's plain `self.transform(image)`."""
        if self._allow_random and point.is_random and (point.name != "transform" or record.layout == "any"):
            raise CannotSplit("is asked to freeze it")

    def _cut_of(self, observer: Observer) -> int:
        if self._findings.batches == "transform":
            return 0
        cuts = [cut for cut in observer.with_image if cut <= observer.cut]
        if self._images is None or not cuts:
            return observer.cut
        # As in ImageFolder, `size=` comes before the transform, or a crop would be resized in its turn.
        return min(cuts) if self._images.image_store.size else max(cuts)

    def _split_one(self, split: Split, view: Source, index: int) -> SplitRecord:
        digests: list[str] = []
        seeded: list[str] = []

        def prepare(arguments: Arguments) -> Arguments:
            seeded.extend(generators.moved_so_far())
            digests.append(fingerprint(tuple(arguments)))
            return split.prepare(arguments)

        with GeneratorWatch() as generators:
            record: SplitRecord = self._watched(partial(Load(split.point.outlines, prepare).run, view, index))
        if seeded and not generators.moved:  # It puts them back afterwards.
            raise CannotSplit(STEERS)
        paths = [path for path, _ in record.places]
        rests = self._parts[index], digests_by_path(as_stored(forget_step_addresses(record.rest)))
        first, second = (
            fingerprint([part for part in rest if not any(part[0][: len(path)] == path for path in paths)])
            for rest in rests
        )
        is_same = first == second
        self._compare(index, is_same and digests == self._arguments[split.point.name, index])
        return record

    def _load_whole(self, skipping: int = 0) -> dict[int, Summary]:
        """Load the samples again, but for the first `skipping`, which have been loaded twice already."""
        view, records = view_of(self.source, self._pinned), {} if self._images else dict(self._samples)
        for index in list(self._samples)[skipping:]:
            with suppress(Exception), GeneratorWatch():
                sample = forget_step_addresses(self._watched(partial(view.__getitem__, index)))
                records[index] = self._summarize(sample, "whole")
                digest = fingerprint(as_stored(sample)) if self._images else records[index].digest
                self._compare(index, digest == self._samples[index].digest)
                del sample
        return records

    def _watched(self, load: Callable[[], Any]) -> Any:
        watched = self._draws.call(load)
        if watched.drew and not self._findings.randomness:
            self._findings.randomness = f"draws from {watched.drew}, outside of any self.transform"
        return watched.result

    def _compare(self, index: int, is_same: bool) -> None:
        if not is_same and not self._findings.randomness:
            self._findings.randomness = f"gave different results in two loads of sample {index}"

    def _summarize(self, record: object, layout: Layout) -> Summary:
        try:
            if self._images is not None and record is not None:
                record = self._images.prepare(record)
        except UnsupportedError as error:
            self._findings.unfit = error.with_traceback(None)
            raise
        record = as_stored(forget_step_addresses(record))
        if layout != "any":
            return Summary.of(record)
        positional, named, *_ = record
        return Summary.of(record, shown=positional[0] if len(positional) == 1 else positional or named)
