"""What the tests of stored data observe from outside: files that are read, values, and the room taken."""

import ctypes
import hashlib
import os
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

KEEP = {"keep": True, "directory": "kept"}
COUNT = 24  # photos in a project, which is three times the probes
PROBES = 8

_IN_ACCESS, _IN_ISDIR = 0x1, 0x40000000
_EVENT = struct.Struct("iIII")


@contextmanager
def files_read():
    """Give a set that at the end holds the names of the files under `data` that any process has read.

    The kernel tells, so no key can see the counting, and a library's C code cannot escape it. What this
    process reads to check a hit is left out.
    """
    libc, names = ctypes.CDLL(None, use_errno=True), set()
    fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    assert fd >= 0, os.strerror(ctypes.get_errno())
    for folder, _, _ in os.walk(b"data"):
        assert libc.inotify_add_watch(fd, folder, _IN_ACCESS) >= 0, os.strerror(ctypes.get_errno())
    checks, pid = sys.modules.get("onecopy.identity.checks"), os.getpid()
    confirm = checks and checks.Checks.confirm

    def confirm_unseen(*arguments):
        names.update(_names_in_events(fd) if os.getpid() == pid else ())
        try:
            return confirm(*arguments)
        finally:
            if os.getpid() == pid:
                list(_names_in_events(fd))

    with mock.patch.object(checks.Checks, "confirm", confirm_unseen) if checks else nullcontext():
        yield names
    names.update(_names_in_events(fd))
    os.close(fd)


def _names_in_events(fd):
    with suppress(BlockingIOError):
        while events := os.read(fd, 1 << 16):
            while events:
                _, mask, _, length = _EVENT.unpack_from(events)
                name, events = events[_EVENT.size :][:length], events[_EVENT.size + length :]
                if not mask & _IN_ISDIR:
                    yield name.rstrip(b"\0").decode()


def photo_paths():
    """The photos of the project in the working directory, in the order of `ImageFolder`."""
    return sorted(map(str, Path("data/photos").glob("*/*.jpg")))


def described(value):
    """Return built-in values that are equal if, and only if, the contents and kinds of two values are."""
    if isinstance(value, Image.Image):
        return "image", value.mode, described(np.asarray(value))
    if isinstance(value, torch.Tensor):
        return "tensor", str(value.dtype), described(np.array(value.tolist()))
    if hasattr(value, "iloc"):
        return "pandas", value.to_csv()
    if hasattr(value, "dtype") and not isinstance(value, np.generic):
        value = np.asarray(value)
        content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
        return "array", str(value.dtype), value.shape, hashlib.sha256(content).hexdigest()[:16]
    if isinstance(value, Mapping):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(described, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(described, value))
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return repr(value)
    return type(value).__name__, described(vars(value))


def samples_of(dataset):
    """Read each sample. Random steps of torchvision's draw the same in every process."""
    samples = []
    for index in range(len(dataset)):
        torch.default_generator.manual_seed(index)
        samples.append(described(dataset[index]))
    return samples


@contextmanager
def no_second_copy(project):
    """Check that the block leaves no more kept files than it found, and about as many bytes."""

    def sizes():
        return [path.stat().st_blocks * 512 for path in (project / "kept").rglob("*") if path.is_file()]

    before = sizes()
    yield
    after = sizes()
    assert 0 < len(after) <= len(before) and sum(after) < 1.5 * sum(before), (before, after)


def save(value):
    torch.save(value, "saved.pt")


def load():
    """Load what was saved, and save that in its place, so that a second call reads today's pickle of it."""
    value = torch.load("saved.pt", weights_only=False)
    save(value)
    return value
