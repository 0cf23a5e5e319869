"""Learning which sockets are ready."""

import asyncio
import logging
import select
import sys
from collections.abc import Callable
from functools import cache
from typing import Final

from mypy_extensions import trait

log: Final = logging.getLogger("pgweir")

# epoll's own values, so that its events need no translation.
READ: Final = 1
WRITE: Final = 4
BATCH: Final = 256


@trait
class Watcher:
    def ready(self, events: int) -> None:
        """Any bit but READ and WRITE means that the socket has failed or hung up."""
        raise NotImplementedError

    def send_postponed(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        raise NotImplementedError


class Poller:
    """Uses the event loop's own watchers, which work everywhere."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.in_batch = False
        self.postponed: list[Watcher] = []  # each sends when the batch ends
        self.lingering = 0  # links that are closing, and whose last words have not arrived

    def watch(self, fd: int, watcher: Watcher, before: int, events: int) -> None:
        self.loop.remove_reader(fd)
        self.loop.remove_writer(fd)
        if events & READ:
            self.loop.add_reader(fd, _notify, watcher, READ)
        if events & WRITE:
            self.loop.add_writer(fd, _notify, watcher, WRITE)


class Epoll(Poller):
    """One epoll set inside the event loop, which then makes one call for a whole batch of sockets."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._epoll = select.epoll()
        self._poll: Callable[[int, int], list[tuple[int, int]]] = self._epoll.poll
        self._watchers: list[Watcher | None] = []
        loop.add_reader(self._epoll.fileno(), self._dispatch)

    def watch(self, fd: int, watcher: Watcher, before: int, events: int) -> None:
        while len(self._watchers) <= fd:
            self._watchers.append(None)
        self._watchers[fd] = watcher if events else None
        if not before:
            self._epoll.register(fd, events)
        elif events:
            self._epoll.modify(fd, events)
        else:
            self._epoll.unregister(fd)

    def _dispatch(self) -> None:
        watchers = self._watchers
        batch = self._poll(0, BATCH)
        # A send runs so much kernel code that it empties the CPU's caches, so sends are made together.
        self.in_batch = True
        for fd, events in batch:
            watcher = watchers[fd]
            if watcher is not None:
                _notify(watcher, events)
        self.in_batch = False
        for sender in self.postponed:
            sender.send_postponed()
        self.postponed.clear()


def _notify(watcher: Watcher, events: int) -> None:
    try:
        watcher.ready(events)
    except Exception:
        log.exception("closing a connection after an internal error")
        watcher.abort()


@cache
def poller_of(loop: asyncio.AbstractEventLoop) -> Poller:
    return Epoll(loop) if sys.platform == "linux" else Poller(loop)
