"""The socket on which pgweir's own system user reaches the console, whatever the settings are. Linux only.

Its name is abstract, since a container may have no writable directory. Such a name has no permissions, and other
containers of a pod can reach it, so each end checks the other's user and PID namespace.
"""

import contextlib
import os
import re
import socket
import struct
from pathlib import Path
from typing import Final, NamedTuple

_CREDENTIALS: Final = struct.Struct("iII")  # struct ucred
_LISTED: Final = re.compile(r" @pgweir/(\d+)/(\d+)/(\d+)$", re.MULTILINE)


class OwnerSocket(NamedTuple):
    """The socket of one running instance."""

    uid: int
    pid: int
    port: int  # the first that it listens on

    @property
    def name(self) -> str:
        return f"\0pgweir/{self.uid}/{self.pid}/{self.port}"


def listen(port: int) -> socket.socket:
    return socket.create_server(OwnerSocket(os.geteuid(), os.getpid(), port).name, family=socket.AF_UNIX)


def is_owner_socket(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX and os.fsencode(sock.getsockname()).startswith(b"\0pgweir/")


def peer_credentials(sock: socket.socket) -> tuple[int, int]:
    """The process id and user id of a Unix socket's other end. The first is 0 for a process that is out of sight."""
    pid, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, uid


def is_from_owner(sock: socket.socket) -> bool:
    pid, uid = peer_credentials(sock)
    with contextlib.suppress(OSError):
        return uid == os.geteuid() and os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
    return False


def running() -> list[OwnerSocket]:
    """This user's instances, the newest process first."""
    with contextlib.suppress(OSError):
        listed = {OwnerSocket(*map(int, each)) for each in _LISTED.findall(Path("/proc/net/unix").read_text("latin-1"))}
        return sorted((each for each in listed if each.uid == os.geteuid()), reverse=True)
    return []
