"""Learning which sockets are ready, and moving their bytes: natively on Linux, and with uvloop's watchers elsewhere."""

import asyncio
import contextlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Final

from pgweir.net.clock import CLOCK
from pgweir.net.link import Link, Receiver

log: Final = logging.getLogger("pgweir")

# epoll's own values, so that its events need no translation.
READ: Final = 1
WRITE: Final = 4
READ_SIZE: Final = 1 << 16
NATIVE_READ_SIZE: Final = 1 << 18
SMALL_READ_SIZE: Final = 1 << 14  # a whole TLS record, or the poller would not see that some of it is left
HAS_EPOLL_LOOP: Final = importlib.util.find_spec("pgweir.net.epoll_loop") is not None


class Watcher(Link):
    """A link, as its poller sees it."""

    def ready(self, events: int) -> None:
        """Any bit but READ and WRITE means that the socket has failed or hung up."""
        raise NotImplementedError

    def take(self, data: bytes) -> None:
        """Handle bytes that the poller has read. Empty bytes mean that the socket has ended."""
        raise NotImplementedError

    def transmit(self, data: bytes) -> None:
        """Send or buffer bytes that the poller has not sent."""
        raise NotImplementedError


class Poller:
    """Watches sockets with the event loop's own readers and writers, and leaves all I/O to the watchers."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.name = "uvloop transport"
        self.read_size = READ_SIZE  # for links that read their own sockets
        self.lingering = 0  # links that are closing, and whose last bytes have not been delivered

    def add(self, fd: int, watcher: Watcher, plain: bool) -> None:
        """`plain`: the socket has no TLS."""

    def watch(self, fd: int, watcher: Watcher, events: int) -> None:
        self.remove(fd)
        if events & READ:
            self.loop.add_reader(fd, _on_ready, watcher, READ)
        if events & WRITE:
            self.loop.add_writer(fd, _on_ready, watcher, WRITE)

    def remove(self, fd: int) -> None:
        self.loop.remove_reader(fd)
        self.loop.remove_writer(fd)

    def send(self, fd: int, watcher: Watcher, data: bytes) -> None:
        watcher.transmit(data)

    def flush(self, fd: int) -> None:
        pass

    def read_sparingly(self, sparingly: bool) -> None:
        """While memory is tight, since whatever is read from a client that must wait has to be kept."""
        self.read_size = SMALL_READ_SIZE if sparingly else READ_SIZE

    def yield_to_loop(self) -> None:
        """Return to the event loop after this batch, since it has been given work that should not wait."""

    def watch_wake_up(self, fd: int, watching: bool) -> None:
        """Start or stop yielding to the event loop whenever `fd`, which the event loop reads, is ready."""


class WakeUp(Watcher, Receiver):
    """A watcher that only makes the poller yield to the event loop when its socket is ready."""

    def __init__(self, poller: Poller) -> None:
        super().__init__(self)
        self._poller = poller

    def ready(self, events: int) -> None:
        self._poller.yield_to_loop()


class NativePoller(Poller):
    """The poller for Linux, which reads and writes plain sockets in C: see epoll_loop.c."""

    def __init__(self, loop: asyncio.AbstractEventLoop, combining: bool) -> None:
        from pgweir.net.epoll_loop import EpollLoop  # noqa: PLC0415

        super().__init__(loop)
        self._epoll_loop = EpollLoop(_on_data, _on_ready, _on_unsent)
        self._wake_up_fds: set[int] = set()
        self._send: Callable[[int, bytes], object] = self._epoll_loop.send
        self.name = "native transport" + (" with io_submit" if combining and self._epoll_loop.combine_sends() else "")
        loop.add_reader(self._epoll_loop.fileno(), self._epoll_loop.run)

    def add(self, fd: int, watcher: Watcher, plain: bool) -> None:
        self._epoll_loop.add(fd, watcher, plain)

    def watch(self, fd: int, watcher: Watcher, events: int) -> None:
        self._epoll_loop.watch(fd, events)

    def remove(self, fd: int) -> None:
        self._epoll_loop.remove(fd)

    def send(self, fd: int, watcher: Watcher, data: bytes) -> None:
        self._send(fd, data)

    def flush(self, fd: int) -> None:
        self._epoll_loop.flush(fd)

    def read_sparingly(self, sparingly: bool) -> None:
        super().read_sparingly(sparingly)
        self._epoll_loop.set_read_size(SMALL_READ_SIZE if sparingly else NATIVE_READ_SIZE)

    def yield_to_loop(self) -> None:
        self._epoll_loop.leave()

    def watch_wake_up(self, fd: int, watching: bool) -> None:
        if watching:
            self._epoll_loop.add(fd, WakeUp(self), False)
            self._epoll_loop.watch(fd, READ)
            self._wake_up_fds.add(fd)
        elif fd in self._wake_up_fds:
            self._wake_up_fds.remove(fd)
            self._epoll_loop.remove(fd)


def transport_name(transport: str) -> str:
    """The name of the poller that this value of the `transport` setting gives on this machine."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return _make(loop, transport).name


def _make(loop: asyncio.AbstractEventLoop, transport: str) -> Poller:
    return NativePoller(loop, transport == "auto") if HAS_EPOLL_LOOP and transport != "uvloop" else Poller(loop)


_pollers: Final[dict[asyncio.AbstractEventLoop, Poller]] = {}


def poller_of(loop: asyncio.AbstractEventLoop, transport: str = "epoll") -> Poller:
    """The loop's poller. The first call makes it, by `transport`, which has the values of that setting."""
    if loop not in _pollers:
        _pollers[loop] = _make(loop, transport)
    return _pollers[loop]


def yield_to_loop(loop: asyncio.AbstractEventLoop) -> None:
    if loop in _pollers:
        _pollers[loop].yield_to_loop()


def watch_listener(loop: asyncio.AbstractEventLoop, fd: int, callback: Callable[[], None] | None) -> None:
    """Watch a socket by which clients arrive, so that they need not wait for the relay to pause. None stops that."""
    if callback is None:
        loop.remove_reader(fd)
    else:
        loop.add_reader(fd, callback)
    if loop in _pollers:
        _pollers[loop].watch_wake_up(fd, callback is not None)


def _on_data(watcher: Watcher, data: bytes) -> None:
    CLOCK.freeze()
    try:
        watcher.take(data)
    except Exception:
        _abort_after_error(watcher)
    CLOCK.unfreeze()


def _on_ready(watcher: Watcher, events: int) -> None:
    CLOCK.freeze()
    try:
        watcher.ready(events)
    except Exception:
        _abort_after_error(watcher)
    CLOCK.unfreeze()


def _on_unsent(watcher: Watcher, data: bytes) -> None:
    try:
        watcher.transmit(data)
    except Exception:
        _abort_after_error(watcher)


def _abort_after_error(watcher: Watcher) -> None:
    log.exception("closing a connection after an internal error")
    watcher.abort()
