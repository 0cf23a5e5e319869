"""One settling of the ledger: who gets a permit, and who gives one up.

As within one process, room moves only to even out shares, to use what has lain idle, or to feed
a pool that is getting nothing.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Final

from pgweir.limits.cap import UNWANTED_AFTER
from pgweir.limits.messages import CapKey, Demand, Grant
from pgweir.pool.connector import UNLIMITED
from pgweir.pool.pool import STARVED_AFTER

POOL: Final = "pool_size"
FRESH: Final = 0.2  # seconds for which a claim's idle connections are believed
INSIST_AFTER: Final = 0.3  # then every holder is asked, since the chosen one's transactions may be long


@dataclass(eq=False)
class PoolShare:
    demand: Demand
    heard_at: float
    held: int = 0
    told: Grant | None = None
    # The rest is worked out anew in each settling.
    limits: dict[CapKey, int] = field(default_factory=dict)
    granted: int = 0
    size: int = 0  # once what has been planned is done
    idle: list[float] = field(default_factory=list)  # seconds for each, the longest last
    keep: int = UNLIMITED
    for_waiter_since: float = -math.inf

    @property
    def staying(self) -> int:
        return self.held - self.demand.closing

    @property
    def lacking(self) -> int:
        return self.demand.target - self.staying

    @property
    def busy(self) -> int:
        return self.staying - sum(self.heard_at - since >= UNWANTED_AFTER for since in self.demand.idle_since)

    def unserved_for(self, now: float) -> float:
        return now - max(self.demand.waiting_since, self.demand.served_at)


class Rebalance:
    def __init__(self, shares: list[PoolShare], limits_of: Callable[[Demand], dict[CapKey, int]], now: float) -> None:
        self.shares = shares
        self.under: defaultdict[CapKey, list[PoolShare]] = defaultdict(list)
        self.held: Counter[CapKey] = Counter()
        self._planned: Counter[CapKey] = Counter()
        self._hopeless: set[tuple[Hashable, ...]] = set()  # so that many alike do not each search in vain
        self._now = now
        for each in shares:
            each.limits = limits_of(each.demand)
            each.granted, each.size, each.keep, each.for_waiter_since = 0, each.staying, UNLIMITED, -math.inf
            each.idle = [now - since for since in reversed(each.demand.idle_since) if now - each.heard_at <= FRESH]
            for cap in each.limits:
                self.under[cap].append(each)
                self.held[cap] += each.held
                self._planned[cap] += each.size

    def grant(self) -> list[PoolShare]:
        """Returns those who want more, the most deserving first."""
        queue = [(self._rank(each), index) for index, each in enumerate(self.shares) if each.lacking > 0]
        heapq.heapify(queue)
        denied = []
        while queue:
            share = self.shares[index := heapq.heappop(queue)[1]]
            if self._full(share, self.held):
                denied.append(share)
                continue
            self._give(share)
            if share.lacking > 0:
                heapq.heappush(queue, (self._rank(share), index))
        return denied

    def top_up(self) -> None:
        for each in self.shares:
            pool = CapKey(POOL, each.demand.pool)
            while (
                each.demand.tops_up and self.held[pool] < each.demand.sizes.min_size and not self._full(each, self.held)
            ):
                self._give(each)

    def overdrawn(self) -> list[CapKey]:
        return [cap for cap in self.under if self._excess(cap) > 0]

    def shrink(self, cap: CapKey, insist: bool) -> None:
        while self._excess(cap) > 0:
            donor = max(self.under[cap], key=_readiness)
            if not donor.idle and insist:
                for each in self.under[cap]:
                    each.keep = min(each.keep, max(each.size - self._excess(cap), 0))
                return
            self._recall(donor)

    def find_room(self, share: PoolShare) -> None:
        unserved = self._unserved_for(share)
        for attempt in range(share.lacking):
            full, starving = self._full(share, self._planned), unserved >= STARVED_AFTER and not attempt
            if (case := (*full, share.size, starving, unserved >= INSIST_AFTER)) in self._hopeless:
                return
            if full and not self._recall_for(share, full, starving):
                self._hopeless.add(case)
                return
            self._change(share, 1)

    def terms(self) -> dict[PoolShare, Grant]:
        grant = {}
        for cap, siblings in self.under.items():
            if cap.setting != POOL:
                continue
            sizes = max(siblings, key=lambda each: each.heard_at).demand.sizes
            kept, least = _divide(sizes.pool_size, siblings), _divide(sizes.min_size, siblings)
            for each in siblings:
                full, denied = self._full(each, self.held), each.lacking > 0
                others = [other.demand.holders for other in siblings if other is not each and other.demand.holders]
                grant[each] = Grant(
                    *(each.granted, each.keep, each.for_waiter_since, kept[each], least[each]),
                    *(self.held[cap] - each.held, bool(full), denied),
                    tuple((cap.setting, each.limits[cap]) for cap in full if denied and cap in each.demand.limits),
                    ", ".join(others) if denied else "",
                )
        return grant

    def _recall_for(self, share: PoolShare, full: list[CapKey], starving: bool) -> bool:
        """Whether room will come of it."""
        others = [each for each in self.under[full[0]] if each is not share and each.size]
        donors = [each for each in others if all(cap in each.limits for cap in full)]
        ready = max(donors or others, key=_readiness, default=None)
        if ready is not None and ready.idle:
            deserved = not share.size or starving or ready.size > share.size + 1
            if ready.idle[-1] >= UNWANTED_AFTER or (donors and deserved):
                self._recall(ready)
                return bool(donors)
        largest = max(donors, key=lambda each: each.size, default=None)
        insist = starving and self._unserved_for(share) >= INSIST_AFTER
        for each in donors if insist else []:
            if each.keep == UNLIMITED:
                each.keep, each.for_waiter_since = each.size - 1, share.demand.waiting_since
        if largest is not None and largest.size > share.size + 1:
            self._recall(largest)
            return True
        if largest is not None and starving and not insist:
            self._recall(largest, share.demand.waiting_since if largest.keep == UNLIMITED else -math.inf)
            return True
        return False

    def _recall(self, donor: PoolShare, for_waiter_since: float = -math.inf) -> None:
        self._change(donor, -1)
        donor.keep, donor.for_waiter_since = min(donor.keep, donor.size), for_waiter_since
        del donor.idle[-1:]

    def _give(self, share: PoolShare) -> None:
        share.held += 1
        share.granted += 1
        self.held.update(share.limits.keys())
        self._change(share, 1)

    def _change(self, share: PoolShare, by: int) -> None:
        share.size += by
        for cap in share.limits:
            self._planned[cap] += by

    def _excess(self, cap: CapKey) -> int:
        return self._planned[cap] - max(self.under[cap], key=lambda each: each.heard_at).limits[cap]

    def _full(self, share: PoolShare, counts: Counter[CapKey]) -> list[CapKey]:
        sizes, pool = share.demand.sizes, CapKey(POOL, share.demand.pool)
        too_early = counts[pool] == sizes.pool_size and self._now - share.demand.waiting_since < sizes.overflow_delay
        delayed = too_early and sizes.overflow_delay > 0
        return [cap for cap, limit in share.limits.items() if counts[cap] >= limit or (delayed and cap == pool)]

    def _unserved_for(self, share: PoolShare) -> float:
        """A claim that is old may be of a wait that has ended."""
        return -math.inf if share.granted else share.unserved_for(share.heard_at)

    def _rank(self, share: PoolShare) -> tuple[float, int, float]:
        since = share.demand.waiting_since
        return since if self._unserved_for(share) >= STARVED_AFTER else math.inf, share.size, since


def _readiness(share: PoolShare) -> tuple[float, int]:
    return share.idle[-1] if share.idle and share.size else -1, share.size


def _divide(whole: int, shares: Iterable[PoolShare]) -> dict[PoolShare, int]:
    """Among the connections in use first, so that the idle ones are the surplus."""
    parts = dict.fromkeys(shares, 0)
    for in_use in (True, False):
        for each in parts:
            more = max(min((each.busy if in_use else each.staying) - parts[each], whole), 0)
            parts[each] += more
            whole -= more
    return parts
