"""Whether machines hold the same dataset. Mount points and file times may differ, and content may not."""

from __future__ import annotations

from itertools import islice

from onecopy.datasets.leaf import CachedLeaf
from onecopy.datasets.tree import cached_branches, selections
from onecopy.errors import ClusterError
from onecopy.fill.cluster.portable_digest import exact_digest, portable_digest
from onecopy.fill.cluster.rendezvous import Rendezvous, name_ranks
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import probe_indices
from onecopy.storage.base import Storage

# By the words for each in a message. Bytes are a digest, which is not shown. None contradicts nothing.
Facts = dict[str, object]

_FILES_PER_COMPARED_FILE = 100  # All machines together read one file in so many to compare it, at most.


def agree(rendezvous: Rendezvous, dataset: object, machines: list[int]) -> None:
    """Raise on every rank unless all hold the same dataset. The first rank of a machine speaks for it."""
    leads = machines.index(machines[rendezvous.rank]) == rendezvous.rank
    reached = (branch.dataset for branch in cached_branches(dataset))
    leaves = list({leaf._machine_cache.store.segment.inode(): leaf for leaf in reached}.values())
    places = [f" (in cache {n + 1} of {len(leaves)})" if len(leaves) > 1 else "" for n in range(len(leaves))]
    outline: Facts = {"the number of caches": len(leaves)}
    for leaf, part, place in zip(leaves, selections(dataset), places):
        facts: Facts = {"the number of samples": f"{len(part.cache.store):,}"}
        facts |= _content(leaf, max(machines) + 1) if leads else {}
        facts["the samples that Subset or an edit selects"] = _digest(part.slots)
        outline |= {what + place: fact for what, fact in facts.items()}
    exact = [exact_digest(leaf._portable_tables()) for leaf in leaves] if leads else None
    outlines, all_exact = zip(*rendezvous.gather((outline, exact)))
    _compare(rendezvous, list(outlines))

    # Only where tables are not the very same is it worth taking every row apart.
    tables: Facts = {
        f"the file names, sizes, labels or other per-sample tables{place}": portable_digest(
            leaf._portable_tables()
        )
        for leaf, place, digests in zip(leaves, places, zip(*filter(None, all_exact)))
        if leads and (len(set(digests)) > 1 or None in digests)
    }
    _compare(rendezvous, rendezvous.gather(tables))


def _compare(rendezvous: Rendezvous, everyone: list[Facts]) -> None:
    for what in everyone[0]:
        ranks_by_fact: dict[object, list[int]] = {}
        for rank, facts in zip(rendezvous.ranks, everyone):
            if facts.get(what) is not None:
                ranks_by_fact.setdefault(facts[what], []).append(rank)
        if len(ranks_by_fact) > 1:
            sides = "; ".join(
                name_ranks(ranks) + ("" if isinstance(fact, bytes) else f": {fact}")
                for fact, ranks in islice(ranks_by_fact.items(), 4)
            )
            raise ClusterError(
                f"the machines hold different datasets: they disagree on {what} ({sides}).",
                remedy="Give each the same data and options, or call warm without group= to fill each from "
                "its own storage.",
            )


def _content(leaf: CachedLeaf, machines: int) -> Facts:
    cache = leaf._machine_cache
    facts = {"the kind of cache": cache.store.segment.identity.kind, **leaf._portable_facts()}
    if cache.storage is not None:
        compared = max(1, len(cache.store) // (_FILES_PER_COMPARED_FILE * machines))
        for position, slot in enumerate(probe_indices(len(cache.store))):
            read = position < compared and cache.storage.random_access
            facts[f"the file of sample {slot}"] = _digest_of_file(cache.storage, cache.path(slot), read=read)
    return facts


def _digest_of_file(storage: Storage, path: str, *, read: bool) -> bytes | None:
    try:
        return _digest(storage.read(path)[0] if read else storage.stat(path).size)
    except OSError:
        return None


def _digest(value: object) -> bytes:
    return bytes.fromhex(fingerprint(value))
