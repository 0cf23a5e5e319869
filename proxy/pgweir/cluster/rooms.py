"""Where the connection that checks logins gets its room."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Final

from pgweir.access.desk import Room
from pgweir.cluster.budget import Budget
from pgweir.cluster.claims import Backend, Cap, Claim, Clerk, Sizes, Terms, backend_of
from pgweir.config.address import Address
from pgweir.config.values import LARGEST
from pgweir.server.login import Login

LOOK_AGAIN: Final = 0.02


class KeptRoom(Room):
    """The one connection that a budget keeps from its pools."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    async def enter(self) -> None:
        while not self._budget.reserve_is_free():  # after a reload, the pools may still have to give it up
            await asyncio.sleep(LOOK_AGAIN)

    def leave(self) -> None:
        """It stays kept."""

    def set_aside(self) -> Callable[[], None] | None:
        def ended() -> None:
            self._budget.free()
            self._budget.share_out()

        return ended if self._budget.take() else None

    async def announce(self, login: Login) -> bool:
        return True


class LentRoom(Room):
    """The ledger keeps one for all workers, and lends more while the pools do not want them."""

    def __init__(self, clerk: Clerk, place: Address, budget: Budget) -> None:
        self.asks_start_time = clerk.in_fleet
        self._clerk = clerk
        self._place = place
        self._budget = budget
        self._used = self._returned = 0
        self._waiting: asyncio.Future[None] | None = None
        self._since = 0.0
        self._backend: Backend | None = None

    async def enter(self) -> None:
        waiting = self._waiting = asyncio.get_running_loop().create_future()
        self._since = time.monotonic()
        self._clerk.note(self)
        try:
            await waiting
        except asyncio.CancelledError:
            if not waiting.cancelled():
                self.leave()
            raise
        finally:
            self._waiting = None

    def leave(self) -> None:
        self._backend = None
        self._give_back()

    def set_aside(self) -> Callable[[], None]:
        return self._give_back

    async def announce(self, login: Login) -> bool:
        self._backend = backend_of(login)
        return await self._clerk.announce(self, self._place, login)

    def take_terms(self, terms: Terms, now: float) -> None:
        entering = 0
        if terms.granted and self._waiting is not None and not self._waiting.done():
            self._waiting.set_result(None)
            entering = 1
        self._used += entering
        self._returned += terms.granted - entering
        if terms.granted:
            self._clerk.note(self)
        if self._used > terms.keep:
            self.recall()

    def statement(self, now: float, surveyed: bool) -> Claim:
        waiting, budget = self._waiting is not None and not self._waiting.done(), self._budget
        returned, self._returned = self._returned, 0
        return Claim(
            server=self._place,
            pool=None,
            sizes=Sizes(),
            limits={Cap(budget.setting, budget.subject): budget.limit} if budget.limit < LARGEST else {},
            provisional=budget.provisional,
            returned=returned,
            target=self._used + waiting,
            idle_since=(self.idle_since,) if self._backend is not None and self.idle_since < math.inf else (),
            waiting_since=self._since if waiting else math.inf,
            backends=(self._backend,) if self._backend is not None else (),
        )

    def _give_back(self) -> None:
        self._used -= 1
        self._returned += 1
        self._clerk.note(self)
