"""One cap on the connections of several pools: those to one server, of one database or of one user.

Moving room between pools costs a reconnect, so it moves only to even out shares, to use what has
lain idle, or to feed a pool that is getting nothing.
"""

from collections.abc import Callable, Hashable
from typing import Final

from pgweir.pool.pool import STARVED_AFTER, Pool
from pgweir.pool.slot import Slot

UNWANTED_AFTER: Final = 1.0  # seconds idle after which any pool may have a connection's room
AUTO_MARGIN: Final = 3  # left for administrators and monitoring


class Cap:
    def __init__(self, limit: int | None, setting: str = "max_server_connections", subject: Hashable = None) -> None:
        self.setting = setting
        self.subject = subject
        self.provisional = False  # the limit will rise once a connection is open
        self.contended = False  # some pool is waiting for room
        self.overdrawn = False  # the limit has been lowered below what is in use
        self.automatic = False
        self.limit = 0
        self.used = 0
        self.reserved = 0  # of the limit, for checking logins
        self.probes = 0  # beside the limit, which has been lowered for them
        self.pools: list[Pool] = []
        self.listeners: set[object] = set()
        self._wanting: dict[Pool, None] = {}  # in the order in which they get their turn
        self.configure(limit, False)

    def configure(self, limit: int | None, checks_logins: bool, probed: bool = False) -> None:
        """With no limit given, one more connection is allowed, through which the server's own limit is learnt."""
        self.limit += self.probes - int(probed)
        self.reserved, self.probes = int(checks_logins), int(probed)
        self.provisional = limit is None and (self.provisional or not self.automatic)
        self.automatic = limit is None
        if self.provisional:
            self._set_limit(max(self.limit, self.used + self.reserved + 1))
        else:
            self._set_limit(max(self.limit, 1 + self.reserved) if limit is None else limit - self.probes)

    def fit_to(self, unreserved: int) -> None:
        self.provisional = False
        self._set_limit(max(unreserved - AUTO_MARGIN - self.probes, 1 + self.reserved))

    def forget(self, pool: Pool) -> None:
        self.pools.remove(pool)
        self._wanting.pop(pool, None)

    def has_room_for_listener(self) -> bool:
        """Shared listeners never give their room back, so they may not have all of it."""
        return len(self.listeners) + self.reserved + 1 < self.limit

    def full(self) -> bool:
        return self.used + self.reserved >= self.limit

    def take(self) -> bool:
        if self.full():
            return False
        self.used += 1
        return True

    def free(self) -> None:
        """`share_out` must follow."""
        self.used -= 1
        self.overdrawn = self.used + self.reserved > self.limit

    def share_out(self, beneficiary: Pool | None = None) -> None:
        if beneficiary is not None:
            self._give_turn(beneficiary)
        for pool in list(self._wanting):
            if self.full():
                break
            self._give_turn(pool)
        self.contended = len(self._wanting) > 0

    def reserve_is_free(self) -> bool:
        """Whether one more connection, outside the pools, may be opened."""
        return self.reserved > 0 and not self.overdrawn

    def has_surplus(self) -> bool:
        return self.overdrawn and sum([pool.staying for pool in self.pools]) + self.reserved > self.limit

    def donor_for(self, pool: Pool, now: float) -> Pool | None:
        """One whose longest idle connection should close for this one's sake."""
        for donor in sorted([other for other in self.pools if other is not pool and other.idle], key=_idle_since):
            if (
                now - _idle_since(donor) >= UNWANTED_AFTER
                or not pool.size
                or _uneven(donor, pool)
                or pool.starving(now)
            ):
                return donor
        return None

    def note_want(self, pool: Pool) -> None:
        self._wanting[pool] = None
        self.contended = True

    def claimant(self, pool: Pool, slot: Slot, now: float, gains: Callable[[Pool, Pool, float], bool]) -> Pool | None:
        # A new connection serves its own waiters for a while, or many pools would do nothing but reconnect.
        settled_in = pool.waiters.first is None or now - slot.opened_at >= STARVED_AFTER
        for other in list(self._wanting):
            if not other.shortfall(now):
                del self._wanting[other]
                continue
            deserving = other is not pool and (_uneven(pool, other) or (settled_in and other.starving(now)))
            if deserving and gains(other, pool, now):
                return other
        self.contended = len(self._wanting) > 0
        return None

    def _set_limit(self, limit: int) -> None:
        self.limit = limit
        self.overdrawn = self.used + self.reserved > limit
        self.share_out()
        for pool in self.pools:
            if self.overdrawn and pool.idle:
                pool.resize(pool.limits)
            pool.serve()

    def _give_turn(self, pool: Pool) -> None:
        self._wanting.pop(pool, None)  # if it wants more, it joins again at the back
        pool.serve()


def _uneven(donor: Pool, taker: Pool) -> bool:
    return donor.size > taker.size + 1


def _idle_since(pool: Pool) -> float:
    return pool.idle[0].since
