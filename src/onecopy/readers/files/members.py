"""Finding a member in an archive. It is read from the archive's own blocks, so nothing is held twice."""

from __future__ import annotations

from onecopy.errors import MissingError, StorageError, UnsupportedError
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.readers.files.blocks import CachedFile
from onecopy.readers.files.holding import hold
from onecopy.storage.archives.archive import Archive
from onecopy.storage.roots import open_archive
from onecopy.system.patches import is_storing

_MOST_OPEN_ARCHIVES = 128

# The latest last. Each has the stamp of its version.
_archives: dict[tuple[bytes, KeyedStore], Archive] = {}


def find_member(file: CachedFile, path: str, store: KeyedStore) -> tuple[int, int] | bytes:
    """Return a member's offset and length or, if it has to be unpacked, its bytes."""
    archive = _archives.pop(key := (file.source.place, store), None)
    if archive is None or archive.stamp != file.info.stamp:
        archive = _open(file, Placement(directory=store.segment.placement.directory))
    _archives[key] = archive
    for oldest in list(_archives)[:-_MOST_OPEN_ARCHIVES]:
        _archives.pop(oldest, None)
    if not archive.random_access:
        raise UnsupportedError(
            f"{file.name!r} is a compressed tar, whose members cannot be read one at a time.",
            remedy="Open the whole archive and give it to tarfile, or use a plain tar or a zip.",
        )
    try:
        return archive.extent(path) or archive.read(path)[0].tobytes()
    except FileNotFoundError:
        raise MissingError(f"the archive {file.name!r} has no file {path!r}.") from None
    except OSError as error:
        raise StorageError(f"cannot read {path!r} in {file.name!r}: {error}.") from error


def _open(file: CachedFile, placement: Placement) -> Archive:
    adds_blocks = file.adds_blocks
    file.adds_blocks &= not is_storing.get()  # The threads that list a tar cannot see that.
    archive = open_archive(file.name, file, "", placement)
    file.adds_blocks = adds_blocks
    hold(("index", file.name, placement), Segment.find, archive.index.segment.identity, placement)
    return archive
