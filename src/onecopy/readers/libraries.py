"""The readers that are served. It imports no library."""

from onecopy.system.patches import Patches

PATCHES = Patches()


def prepare() -> None:
    """Import what serves the libraries that are in use, so that each forked worker need not."""
