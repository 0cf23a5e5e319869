"""Reading a link from a coroutine, for the exchanges that come before the relay."""

import asyncio
import socket
from typing import Final

from pgweir.net.link import Receiver
from pgweir.net.poller import poller_of
from pgweir.net.socket_link import SocketLink

READ_AHEAD: Final = 1 << 16  # more than any login message


class Stream(Receiver):
    def __init__(self, sock: socket.socket) -> None:
        self.link = SocketLink(sock, poller_of(asyncio.get_running_loop()), self)
        self.ended = asyncio.Event()
        self._buffer = b""
        self._changed = asyncio.Event()

    def received(self, data: bytes) -> None:
        self._buffer += data
        self.link.set_reading(len(self._buffer) < READ_AHEAD)
        self._changed.set()

    def writable_changed(self) -> None:
        """A login writes too little to need back-pressure."""

    def disconnected(self) -> None:
        self.ended.set()
        self._changed.set()

    async def read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if self.ended.is_set():
                raise ConnectionResetError("the connection was closed")
            self._changed.clear()
            self.link.set_reading(True)
            await self._changed.wait()
        data = self._buffer[:size]
        self._buffer = self._buffer[size:]
        self.link.set_reading(len(self._buffer) < READ_AHEAD)
        return data

    async def read_sized(self, least: int, most: int) -> bytes:
        """A length that counts its own four bytes, and then the body that it announces."""
        size = int.from_bytes(await self.read(4), "big") - 4
        if not least <= size <= most:
            raise ValueError("invalid message length")
        return await self.read(size)

    def hand_over(self, receiver: Receiver) -> None:
        """Give the link to `receiver`, with whatever has happened on it since the last read."""
        self.link.receiver = receiver
        self.link.set_reading(True)
        if self._buffer:
            receiver.received(self._buffer)
        if self.ended.is_set():
            receiver.disconnected()
