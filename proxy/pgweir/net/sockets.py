"""Opening sockets, outward and inward."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Final

from pgweir.config.address import Address
from pgweir.net.liveness import LIVENESS
from pgweir.net.peer import Peer, peer_of
from pgweir.net.stream import Stream
from pgweir.net.tasks import spawn
from pgweir.net.tls_errors import TlsError

log: Final = logging.getLogger("pgweir")

BACKLOG: Final = 4096
ACCEPT_BATCH: Final = 32  # so that a rush of logins does not hold up the relay
ACCEPT_PAUSE: Final = 0.5
NEXT_ADDRESS_AFTER: Final = 3.0  # seconds, where a name has more addresses to try


async def dial(address: Address) -> tuple[Stream, Address]:
    """Look the host up and connect. Also returns the address that answered."""
    if address.is_unix:
        return await _connect(socket.AF_UNIX, address.socket_path), address
    *others, last = await _look_up(address)
    for family, place in others:
        try:
            async with asyncio.timeout(NEXT_ADDRESS_AFTER):
                return await _connect(family, place), Address(*place[:2])
        except OSError:
            continue
    return await _connect(*last), Address(*last[1][:2])


def describe_failure(error: Exception) -> str:
    """In the system's own words, which asyncio replaces with its own."""
    if isinstance(error, TlsError):
        return f"TLS failed: {error}"
    if isinstance(error, OSError) and error.errno:
        return str(error.strerror) if isinstance(error, socket.gaierror) else os.strerror(error.errno)
    return str(error)


async def _look_up(address: Address) -> list[tuple[int, Any]]:
    found = await asyncio.get_running_loop().getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys((family, place) for family, _, _, _, place in found))


async def _connect(family: int, place: Any) -> Stream:
    sock = socket.socket(family)
    try:
        _tune(sock)
        await asyncio.get_running_loop().sock_connect(sock, place)
    except BaseException:
        sock.close()
        raise
    return Stream(sock)


class Listener:
    def __init__(self, address: Address, serve: Callable[[socket.socket, Peer], Coroutine[None, None, None]]) -> None:
        self.address = address
        self._serve = serve
        self._sockets: list[socket.socket] = []
        self._loop = asyncio.get_running_loop()

    async def open(self) -> None:
        if self.address.is_unix:
            path = self.address.socket_path
            _remove_stale(path)
            self._listen(socket.AF_UNIX, path)
            Path(path).chmod(0o777)  # as PostgreSQL does: the directory and the login decide who gets in
            return
        places = await _look_up(self.address)
        for index, (family, place) in enumerate(places):
            try:
                self._listen(family, (place[0], self.address.port, *place[2:]))
            except OSError as error:
                # "localhost" often has an IPv6 address on a machine that has no IPv6.
                unusable = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not unusable or (index == len(places) - 1 and not self._sockets):
                    raise
            else:
                self.address = Address(self.address.host, self._sockets[0].getsockname()[1])

    def close(self) -> None:
        for sock in self._sockets:
            self._loop.remove_reader(sock.fileno())
            sock.close()
        if self.address.is_unix:
            Path(self.address.socket_path).unlink(missing_ok=True)

    def _listen(self, family: int, place: Any) -> None:
        sock = socket.create_server(place, family=family, backlog=BACKLOG)
        sock.setblocking(False)
        self._sockets.append(sock)
        self._resume(sock)

    def _resume(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(ACCEPT_BATCH):
            try:
                sock, place = listening.accept()
                _tune(sock)
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # out of file descriptors, most likely
                log.warning("cannot accept a connection on %s: %s", self.address, error.strerror)
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(ACCEPT_PAUSE, self._resume, listening)
                return
            spawn(self._serve(sock, peer_of(sock, place)))


def _tune(sock: socket.socket) -> None:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        LIVENESS.guard(sock)


def _remove_stale(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    if Path(path).is_socket():
        Path(path).unlink()
