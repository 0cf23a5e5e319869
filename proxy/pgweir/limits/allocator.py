"""Lending one set of caps among workers. It does no I/O, and is told the time.

Each server connection needs a permit, and returns it once it has closed. `rebalance` grants what
there is room for, and for those who still want more it tells others how many they may keep.
"""

from collections import Counter

from pgweir.config.address import Address
from pgweir.limits.messages import CapKey, Demand, Grant
from pgweir.limits.rebalance import INSIST_AFTER, POOL, PoolShare, Rebalance
from pgweir.pool.connector import UNLIMITED

Key = tuple[int, int]  # a worker, and its number for the pool


class ExternalLimits:
    """Limits beyond the instance's own. This one has none."""

    def limits(self, demand: Demand) -> dict[CapKey, int]:
        return {}

    def may_grant(self, now: float) -> bool:
        return True

    def remark(self, demand: Demand) -> str:
        return ""

    def on_rebalanced(self, now: float) -> None:
        """The ledger has been settled."""

    async def still_running(self, demands: list[Demand]) -> set[int]:
        """Which of their backends are known to be."""
        return set()

    async def announce(self, server: Address, start_time: int, pid: int) -> bool:
        return True


class Allocator:
    def __init__(self) -> None:
        self.shares: dict[Key, PoolShare] = {}
        self.external = ExternalLimits()
        self.unsettled = False  # it needs fresh claims often
        self.watchful = False  # it needs them now and then
        self._limits: dict[CapKey, int] = {}
        self._learnt: set[CapKey] = set()
        self._overdrawn_since: dict[CapKey, float] = {}

    def update(self, key: Key, demand: Demand, now: float) -> None:
        share = self.shares.get(key)
        before = {} if share is None else share.demand.limits
        for cap, limit in demand.limits.items():
            if share is not None and demand.provisional and not share.demand.provisional and cap in self._learnt:
                self._limits[cap] += 1  # the cap has become auto, and a new connection must ask the server
            elif before.get(cap) != limit and not (demand.provisional and cap in self._learnt):
                self._limits[cap] = limit
            if not demand.provisional and isinstance(cap.subject, Address):
                self._learnt.add(cap)
        share = self.shares.setdefault(key, PoolShare(demand, now))
        share.demand, share.heard_at = demand, now
        share.held -= demand.returned

    def of_worker(self, worker: int) -> list[PoolShare]:
        return [share for (owner, _), share in self.shares.items() if owner == worker]

    def mark_dead(self, worker: int) -> None:
        """It has died. Its connections count until it is forgotten."""
        for share in self.of_worker(worker):
            share.demand = share.demand._replace(closing=share.held, target=0, idle_since=(), tops_up=False)

    def forget(self, worker: int, running: set[int]) -> None:
        """All of a dead worker's connections but for those of these backends."""
        for share in self.of_worker(worker):
            left = tuple(backend for backend in share.demand.backends if backend.pid in running)
            share.held, share.demand = len(left), share.demand._replace(closing=len(left), backends=left)

    def rebalance(self, now: float) -> dict[Key, Grant]:
        """Returns the terms that have changed."""
        self.shares = {
            key: each for key, each in self.shares.items() if each.held or each.demand.target or each.demand.tops_up
        }
        plan = Rebalance(list(self.shares.values()), self._limits_of, now)
        self._limits = {cap: limit for cap, limit in self._limits.items() if cap in plan.under or cap in self._learnt}
        may_grant = self.external.may_grant(now)
        denied = plan.grant() if may_grant else [each for each in plan.shares if each.lacking > 0]
        if may_grant and not denied:
            plan.top_up()
        self._overdrawn_since = {cap: self._overdrawn_since.get(cap, now) for cap in plan.overdrawn()}
        for cap, since in self._overdrawn_since.items():
            plan.shrink(cap, now - since >= INSIST_AFTER)
        for share in denied if may_grant else []:
            plan.find_room(share)
        in_need = any(not each.held or each.demand.starving for each in denied)
        self.unsettled = in_need or any(each.keep < UNLIMITED for each in plan.shares)
        overflowing = any(
            plan.held[CapKey(POOL, each.demand.pool)] > each.demand.sizes.pool_size for each in plan.shares
        )
        self.watchful = overflowing or bool(denied)
        self.external.on_rebalanced(now)
        grant, changed = plan.terms(), {}
        grant |= {each: grant[each]._replace(remark=self.external.remark(each.demand)) for each in denied}
        for key, share in self.shares.items():
            share.demand = share.demand._replace(tops_up=False) if share.demand.tops_up else share.demand
            if grant[share] != share.told:
                changed[key], share.told = grant[share], grant[share]._replace(granted=0)
        return changed

    def wishes(self) -> dict[PoolShare, tuple[int, int]]:
        """What each would have but for the limits outside: what it needs, and what it would keep."""
        room = Counter(self._limits)
        for share in self.shares.values():
            room.setdefault(CapKey(POOL, share.demand.pool), share.demand.sizes.max_size)
            room.subtract(dict.fromkeys([CapKey(POOL, share.demand.pool), *share.demand.limits], share.staying))
        wishes = {}
        for share in self.shares.values():
            demand, pool = share.demand, CapKey(POOL, share.demand.pool)
            missing = demand.sizes.min_size - (demand.sizes.max_size - room[pool]) if demand.tops_up else 0
            more = max(min(max(share.lacking, missing), *(room[cap] for cap in (pool, *demand.limits))), 0)
            room.subtract(dict.fromkeys([pool, *demand.limits], more))
            wishes[share] = (share.busy + min(more, max(share.lacking, 0)), share.staying + more)
        return wishes

    def _limits_of(self, demand: Demand) -> dict[CapKey, int]:
        inner = {cap: self._limits.setdefault(cap, limit) for cap, limit in demand.limits.items()}
        return {CapKey(POOL, demand.pool): demand.sizes.max_size} | inner | self.external.limits(demand)
