import fsspec
import pytest
from support.servers import web_server

from onecopy.readers.files import holding, members
from onecopy.readers.files.protocol import OnecopyFileSystem


@pytest.fixture(autouse=True)
def _own_blocks(tmp_path_factory, monkeypatch):
    """Each test has a cache of its own, and leaves none open."""
    monkeypatch.setenv("ONECOPY_DIR", str(tmp_path_factory.mktemp("cache")))
    fsspec.register_implementation("onecopy", OnecopyFileSystem, clobber=True)
    yield
    holding._held.clear()
    members._archives.clear()


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path`."""
    with web_server(tmp_path) as server:
        yield server
