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

from pgweir.cluster.budget import UNWANTED_AFTER
from pgweir.cluster.claims import Cap, Claim, Terms
from pgweir.pool.pool import PATIENCE
from pgweir.pool.ports import UNLIMITED

POOL: Final = "pool_size"
FRESH: Final = 0.2  # seconds for which a claim's idle connections are believed
INSIST_AFTER: Final = 0.3  # then every holder is asked, since the chosen one's transactions may be long


@dataclass(eq=False)
class Account:
    claim: Claim
    heard_at: float
    held: int = 0
    told: Terms | None = None
    # The rest is worked out anew in each settling.
    limits: dict[Cap, int] = field(default_factory=dict)
    granted: int = 0
    size: int = 0  # once what has been planned is done
    idle: list[float] = field(default_factory=list)  # seconds for each, the longest last
    keep: int = UNLIMITED
    for_waiter_since: float = -math.inf

    @property
    def staying(self) -> int:
        return self.held - self.claim.closing

    @property
    def lacking(self) -> int:
        return self.claim.target - self.staying

    @property
    def busy(self) -> int:
        return self.staying - sum(self.heard_at - since >= UNWANTED_AFTER for since in self.claim.idle_since)

    def unserved_for(self, now: float) -> float:
        return now - max(self.claim.waiting_since, self.claim.served_at)


