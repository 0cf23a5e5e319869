"""A link over an asyncio transport."""

import asyncio
import fcntl
import termios
from collections.abc import Callable
from typing import Any, Final, cast

from pgweir.net.link import Link, Receiver

LINGER: Final = 10.0  # seconds that a peer gets to read our last words


class TransportLink(Link):
    """Also the transport's protocol. It cannot inherit from asyncio.Protocol and stay a native class."""

    def __init__(self, receiver: Receiver, on_connect: Callable[[], None] | None = None) -> None:
        super().__init__(receiver)
        self._on_connect = on_connect
        self._reading = True
        self._ended = False
        self._transport: Any = None
        self._write: Any = None

    def as_protocol(self) -> asyncio.Protocol:
        return cast(asyncio.Protocol, self)

    def connection_made(self, transport: object) -> None:
        self._transport = transport
        self._write = self._transport.write
        if self._on_connect is not None:
            self._on_connect()
            self._on_connect = None

    def data_received(self, data: bytes) -> None:
        self.receiver.received(data)

    def eof_received(self) -> None:
        self.connection_lost(None)
        self.close()

    def connection_lost(self, error: object) -> None:
        if not self._ended:
            self._ended = True
            self.writable = True  # nothing should wait for a peer that is gone
            self.receiver.disconnected()

    def pause_writing(self) -> None:
        self.writable = False
        self.receiver.writable_changed()

    def resume_writing(self) -> None:
        self.writable = True
        self.receiver.writable_changed()

    def write(self, data: bytes) -> None:
        try:
            self._write(data)
        except RuntimeError:
            return  # uvloop has closed the socket, and has yet to call connection_lost

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            if reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def has_unread(self) -> bool:
        if self._transport.is_closing():
            return False
        return any(fcntl.ioctl(self._transport.get_extra_info("socket").fileno(), termios.FIONREAD, bytes(4)))

    def write_eof(self) -> None:
        if not self._transport.is_closing():
            self._transport.write_eof()

    def close(self) -> None:
        if not self._transport.is_closing():
            self._transport.close()
            if self._transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(LINGER, self._transport.abort)

    def abort(self) -> None:
        self._transport.abort()
