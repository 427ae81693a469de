import pytest

from onecopy.memory.segments.placement import Placement
from onecopy.readers.file_cache import FileCache
from onecopy.readers.libraries import PATCHES


@pytest.fixture
def files(name):
    """A cache of files, with the readers hooked."""
    PATCHES.hold()
    cache = FileCache(name, Placement.of())
    yield cache
    PATCHES.release()
    cache.close()
