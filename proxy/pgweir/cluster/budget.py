"""One cap on the connections of all pools to one server.

Moving room between pools costs a reconnect, so it moves only to even out shares, to use what has
lain idle, or to feed a pool that is getting nothing.
"""

from typing import Final

from pgweir.pool.pool import PATIENCE, Pool, Quota
from pgweir.pool.slot import Slot

UNWANTED_AFTER: Final = 1.0  # seconds idle after which any pool may have a connection's room
AUTO_MARGIN: Final = 3  # left for administrators and monitoring


class Budget(Quota):
    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.automatic = False
        self.limit = 0
        self.used = 0
        self.reserved = 0  # of the limit, for checking logins
        self.pools: list[Pool] = []
        self.listeners: set[object] = set()
        self._wanting: dict[Pool, None] = {}  # in the order in which they get their turn
        self.configure(limit, False)

    def configure(self, limit: int | None, checks_logins: bool) -> None:
        """With no limit given, one more connection is allowed, through which the server's own limit is learnt."""
        self.reserved = int(checks_logins)
        self.provisional = limit is None and (self.provisional or not self.automatic)
        self.automatic = limit is None
        if self.provisional:
            self._set_limit(max(self.limit, self.used + self.reserved + 1))
        else:
            self._set_limit(limit or max(self.limit, 1 + self.reserved))

    def fit_to(self, unreserved: int) -> None:
        self.provisional = False
        self._set_limit(max(unreserved - AUTO_MARGIN, 1 + self.reserved))

    def forget(self, pool: Pool) -> None:
        self.pools.remove(pool)
        self._wanting.pop(pool, None)

    def reserve_for_listener(self, listener: object) -> bool:
        """Shared listeners never give their room back, so they may not have all of it."""
        if len(self.listeners) + self.reserved + 1 >= self.limit:
            return False
        self.listeners.add(listener)
        return True

    def full(self) -> bool:
        return self.used + self.reserved >= self.limit

    def take(self) -> bool:
        if self.full():
            return False
        self.used += 1
        return True

    def give_back(self, heir: Pool | None) -> None:
        self.used -= 1
        self.overdrawn = self.used + self.reserved > self.limit
        if heir is not None:
            self._give_turn(heir)
        self._share_out()

    def reserve_is_free(self) -> bool:
        return self.reserved > 0 and not self.overdrawn

    def surplus(self) -> int:
        return sum([pool.staying for pool in self.pools]) + self.reserved - self.limit

    def make_room(self, pool: Pool, now: float) -> bool:
        donors = [other for other in self.pools if other is not pool and other.idle]
        for donor in sorted(donors, key=_idle_since):
            slot = donor.idle[0]
            if now - slot.since >= UNWANTED_AFTER or not pool.size or _uneven(donor, pool) or pool.starving(now):
                donor.give_up(slot, pool)
                return True
        self._wanting[pool] = None
        self.contended = True
        return False

    def claimant(self, pool: Pool, slot: Slot, now: float) -> Pool | None:
        # A new connection serves its own waiters for a while, or many pools would do nothing but reconnect.
        settled_in = pool.waiters.first is None or now - slot.opened_at >= PATIENCE
        for other in list(self._wanting):
            if not other.wants_room(now):
                del self._wanting[other]
            elif other is not pool and (_uneven(pool, other) or (settled_in and other.starving(now))):
                return other
        self.contended = len(self._wanting) > 0
        return None

    def _set_limit(self, limit: int) -> None:
        self.limit = limit
        self.overdrawn = self.used + self.reserved > limit
        self._share_out()
        for pool in self.pools:
            if self.overdrawn and pool.idle:
                pool.resize(pool.limits)
            pool.serve()

    def _share_out(self) -> None:
        for pool in list(self._wanting):
            if self.full():
                break
            self._give_turn(pool)

    def _give_turn(self, pool: Pool) -> None:
        self._wanting.pop(pool, None)  # if it wants more, it joins again at the back
        pool.serve()


def _uneven(donor: Pool, taker: Pool) -> bool:
    return donor.size > taker.size + 1


def _idle_since(pool: Pool) -> float:
    return pool.idle[0].since
