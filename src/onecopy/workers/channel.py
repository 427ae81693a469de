"""Messages between a pool and one of its workers.

A message is one packet, so it is sent whole or not at all: threads need no lock to share a channel, and
Ctrl-C cannot leave half a message in it.
"""

from __future__ import annotations

import errno
import os
import pickle
import socket
from array import array
from contextlib import suppress
from typing import NamedTuple

from onecopy.memory.libc import memfd_create

_PACKET_BYTES = 32768
_IN_FILE = b"file"  # No pickle starts like this.


class Received(NamedTuple):
    message: object
    fd: int | None  # for the receiver to close


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says

    def __reduce__(self) -> tuple[type[Channel], tuple[socket.socket]]:
        return Channel, (self._socket,)

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, fd: int | None = None) -> None:
        """Send a message, unless the other side has gone. One that comes with a descriptor must be short."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(data) <= _PACKET_BYTES:
            self._send(data, fd)
            return
        with open(memfd_create("message"), "wb") as file:
            file.write(data)
            file.flush()
            self._send(_IN_FILE, file.fileno())

    def _send(self, packet: bytes, fd: int | None) -> None:
        rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [fd]))]
        with suppress(ConnectionError):
            self._socket.sendmsg([packet], rights, socket.MSG_NOSIGNAL)

    def receive(self) -> Received | None:
        """Wait for a message. Returns None once the other side has hung up or died."""
        try:
            packet, fds, flags, _ = socket.recv_fds(self._socket, _PACKET_BYTES, 1)
        except ConnectionError:
            return None
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if packet == _IN_FILE:
            with open(fds[0], "rb") as file:
                file.seek(0)
                return Received(pickle.loads(file.read()), None)
        return Received(pickle.loads(packet), fds[0] if fds else None) if packet else None

    def hang_up(self) -> None:
        """End the conversation for both sides, though forked processes may hold copies of this end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
