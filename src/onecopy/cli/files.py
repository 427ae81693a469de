"""The images below a root, for the commands that look at a few of them."""

from collections.abc import Iterator, Mapping

from torchvision.datasets.folder import IMG_EXTENSIONS

from onecopy.datasets.images.files.listing import warn_of_splits_as_classes
from onecopy.errors import MissingError
from onecopy.memory.libc import Bytes
from onecopy.storage.base import Storage, is_hidden
from onecopy.storage.roots import open_storage
from onecopy.system.threads import map_io

_LAYOUT = "The layout must be ROOT/CLASS/IMAGE, in a folder, zip or tar, or at a URL. Shards need --fields."


def list_images(root: str, storage_options: Mapping[str, object] | None = None) -> tuple[Storage, list[str]]:
    """List the files that an `ImageFolder` would have, without looking at any of them."""
    try:
        storage = open_storage(root, storage_options=storage_options)
        classes = [name for name in storage.folders() if not is_hidden(name)]
    except MissingError as error:
        raise MissingError(str(error), remedy=_LAYOUT) from error
    paths = [path for _, path, _ in storage.list_files(classes, IMG_EXTENSIONS, [], stat=False)]
    if not paths:
        raise MissingError(f"found no image in the folders inside {storage.root!r}.", remedy=_LAYOUT)
    warn_of_splits_as_classes(storage.root, classes, paths)
    return storage, paths


def read_files(storage: Storage, paths: list[str]) -> Iterator[tuple[str, Bytes | OSError]]:
    """Yield each path with its content or its error, in the order that suits the storage."""

    def read(path: str) -> tuple[str, Bytes | OSError]:
        try:
            with storage.sequential_access():
                return path, storage.read(path)[0]
        except OSError as error:
            return path, error

    ordered = (paths[index] for index in storage.read_order(paths))
    return map_io(read, ordered) if storage.random_access else map(read, ordered)
