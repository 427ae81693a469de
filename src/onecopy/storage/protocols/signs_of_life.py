"""Telling the machine's other processes that a slow server still answers.

A rank whose requests queue behind another rank's hears nothing itself. A sign is a name in Linux's abstract
namespace of sockets, which holds the server and the time. It carries no data, and leaves no file behind.
"""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

_MOST_SIGNS = 32

_signs: deque[int] = deque()


def announce(origin: str, period_seconds: float) -> None:
    with suppress(OSError), _new_socket() as sign:  # It fails if someone has been quicker.
        sign.bind(_name(origin, period_seconds, 0))
        _signs.append(os.dup(sign.fileno()))
        if len(_signs) > _MOST_SIGNS:
            os.close(_signs.popleft())


def is_announced(origin: str, period_seconds: float) -> bool:
    """Tell whether a process has heard from a server in this period, or in the one before."""
    with suppress(OSError), _new_socket() as probe:
        return any(probe.connect_ex(_name(origin, period_seconds, age)) == 0 for age in (0, 1))
    return False


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def _name(origin: str, period_seconds: float, age: int) -> str:
    server = xxh3_64_hexdigest(origin.encode(errors="replace"))
    return f"\0onecopy-{os.getuid()}-{server}-{int(time.monotonic() / period_seconds) - age}"
