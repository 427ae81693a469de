import pytest

import onecopy
from onecopy.hooks import session


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs with a cache of the test's own, and uninstalls afterwards."""
    monkeypatch.setattr(session, "_said", set())
    installed = []

    def install(**options):
        installed.append(onecopy.install(**{"directory": tmp_path / "cache", **options}))
        return installed[-1]

    yield install
    for each in installed:
        each.uninstall()
