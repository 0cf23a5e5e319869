"""The limits on clients, counted once for the whole instance."""

import time
from typing import Any, Final

from pgweir.client.info import ClientSlot
from pgweir.config.model import Config
from pgweir.databases.group import Key
from pgweir.databases.registry import too_many_pools
from pgweir.login.failures import NO_PARENT
from pgweir.login.sockets import MaxClients
from pgweir.wire.errors import TOO_MANY_CONNECTIONS, PgError

STALE_AFTER: Final = 10.0  # seconds; the worker is about to give up on its request, and would never release the slot


class ClientLimits:
    """Enforces max_client_connections, max_user_clients, max_database_clients and max_pools.

    It lives in the instance's first process. A login calls it directly there, or over the RPC channel from a worker.
    """

    def __init__(self, config: Config) -> None:
        self.of_worker: dict[int, int] = {}  # without the console's clients
        self._of_user: dict[bytes, int] = {}
        self._of_database: dict[bytes, int] = {}
        self._of_pool: dict[Key, int] = {}
        self._slots: dict[tuple[int, ClientSlot], int] = {}  # by worker, in case it dies
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config, self._max_clients = config, MaxClients(config)

    def acquire(self, worker: int, slot: ClientSlot, asked_at: float) -> None:
        """Raises PgError if a limit is reached."""
        if time.monotonic() - asked_at > STALE_AFTER:
            raise NO_PARENT.copy()
        user, database = slot.user, slot.database
        if slot.pool is not None:
            self._max_clients.check(sum(self.of_worker.values()))
            if slot.pool not in self._of_pool and len(self._of_pool) >= slot.max_pools:
                raise too_many_pools(self._config)
        if not slot.exempt and 0 < (limit := slot.max_for_database) <= self._of_database.get(database, 0):
            raise _too_many(b'database "%b" (max_database_clients is %d)' % (database, limit), "db")
        limit = self._config.limit_of(user, "max_user_clients")
        if not slot.exempt and 0 < limit <= self._of_user.get(user, 0):
            raise _too_many(b'role "%b" (max_user_clients is %d)' % (user, limit), "user")
        self._count(worker, slot, 1)

    def release(self, worker: int, slot: ClientSlot) -> None:
        self._count(worker, slot, -1)

    def forget(self, worker: int) -> None:
        """Free the slots of a worker that has died."""
        for (owner, slot), count in list(self._slots.items()):
            if owner == worker:
                self._count(worker, slot, -count)

    def _count(self, worker: int, slot: ClientSlot, change: int) -> None:
        _add(self._slots, (worker, slot), change)
        _add(self._of_user, slot.user, change)
        _add(self._of_database, slot.database, change)
        if slot.pool is not None:
            _add(self.of_worker, worker, change)
            _add(self._of_pool, slot.pool, change)


def _add(counts: dict[Any, int], key: object, change: int) -> None:
    count = counts.pop(key, 0) + change
    if count != 0:
        counts[key] = count


def _too_many(whose: bytes, kind: str) -> PgError:
    error = PgError(TOO_MANY_CONNECTIONS, b"pgweir: too many connections for " + whose)
    return error.or_for_pgbouncer(f"client connections exceeded (max_{kind}_client_connections)")
