"""Lending one set of caps among workers. It does no I/O, and is told the time.

Each server connection needs a permit, and returns it once it has closed. `settle` grants what
there is room for, and for those who still want more it tells others how many they may keep.
"""

from collections import Counter

from pgweir.cluster.claims import Cap, Claim, Terms
from pgweir.cluster.plan import INSIST_AFTER, POOL, Account, Plan
from pgweir.config.address import Address
from pgweir.pool.ports import UNLIMITED

Key = tuple[int, int]  # a worker, and its number for the pool


class Outside:
    """Limits beyond the instance's own. This one has none."""

    def limits(self, claim: Claim) -> dict[Cap, int]:
        return {}

    def may_grant(self, now: float) -> bool:
        return True

    def remark(self, claim: Claim) -> str:
        return ""

    def follow(self, now: float) -> None:
        """The ledger has been settled."""

    async def still_running(self, claims: list[Claim]) -> set[int]:
        """Which of their backends are known to be."""
        return set()

    async def announce(self, server: Address, start_time: int, pid: int) -> bool:
        return True


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[Key, Account] = {}
        self.outside = Outside()
        self.unsettled = False  # it needs fresh claims often
        self.watchful = False  # it needs them now and then
        self._limits: dict[Cap, int] = {}
        self._learnt: set[Cap] = set()
        self._overdrawn_since: dict[Cap, float] = {}

    def hear(self, key: Key, claim: Claim, now: float) -> None:
        account = self.accounts.get(key)
        before = {} if account is None else account.claim.limits
        for cap, limit in claim.limits.items():
            if account is not None and claim.provisional and not account.claim.provisional and cap in self._learnt:
                self._limits[cap] += 1  # the cap has become auto, and a new connection must ask the server
            elif before.get(cap) != limit and not (claim.provisional and cap in self._learnt):
                self._limits[cap] = limit
            if not claim.provisional and isinstance(cap.subject, Address):
                self._learnt.add(cap)
        account = self.accounts.setdefault(key, Account(claim, now))
        account.claim, account.heard_at = claim, now
        account.held -= claim.returned

    def of_worker(self, worker: int) -> list[Account]:
        return [account for (owner, _), account in self.accounts.items() if owner == worker]

    def silence(self, worker: int) -> None:
        """It has died. Its connections count until it is forgotten."""
        for account in self.of_worker(worker):
            account.claim = account.claim._replace(closing=account.held, target=0, idle_since=(), tops_up=False)

    def forget(self, worker: int, running: set[int]) -> None:
        """All of a dead worker's connections but for those of these backends."""
        for account in self.of_worker(worker):
            left = tuple(backend for backend in account.claim.backends if backend.pid in running)
            account.held, account.claim = len(left), account.claim._replace(closing=len(left), backends=left)

    def settle(self, now: float) -> dict[Key, Terms]:
        """Returns the terms that have changed."""
        self.accounts = {
            key: each for key, each in self.accounts.items() if each.held or each.claim.target or each.claim.tops_up
        }
        plan = Plan(list(self.accounts.values()), self._limits_of, now)
        self._limits = {cap: limit for cap, limit in self._limits.items() if cap in plan.under or cap in self._learnt}
        may_grant = self.outside.may_grant(now)
        denied = plan.grant() if may_grant else [each for each in plan.accounts if each.lacking > 0]
        if may_grant and not denied:
            plan.top_up()
        self._overdrawn_since = {cap: self._overdrawn_since.get(cap, now) for cap in plan.overdrawn()}
        for cap, since in self._overdrawn_since.items():
            plan.shrink(cap, now - since >= INSIST_AFTER)
        for account in denied if may_grant else []:
            plan.find_room(account)
        in_need = any(not each.held or each.claim.starving for each in denied)
        self.unsettled = in_need or any(each.keep < UNLIMITED for each in plan.accounts)
        overflowing = any(plan.held[Cap(POOL, each.claim.pool)] > each.claim.sizes.kept for each in plan.accounts)
        self.watchful = overflowing or bool(denied)
        self.outside.follow(now)
        terms, changed = plan.terms(), {}
        terms |= {each: terms[each]._replace(remark=self.outside.remark(each.claim)) for each in denied}
        for key, account in self.accounts.items():
            account.claim = account.claim._replace(tops_up=False) if account.claim.tops_up else account.claim
            if terms[account] != account.told:
                changed[key], account.told = terms[account], terms[account]._replace(granted=0)
        return changed

    def wishes(self) -> dict[Account, tuple[int, int]]:
        """What each would have but for the limits outside: what it needs, and what it would keep."""
        room = Counter(self._limits)
        for account in self.accounts.values():
            room.setdefault(Cap(POOL, account.claim.pool), account.claim.sizes.most)
            room.subtract(dict.fromkeys([Cap(POOL, account.claim.pool), *account.claim.limits], account.staying))
        wishes = {}
        for account in self.accounts.values():
            claim, pool = account.claim, Cap(POOL, account.claim.pool)
            missing = claim.sizes.least - (claim.sizes.most - room[pool]) if claim.tops_up else 0
            more = max(min(max(account.lacking, missing), *(room[cap] for cap in (pool, *claim.limits))), 0)
            room.subtract(dict.fromkeys([pool, *claim.limits], more))
            wishes[account] = (account.busy + min(more, max(account.lacking, 0)), account.staying + more)
        return wishes

    def _limits_of(self, claim: Claim) -> dict[Cap, int]:
        inner = {cap: self._limits.setdefault(cap, limit) for cap, limit in claim.limits.items()}
        return {Cap(POOL, claim.pool): claim.sizes.most} | inner | self.outside.limits(claim)
