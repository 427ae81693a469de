import multiprocessing
import os
import uuid

import pytest
import support
from hypothesis import HealthCheck, settings

# Python 3.14's forkserver would import torch for every worker. Tests of other methods name them, and the
# scripts that tests start keep the default.
multiprocessing.set_start_method("fork", force=True)
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Importing it would look for a newer release.

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and runs only under `pytest -m cuda`")
    # Most tests fork ranks that run on the CPU, which a process cannot do once it has started CUDA.
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU, and `pytest -m cuda`")


@pytest.fixture(autouse=True)
def _default_placement(monkeypatch):
    monkeypatch.delenv("ONECOPY_DIR", raising=False)


@pytest.fixture
def name():
    """A cache name that no other test, here or in another checkout, is using."""
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def folder(tmp_path):
    """Twelve JPEGs of several sizes, in three classes."""
    return support.make_folder(tmp_path / "photos")


@pytest.fixture
def s3():
    """An S3 server on loopback, at which every client points."""
    from support.servers import s3_environment, s3_server

    with s3_server() as server, s3_environment(server.url):
        yield server


@pytest.fixture
def source(tmp_path):
    return support.Logged(tmp_path)


@pytest.fixture
def one_thread():
    """On a busy machine, torch's threads take far longer to meet than small images take."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