class Plan:
    def __init__(self, accounts: list[Account], limits_of: Callable[[Claim], dict[Cap, int]], now: float) -> None:
        self.accounts = accounts
        self.under: defaultdict[Cap, list[Account]] = defaultdict(list)
        self.held: Counter[Cap] = Counter()
        self._planned: Counter[Cap] = Counter()
        self._hopeless: set[tuple[Hashable, ...]] = set()  # so that many alike do not each search in vain
        self._now = now
        for each in accounts:
            each.limits = limits_of(each.claim)
            each.granted, each.size, each.keep, each.for_waiter_since = 0, each.staying, UNLIMITED, -math.inf
            each.idle = [now - since for since in reversed(each.claim.idle_since) if now - each.heard_at <= FRESH]
            for cap in each.limits:
                self.under[cap].append(each)
                self.held[cap] += each.held
                self._planned[cap] += each.size

    def grant(self) -> list[Account]:
        """Returns those who want more, the most deserving first."""
        queue = [(self._rank(each), index) for index, each in enumerate(self.accounts) if each.lacking > 0]
        heapq.heapify(queue)
        denied = []
        while queue:
            account = self.accounts[index := heapq.heappop(queue)[1]]
            if self._full(account, self.held):
                denied.append(account)
                continue
            self._give(account)
            if account.lacking > 0:
                heapq.heappush(queue, (self._rank(account), index))
        return denied

    def top_up(self) -> None:
        for each in self.accounts:
            pool = Cap(POOL, each.claim.pool)
            while each.claim.tops_up and self.held[pool] < each.claim.sizes.least and not self._full(each, self.held):
                self._give(each)

    def overdrawn(self) -> list[Cap]:
        return [cap for cap in self.under if self._excess(cap) > 0]

    def shrink(self, cap: Cap, insist: bool) -> None:
        while self._excess(cap) > 0:
            donor = max(self.under[cap], key=_readiness)
            if not donor.idle and insist:
                for each in self.under[cap]:
                    each.keep = min(each.keep, max(each.size - self._excess(cap), 0))
                return
            self._recall(donor)

    def find_room(self, account: Account) -> None:
        unserved = self._unserved_for(account)
        for attempt in range(account.lacking):
            full, starving = self._full(account, self._planned), unserved >= PATIENCE and not attempt
            if (case := (*full, account.size, starving, unserved >= INSIST_AFTER)) in self._hopeless:
                return
            if full and not self._recall_for(account, full, starving):
                self._hopeless.add(case)
                return
            self._change(account, 1)

    def terms(self) -> dict[Account, Terms]:
        terms = {}
        for cap, siblings in self.under.items():
            if cap.setting != POOL:
                continue
            sizes = max(siblings, key=lambda each: each.heard_at).claim.sizes
            kept, least = _divide(sizes.kept, siblings), _divide(sizes.least, siblings)
            for each in siblings:
                full, denied = self._full(each, self.held), each.lacking > 0
                others = [other.claim.holders for other in siblings if other is not each and other.claim.holders]
                terms[each] = Terms(
                    *(each.granted, each.keep, each.for_waiter_since, kept[each], least[each]),
                    *(self.held[cap] - each.held, bool(full), denied),
                    tuple((cap.setting, each.limits[cap]) for cap in full if denied and cap in each.claim.limits),
                    ", ".join(others) if denied else "",
                )
        return terms

    def _recall_for(self, account: Account, full: list[Cap], starving: bool) -> bool:
        """Whether room will come of it."""
        others = [each for each in self.under[full[0]] if each is not account and each.size]
        donors = [each for each in others if all(cap in each.limits for cap in full)]
        ready = max(donors or others, key=_readiness, default=None)
        if ready is not None and ready.idle:
            deserved = not account.size or starving or ready.size > account.size + 1
            if ready.idle[-1] >= UNWANTED_AFTER or (donors and deserved):
                self._recall(ready)
                return bool(donors)
        largest = max(donors, key=lambda each: each.size, default=None)
        insist = starving and self._unserved_for(account) >= INSIST_AFTER
        for each in donors if insist else []:
            if each.keep == UNLIMITED:
                each.keep, each.for_waiter_since = each.size - 1, account.claim.waiting_since
        if largest is not None and largest.size > account.size + 1:
            self._recall(largest)
            return True
        if largest is not None and starving and not insist:
            self._recall(largest, account.claim.waiting_since if largest.keep == UNLIMITED else -math.inf)
            return True
        return False

    def _recall(self, donor: Account, for_waiter_since: float = -math.inf) -> None:
        self._change(donor, -1)
        donor.keep, donor.for_waiter_since = min(donor.keep, donor.size), for_waiter_since
        del donor.idle[-1:]

    def _give(self, account: Account) -> None:
        account.held += 1
        account.granted += 1
        self.held.update(account.limits.keys())
        self._change(account, 1)

    def _change(self, account: Account, by: int) -> None:
        account.size += by
        for cap in account.limits:
            self._planned[cap] += by

    def _excess(self, cap: Cap) -> int:
        return self._planned[cap] - max(self.under[cap], key=lambda each: each.heard_at).limits[cap]

    def _full(self, account: Account, counts: Counter[Cap]) -> list[Cap]:
        sizes, pool = account.claim.sizes, Cap(POOL, account.claim.pool)
        too_early = counts[pool] == sizes.kept and self._now - account.claim.waiting_since < sizes.overflow_delay
        delayed = too_early and sizes.overflow_delay > 0
        return [cap for cap, limit in account.limits.items() if counts[cap] >= limit or (delayed and cap == pool)]

    def _unserved_for(self, account: Account) -> float:
        """A claim that is old may be of a wait that has ended."""
        return -math.inf if account.granted else account.unserved_for(account.heard_at)

    def _rank(self, account: Account) -> tuple[float, int, float]:
        since = account.claim.waiting_since
        return since if self._unserved_for(account) >= PATIENCE else math.inf, account.size, since


def _readiness(account: Account) -> tuple[float, int]:
    return account.idle[-1] if account.idle and account.size else -1, account.size


def _divide(whole: int, accounts: Iterable[Account]) -> dict[Account, int]:
    """Among the connections in use first, so that the idle ones are the surplus."""
    parts = dict.fromkeys(accounts, 0)
    for in_use in (True, False):
        for each in parts:
            more = max(min((each.busy if in_use else each.staying) - parts[each], whole), 0)
            parts[each] += more
            whole -= more
    return parts
