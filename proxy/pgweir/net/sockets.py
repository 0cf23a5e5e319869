"""Opening sockets, outward and inward."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path

from pgweir.config.address import Address
from pgweir.net.stream import Stream
from pgweir.net.tasks import spawn

BACKLOG = 4096
# A silent peer is given up after about two minutes, so that it cannot hold a connection for hours.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


async def dial(address: Address) -> tuple[Stream, Address]:
    """Look the host up and connect. Also returns the address that answered."""
    loop = asyncio.get_running_loop()
    stream = Stream()
    if address.is_unix:
        await loop.create_unix_connection(stream.link.as_protocol, address.socket_path)
        return stream, address
    transport, _ = await loop.create_connection(stream.link.as_protocol, address.host, address.port)
    _keep_alive(transport.get_extra_info("socket"))
    peer = transport.get_extra_info("peername")
    return stream, Address(peer[0], peer[1]) if peer else address


class Listener:
    def __init__(self, address: Address, serve: Callable[[Stream], Coroutine[None, None, None]]) -> None:
        self.address = address
        self._serve = serve
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        if self.address.is_unix:
            path = self.address.socket_path
            _refuse_if_in_use(path)
            self._server = await loop.create_unix_server(self._accept, path, backlog=BACKLOG)
            Path(path).chmod(0o777)  # as PostgreSQL does: the directory and the login decide who gets in
        else:
            self._server = await loop.create_server(self._accept, self.address.host, self.address.port, backlog=BACKLOG)
            for listening in self._server.sockets:
                _keep_alive(listening)  # accepted sockets inherit it
            self.address = Address(self.address.host, self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            if self.address.is_unix:
                Path(self.address.socket_path).unlink(missing_ok=True)

    def _accept(self) -> asyncio.Protocol:
        def start() -> None:
            spawn(self._serve(stream))

        stream = Stream(start)
        return stream.link.as_protocol()


def _keep_alive(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _refuse_if_in_use(path: str) -> None:
    """asyncio replaces an existing socket file even when a live server is behind it."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
