"""A pool's waiters, and their queue."""

from __future__ import annotations

from mypy_extensions import mypyc_attr

from pgweir.pool.slot import Slot


@mypyc_attr(allow_interpreted_subclasses=True)
class Waiter:
    """Anything that acquires connections. Each wait ends in `granted` or `refused`, unless it is withdrawn."""

    def __init__(self, startup_key: bytes, affinity: object) -> None:
        self.startup_key = startup_key
        self.affinity = affinity
        self.waiting = False
        self.since = 0.0
        self.ahead: Waiter | None = None
        self.behind: Waiter | None = None

    def granted(self, slot: Slot) -> None:
        raise NotImplementedError

    def refused(self, error: Exception) -> None:
        raise NotImplementedError


class WaitQueue:
    """A FIFO queue, linked through the waiters so that adding and removing allocate nothing and take constant time."""

    def __init__(self) -> None:
        self.first: Waiter | None = None
        self.last: Waiter | None = None
        self.length = 0

    def append(self, waiter: Waiter) -> None:
        waiter.waiting = True
        waiter.ahead = self.last
        if self.last is None:
            self.first = waiter
        else:
            self.last.behind = waiter
        self.last = waiter
        self.length += 1

    def insert(self, waiter: Waiter) -> None:
        """Put a waiter back ahead of all that came later. That is near the front, where the search begins."""
        behind = self.first
        while behind is not None and behind.since <= waiter.since:
            behind = behind.behind
        if behind is None:
            self.append(waiter)
            return
        waiter.waiting, waiter.ahead, waiter.behind = True, behind.ahead, behind
        if behind.ahead is None:
            self.first = waiter
        else:
            behind.ahead.behind = waiter
        behind.ahead = waiter
        self.length += 1

    def merge(self, waiters: list[Waiter]) -> None:
        """Insert waiters from another queue, keeping the order by how long each has waited."""
        waiting = self.to_list()
        for waiter in waiting:
            self.remove(waiter)
        for waiter in sorted(waiting + waiters, key=lambda each: each.since):
            self.append(waiter)

    def remove(self, waiter: Waiter) -> None:
        ahead, behind = waiter.ahead, waiter.behind
        if ahead is None:
            self.first = behind
        else:
            ahead.behind = behind
        if behind is None:
            self.last = ahead
        else:
            behind.ahead = ahead
        waiter.waiting = False
        waiter.ahead = None
        waiter.behind = None
        self.length -= 1

    def to_list(self) -> list[Waiter]:
        found = []
        waiter = self.first
        while waiter is not None:
            found.append(waiter)
            waiter = waiter.behind
        return found
