"""Giving up on TCP peers that have gone silent, but not on those that are only slow to read.

Linux's user timeout ends both kinds, where a direct connection lets `psql | less` wait for hours.
So the timeout is lifted from a socket for as long as its peer answers that its window is closed.
"""

import asyncio
import contextlib
import socket
import struct
import sys
import weakref
from typing import Final

from pgweir.net.tasks import spawn

# An idle peer that is silent is given up after about two minutes.
KEEPALIVE: Final = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
CHECKS_PER_TIMEOUT: Final = 4
SOCKETS_AT_ONCE: Final = 200
UNANSWERED_PROBES: Final = 2
_TCP_INFO: Final = struct.Struct("3xBB19xI")  # probes, backoff and unacked, from linux/tcp.h


class Liveness:
    def __init__(self) -> None:
        self._milliseconds = 0
        self._lifted: weakref.WeakKeyDictionary[socket.socket, bool] = weakref.WeakKeyDictionary()

    def start(self, timeout: float) -> None:
        if timeout and sys.platform == "linux":
            self._milliseconds = min(max(round(timeout * 1000), 1), (1 << 31) - 1)
            spawn(self._check_forever(timeout / CHECKS_PER_TIMEOUT))

    def guard(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if self._milliseconds:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, self._milliseconds)
        self.follow(sock)

    def follow(self, sock: socket.socket) -> None:
        if self._milliseconds:
            self._lifted[sock] = False

    async def _check_forever(self, pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            for index, (sock, lifted) in enumerate(list(self._lifted.items())):
                with contextlib.suppress(OSError):  # it has been closed
                    self._check(sock, lifted)
                if index % SOCKETS_AT_ONCE == 0:
                    await asyncio.sleep(0)

    def _check(self, sock: socket.socket, lifted: bool) -> None:
        probes, backoff, unacked = _TCP_INFO.unpack(
            sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        )
        only_slow = backoff > 0 and unacked == 0 and probes < UNANSWERED_PROBES
        if only_slow != lifted:
            self._lifted[sock] = only_slow
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0 if only_slow else self._milliseconds)


LIVENESS: Final = Liveness()
