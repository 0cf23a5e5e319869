"""Trying settings on a real server."""

import asyncio
from typing import cast

from pgweir.pool.pool import Pool
from pgweir.pool.queue import Ticket
from pgweir.pool.slot import Slot
from pgweir.server.connection import ServerConnection
from pgweir.server.errand import Errand
from pgweir.session.settings import Reported, Settings


class Trial(Ticket):
    """Tries settings on a connection and gives it back. Nobody need be awaiting it for that to happen."""

    def __init__(self, flavor: bytes, settings: Settings) -> None:
        super().__init__(flavor, settings)
        self._settings = settings
        self._outcome: asyncio.Future[Reported | Exception] = asyncio.get_running_loop().create_future()
        self.reached_server = False

    async def run(self, pool: Pool) -> Reported:
        pool.enqueue(self)
        outcome = await asyncio.shield(self._outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def granted(self, slot: Slot) -> None:
        server = cast(ServerConnection, slot.connection)
        self.reached_server = True

        def tried(errand: Errand) -> None:
            self._outcome.set_result(errand.failure or server.backend.reported)
            server.release()

        server.switch(self._settings, tried)

    def refused(self, error: Exception) -> None:
        self._outcome.set_result(error)
