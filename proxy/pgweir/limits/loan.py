"""A pool's room, as the instance's ledger lends it. No transaction waits for it while a connection is free."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from typing import Final

from pgweir.config.address import Address
from pgweir.config.values import LARGEST
from pgweir.limits.cap import Cap
from pgweir.limits.messages import BackendId, CapKey, Clerk, Demand, Grant, Sizes, backend_of
from pgweir.limits.permits import PoolPermits
from pgweir.limits.timeout_message import describe_holders
from pgweir.pool.pool import STARVED_AFTER, Pool
from pgweir.pool.slot import Slot, SlotState
from pgweir.server.login import ServerLogin

ANSWER_TIME: Final = 0.25  # for which even a pool_timeout of 0 waits, since another worker may have a connection free
NO_TERMS: Final = Grant()


class Loan(PoolPermits):
    """The budgets give it their limits, and count only this worker's connections."""

    def __init__(self, allocator_client: Clerk, place: Address, name: Hashable, caps: list[Cap], listens: bool) -> None:
        super().__init__(*caps)
        self.asks_start_time = allocator_client.in_fleet
        self._allocator_client = allocator_client
        self._place = place
        self._name = name  # the same in every worker
        self._listens = listens
        self._pool: Pool | None = None
        self._forgotten = False
        self._grant = NO_TERMS
        self._permits = 0
        self._used = 0
        self._returned = 0
        self._backends: dict[Slot, BackendId] = {}
        self._recalled = False
        self._asking = False
        self._has_news = False
        self._tops_up = False
        self._sated_until = 0.0
        self._complained_at = 0.0

    def for_listener(self) -> PoolPermits:
        return Loan(self._allocator_client, self._place, (self._name, self._allocator_client.worker), self.caps, True)

    async def announce(self, slot: Slot, login: ServerLogin) -> bool:
        self._backends[slot] = backend_of(login)
        return await self._allocator_client.announce(self, self._place, login)

    def top_up(self, pool: Pool) -> None:
        if not pool.paused and pool.size + (self._grant.elsewhere if self._used else 0) < pool.limits.min_size:
            self._tops_up = True
            self._tell()

    def in_the_way(self, pool: Pool) -> list[str]:
        grant = self._grant
        return [
            *([f"connections in other workers: {grant.elsewhere}"] if grant.elsewhere else []),
            *(f"{setting} ({limit}) is reached" for setting, limit in grant.reached),
            *([grant.remark] if grant.remark else []),
            *([f"holders in other workers: {grant.holders}"] if grant.holders else []),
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
        return self._grant.full

    def denied(self) -> bool:
        return self._grant.denied

    def acquire(self) -> bool:
        if self._used < self._permits:
            self._count(1)
            return True
        if not self._asking:
            self._asking = True
            self._allocator_client.note(self)
        return False

    def release(self, beneficiary: Pool | None) -> None:
        self._count(-1)
        self._permits -= 1
        self._returned += 1
        self._tell()

    def make_room(self, pool: Pool, now: float) -> bool:
        if now >= self._complained_at + STARVED_AFTER and pool.starving(now):  # a survey could be long in coming
            self._complained_at = now
            self._tell()
        return False

    def claim(self, pool: Pool, slot: Slot, now: float) -> bool:
        first, since = pool.waiters.first, self._grant.for_waiter_since
        self._recalled = pool.staying > self._grant.keep
        spared = (
            first is not None and since > -math.inf and (first.since < since or now - slot.opened_at < STARVED_AFTER)
        )
        if spared or not self._recalled:
            return False
        pool.give_up(slot, None)
        self._tell()
        return True

    # For the clerk

    def apply_grant(self, grant: Grant, now: float) -> None:
        before, self._grant = self._grant, grant
        self._permits += grant.granted
        pool = self._pool
        if grant.granted:
            self._asking = False
            self._tell()
        if pool is None or self._forgotten:
            return
        pool.limits.local_pool_size, pool.limits.local_min_size = grant.pool_size, grant.min_size
        self._give_up_surplus(pool)
        if (grant.pool_size, grant.min_size) != (before.pool_size, before.min_size):
            pool.wake()
        pool.serve()
        if self._used < self._permits:
            pool.top_up()
        if self._used < self._permits and pool.shortfall(now):  # it would ask for them again at once
            self._sated_until = now + STARVED_AFTER / 2

    def take_demand(self, now: float, surveyed: bool) -> Demand | None:
        pool = self._pool
        assert pool is not None
        if surveyed and not self._forgotten:  # terms are sent only when they change, and a connection may be newer
            self._give_up_surplus(pool)
        more = 0 if self._forgotten or now < self._sated_until else pool.shortfall(now)
        self._asking = more > 0
        if not (surveyed or more or self._has_news):
            return None
        self._backends = {slot: each for slot, each in self._backends.items() if slot.state is not SlotState.CLOSED}
        limits, first = pool.limits, pool.waiters.first
        limits.local_pool_size, limits.local_min_size = (
            self._grant.pool_size,
            self._grant.min_size,
        )  # a reload makes new limits
        staying = self._used if self._forgotten else pool.staying
        held_long = any(slot.state is SlotState.ACTIVE and now - slot.since > STARVED_AFTER for slot in pool.slots)
        demand = Demand(
            server=self._place,
            pool=self._name,
            sizes=Sizes(limits.min_size, limits.pool_size, limits.max_size, limits.overflow_delay),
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
            self._grant, self._recalled = NO_TERMS, False
        if self._forgotten and not self._used:
            self._allocator_client.dismiss(self)
        return demand

    def _give_up_surplus(self, pool: Pool) -> None:
        while pool.idle and pool.staying > self._grant.keep:
            pool.give_up(pool.idle[0], None)
            self._tell()
        self._recalled = pool.staying > self._grant.keep

    def _limits(self) -> dict[CapKey, int]:
        limits = {CapKey(each.setting, each.subject): each.limit for each in self.caps if each.limit < LARGEST}
        if self._listens:  # they never give their room back, so they may not have all of it
            limits |= {CapKey("listeners", cap): limit - self.server.reserved - 1 for cap, limit in limits.items()}
        if self.server.reserved and self.server.limit < LARGEST:
            limits[CapKey(f"{self.server.setting}, less one for logins", self._place)] = self.server.limit - 1
        return limits

    def _count(self, change: int) -> None:
        self._used += change
        for cap in self.caps:
            cap.used += change

    def _tell(self) -> None:
        self._has_news = True
        self._allocator_client.note(self)
