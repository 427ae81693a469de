"""Putting the hooks in, here and in the processes that this one starts, and taking them out again.

It imports no library. A forked child inherits the hooks, and a new Python finds them on PYTHONPATH. A fork
server may be older than the installation or outlive it, so it stays out, and each of its children is invited.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from onecopy.hooks import data_loaders, options, own_loader, session
from onecopy.hooks.options import Options
from onecopy.readers import libraries
from onecopy.stored_names import public
from onecopy.system.patches import Function, Patches
from onecopy.transforms import everywhere

PATCHES = Patches()
_ALL_PATCHES = (PATCHES, data_loaders.PATCHES, own_loader.PATCHES, libraries.PATCHES, everywhere.PATCHES)
_INVITATION = "_onecopy_invitation"

_installation: Installation | None = None


class Installation:
    """What `install` returns."""

    def uninstall(self) -> None:
        """Take the hooks out, print the report, and let go of the cache. A second call does nothing."""
        global _installation
        if _installation is self:
            _installation = None
            options.withdraw()
            for patches in reversed(_ALL_PATCHES):
                patches.release()
            session.end()

    def __repr__(self) -> str:
        return f"<onecopy is {'installed' if _installation is self else 'uninstalled'}>"


@public
def install(
    *,
    max_bytes: int | str | None = None,
    keep: bool | None = None,
    directory: str | os.PathLike[str] | None = None,
    quiet: bool | None = None,
) -> Installation:
    """Speed up each `DataLoader` of this process and of those that it starts, as `onecopy run` does.

    While a loader reads its dataset, files are served from the machine's cache and transforms are fused. A
    second call returns the same installation, and changes the options that it names.

    Args:
        max_bytes: The most that the cache may hold, such as "80GB". The default is what can be spared.
        keep: Whether the cache stays for later jobs.
        directory: A folder on a local disk that holds the cache in place of RAM.
        quiet: Whether to leave out the report, which is printed at exit or by `uninstall`.

    Example:
        >>> hooks = onecopy.install(max_bytes="80GB")
        >>> trainer.fit(model)
        >>> hooks.uninstall()
    """
    return _install(Options.of(max_bytes=max_bytes, keep=keep, directory=directory, quiet=quiet))


def install_as_told() -> None:
    """Install in a Python that is just starting, if one above it has asked for that."""
    is_server = any(word.startswith("from multiprocessing.forkserver import") for word in sys.orig_argv)
    if not is_server and (told := Options.inherited()):
        _accept(told)


def _install(chosen: Options) -> Installation:
    global _installation
    chosen.export()
    session.begin(chosen)
    if _installation is None:
        _installation = Installation()
        for patches in _ALL_PATCHES:
            patches.hold()
    return _installation


def _accept(chosen: Options) -> None:
    try:
        _install(chosen)
    except Exception as error:
        session.fault("cannot start", error)


class _Invitation:
    """Installs the hooks in the process that unpickles it."""

    def __init__(self, chosen: Options) -> None:
        self._options = chosen

    def __reduce__(self) -> tuple[object, ...]:
        return _accept, (self._options,)


@PATCHES.on_import("multiprocessing.process")
def _invite_children(module: Any) -> None:
    def make(original: Function) -> Function:
        def start(process: Any) -> Any:
            if session.current is not None:
                vars(process)[_INVITATION] = _Invitation(session.current.options)
            try:
                return original(process)
            finally:
                with suppress(KeyError):
                    del vars(process)[_INVITATION]

        return start

    PATCHES.hook(module.BaseProcess, "start", make)
