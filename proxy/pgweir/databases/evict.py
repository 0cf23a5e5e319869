"""Closing the connections that would keep a client from dropping, renaming, moving or copying a database.

PostgreSQL gives other sessions five seconds to leave, so the statement is not held back. A pool that has other
clients is left alone: connected directly, they would be in the way too.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Final, NamedTuple

from pgweir.config.address import Address
from pgweir.databases.group import PoolGroup
from pgweir.databases.registry import PoolRegistry
from pgweir.pool.slot import CloseReason, SlotState
from pgweir.protocol.pending import NOTHING, PendingRequests

EVICT_FOR: Final = 5.0
POLL_INTERVAL: Final = 0.05  # by the first look, a statement that lacks the privilege has usually failed
MAX_REQUESTS: Final = 100  # at a time; a statement past them fails as it would with other sessions

Servers = frozenset[Address]


class EvictRequest(NamedTuple):
    """A statement that needs a database free of sessions, and the time at which to stop evicting for it."""

    pending: PendingRequests
    until: float


class IdleEvictor:
    """Closes idle server connections to a database while a statement such as DROP DATABASE waits for them."""

    def __init__(self, pool_registry: PoolRegistry, tell_workers: Callable[[Servers, bytes], None]) -> None:
        self._tell_workers = tell_workers
        self._pool_registry = pool_registry
        self._requests: dict[tuple[PoolGroup, bytes], EvictRequest] = {}

    def evict(self, requester: PoolGroup, database: bytes, pending: PendingRequests) -> None:
        """Keep evicting until `pending` is answered, since a client that has just left may not be cleaned up yet."""
        if len(self._requests) >= MAX_REQUESTS:
            return
        if not self._requests:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self._poll)
        self._requests[requester, database] = EvictRequest(pending, time.monotonic() + EVICT_FOR)

    def _poll(self) -> None:
        now = time.monotonic()
        self._requests = {
            key: request
            for key, request in self._requests.items()
            if request.pending.kind != NOTHING and now < request.until
        }
        if self._requests:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self._poll)
        for requester, database in list(self._requests):
            servers = frozenset(requester.auth.dialers)
            self.close_idle(servers, database, requester)
            self._tell_workers(servers, database)

    def close_idle(self, servers: Servers, database: bytes, requester: PoolGroup | None = None) -> None:
        for group in self._pool_registry.in_use():
            in_the_way = group.params.database == database and not servers.isdisjoint(group.auth.dialers)
            if in_the_way and group.references == (1 if group is requester else 0):
                _close_idle(group)


def _close_idle(group: PoolGroup) -> None:
    for connector in group.connectors:
        idle = [slot for slot in connector.pool.slots if slot.state is SlotState.IDLE]
        connector.pool.retire(idle, CloseReason.POOL_UNUSED)
