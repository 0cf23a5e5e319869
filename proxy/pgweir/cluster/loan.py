"""A pool's room, as the instance's ledger lends it. No transaction waits for it while a connection is free."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from typing import Final

from pgweir.cluster.allowance import Allowance
from pgweir.cluster.budget import Budget
from pgweir.cluster.claims import Backend, Cap, Claim, Clerk, Sizes, Terms, backend_of
from pgweir.cluster.shortage import describe_holders
from pgweir.config.address import Address
from pgweir.config.values import LARGEST
from pgweir.pool.pool import PATIENCE, Pool
from pgweir.pool.slot import Slot, State
from pgweir.server.login import Login

ANSWER_TIME: Final = 0.25  # for which even a pool_timeout of 0 waits, since another worker may have a connection free
NO_TERMS: Final = Terms()


class Loan(Allowance):
    """The budgets give it their limits, and count only this worker's connections."""

    def __init__(self, clerk: Clerk, place: Address, name: Hashable, budgets: list[Budget], listens: bool) -> None:
        super().__init__(*budgets)
        self.asks_start_time = clerk.in_fleet
        self._clerk = clerk
        self._place = place
        self._name = name  # the same in every worker
        self._listens = listens
        self._pool: Pool | None = None
        self._forgotten = False
        self._terms = NO_TERMS
        self._permits = 0
        self._used = 0
        self._returned = 0
        self._backends: dict[Slot, Backend] = {}
        self._recalled = False
        self._asking = False
        self._has_news = False
        self._tops_up = False
        self._sated_until = 0.0
        self._complained_at = 0.0

    def for_listener(self) -> Allowance:
        return Loan(self._clerk, self._place, (self._name, self._clerk.worker), self.budgets, True)

    async def announce(self, slot: Slot, login: Login) -> bool:
        self._backends[slot] = backend_of(login)
        return await self._clerk.announce(self, self._place, login)

    def top_up(self, pool: Pool) -> None:
        if not pool.paused and pool.size + (self._terms.elsewhere if self._used else 0) < pool.limits.least:
            self._tops_up = True
            self._tell()

    def in_the_way(self, pool: Pool) -> list[str]:
        terms = self._terms
        return [
            *([f"connections in other workers: {terms.elsewhere}"] if terms.elsewhere else []),
            *(f"{setting} ({limit}) is reached" for setting, limit in terms.reached),
            *([terms.remark] if terms.remark else []),
            *([f"holders in other workers: {terms.holders}"] if terms.holders else []),
        ]

    def enrol(self, pool: Pool) -> None:
        super().enrol(pool)
        self._pool = pool

    def forget(self, pool: Pool) -> None:
        super().forget(pool)
        self._forgotten = True
        self._tell()

    # For the pool

    def provisional(self) -> bool:
        first = None if self._pool is None else self._pool.waiters.first
        return first is not None and time.monotonic() - first.since < ANSWER_TIME

    def contended(self) -> bool:
        return self._recalled

    def overdrawn(self) -> bool:
        return False

    def full(self) -> bool:
        return self._terms.full

    def denied(self) -> bool:
        return self._terms.denied

    def take(self) -> bool:
        if self._used < self._permits:
            self._count(1)
            return True
        if not self._asking:
            self._asking = True
            self._clerk.note(self)
        return False

    def give_back(self, heir: Pool | None) -> None:
        self._count(-1)
        self._permits -= 1
        self._returned += 1
        self._tell()

    def make_room(self, pool: Pool, now: float) -> bool:
        if now >= self._complained_at + PATIENCE and pool.starving(now):  # a survey could be long in coming
            self._complained_at = now
            self._tell()
        return False

    def claim(self, pool: Pool, slot: Slot, now: float) -> bool:
        first, since = pool.waiters.first, self._terms.for_waiter_since
        self._recalled = pool.staying > self._terms.keep
        spared = first is not None and since > -math.inf and (first.since < since or now - slot.opened_at < PATIENCE)
        if spared or not self._recalled:
            return False
        pool.give_up(slot, None)
        self._tell()
        return True

    # For the clerk

    def take_terms(self, terms: Terms, now: float) -> None:
        before, self._terms = self._terms, terms
        self._permits += terms.granted
        pool = self._pool
        if terms.granted:
            self._asking = False
            self._tell()
        if pool is None or self._forgotten:
            return
        pool.limits.kept_here, pool.limits.least_here = terms.kept, terms.least
        self._give_up_surplus(pool)
        if (terms.kept, terms.least) != (before.kept, before.least):
            pool.wake()
        pool.serve()
        if self._used < self._permits:
            pool.top_up()
        if self._used < self._permits and pool.unprovided(now):  # it would ask for them again at once
            self._sated_until = now + PATIENCE / 2

    def statement(self, now: float, surveyed: bool) -> Claim | None:
        pool = self._pool
        assert pool is not None
        if surveyed and not self._forgotten:  # terms are sent only when they change, and a connection may be newer
            self._give_up_surplus(pool)
        more = 0 if self._forgotten or now < self._sated_until else pool.unprovided(now)
        self._asking = more > 0
        if not (surveyed or more or self._has_news):
            return None
        self._backends = {slot: each for slot, each in self._backends.items() if slot.state is not State.GONE}
        limits, first = pool.limits, pool.waiters.first
        limits.kept_here, limits.least_here = self._terms.kept, self._terms.least  # a reload makes new limits
        staying = self._used if self._forgotten else pool.staying
        held_long = any(slot.state is State.LENT and now - slot.since > PATIENCE for slot in pool.slots)
        claim = Claim(
            server=self._place,
            pool=self._name,
            sizes=Sizes(limits.least, limits.kept, limits.most, limits.overflow_delay),
            limits=self._limits(),
            provisional=self.server.provisional,
            reserved=self.server.reserved,
            returned=self._returned + self._permits - self._used,
            closing=self._used - staying,
            target=staying + more,
            tops_up=self._tops_up,
            idle_since=() if self._forgotten else tuple([slot.since for slot in pool.idle]),
            waiting_since=math.inf if first is None else first.since,
            served_at=pool.served_at(now),
            starving=pool.starving(now),
            backends=tuple(self._backends.values()),
            listens=self._listens,
            holders=describe_holders(pool, now) if held_long else "",
        )
        self._permits, self._returned, self._tops_up, self._has_news = self._used, 0, False, False
        if not (self._used or more):
            self._terms, self._recalled = NO_TERMS, False
        if self._forgotten and not self._used:
            self._clerk.dismiss(self)
        return claim

    def _give_up_surplus(self, pool: Pool) -> None:
        while pool.idle and pool.staying > self._terms.keep:
            pool.give_up(pool.idle[0], None)
            self._tell()
        self._recalled = pool.staying > self._terms.keep

    def _limits(self) -> dict[Cap, int]:
        limits = {Cap(each.setting, each.subject): each.limit for each in self.budgets if each.limit < LARGEST}
        if self._listens:  # they never give their room back, so they may not have all of it
            limits |= {Cap("listeners", cap): limit - self.server.reserved - 1 for cap, limit in limits.items()}
        if self.server.reserved and self.server.limit < LARGEST:
            limits[Cap(f"{self.server.setting}, less one for logins", self._place)] = self.server.limit - 1
        return limits

    def _count(self, change: int) -> None:
        self._used += change
        for budget in self.budgets:
            budget.used += change

    def _tell(self) -> None:
        self._has_news = True
        self._clerk.note(self)
