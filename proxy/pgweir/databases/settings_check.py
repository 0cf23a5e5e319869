"""Validating settings by applying them on a real server."""

import asyncio
from collections.abc import Callable
from typing import Final

from pgweir.pool.pool import MovableWaiter, Pool
from pgweir.pool.slot import Slot
from pgweir.server.connection import server_of
from pgweir.server.internal_query import InternalQuery
from pgweir.session.settings import PLAIN_TRANSACTION, Reported, Settings
from pgweir.wire.errors import NO_PRIVILEGE, own_error

# Finds settings that need a privilege. After a RESET under a lesser role, their start-up values could not be set again.
PRIVILEGED: Final = (
    PLAIN_TRANSACTION + b"SELECT FROM pg_catalog.pg_settings WHERE source = 'session' AND context <> 'user'"
)
NOT_FOR_EVERY_ROLE: Final = own_error(NO_PRIVILEGE, "a setting needs a privilege")


class SettingsCheck(MovableWaiter):
    """A waiter that applies settings on a pooled connection and releases it, even if nobody awaits the result."""

    def __init__(
        self, startup_key: bytes, settings: Settings, check_privilege: bool, choose_pool: Callable[[], Pool]
    ) -> None:
        super().__init__(startup_key, settings)
        self._choose_pool = choose_pool
        self._pool = choose_pool()
        self._settings = settings
        self._check_privilege = check_privilege
        self._outcome: asyncio.Future[Reported | Exception] = asyncio.get_running_loop().create_future()
        self.reached_server = False

    def is_login(self) -> bool:
        return True

    def redirect(self) -> Pool:
        self._pool = self._choose_pool()
        return self._pool

    def withdraw(self) -> None:
        self._pool.withdraw(self)

    async def run(self) -> Reported:
        self._pool.enqueue(self)
        outcome = await asyncio.shield(self._outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def granted(self, slot: Slot) -> None:
        server = server_of(slot)
        self.reached_server = True

        def finish(internal_query: InternalQuery) -> None:
            self._outcome.set_result(
                internal_query.failure or (NOT_FOR_EVERY_ROLE if internal_query.rows else server.backend.reported)
            )
            server.release()

        def tried(internal_query: InternalQuery) -> None:
            if internal_query.failure is None and self._check_privilege:
                server.run(PRIVILEGED, finish)
            else:
                internal_query.rows.clear()
                finish(internal_query)

        server.switch(self._settings, tried)

    def refused(self, error: Exception) -> None:
        self._outcome.set_result(error)
