"""Making inotify fail, without a change to the machine's settings."""

import ctypes
import errno
import weakref
from contextlib import contextmanager
from unittest import mock

from onecopy.datasets.images.files import watched_store
from onecopy.identity import file_changes
from onecopy.system import inotify


@contextmanager
def failing_inotify(call, error, after=0):
    """Give what is constructed meanwhile a new watch, in which a C function fails `after` some calls."""
    real, calls = getattr(inotify.libc, call), iter(range(after))

    def fail(*arguments):
        if next(calls, None) is not None:
            return real(*arguments)
        ctypes.set_errno(getattr(errno, error))
        return -1

    with (
        mock.patch.object(inotify.libc, call, fail),
        mock.patch.object(file_changes, "_current", None),
        mock.patch.object(watched_store, "_open_stores", weakref.WeakSet()),
    ):
        yield
