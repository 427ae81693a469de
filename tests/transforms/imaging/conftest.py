import pytest

from onecopy.transforms.imaging import extension


@pytest.fixture
def compiled():
    if extension.kernels is None:
        pytest.skip(f"needs the C extension, and has {extension.describe()}")
    return extension.kernels


@pytest.fixture(params=["best", "portable", "library"])
def kernels(request, monkeypatch):
    """Run a test on each set of kernels. The value is the set's name."""
    if request.param == "library":
        monkeypatch.setattr(extension, "kernels", None)
        yield request.param
        return
    module = request.getfixturevalue("compiled")
    was_portable = module.instruction_set() == "portable"
    module.use_portable(request.param == "portable")
    yield request.param
    module.use_portable(was_portable)
