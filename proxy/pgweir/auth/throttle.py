"""Counting failed logins by address. It is told the time."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from pgweir.auth.lru import remember

PERIOD: Final = 60.0
PAUSE: Final = 1.0  # past the limit, between the guesses for a user who has logged in from the address
MAX_ENTRIES: Final = 50_000  # addresses, and likewise users at an address


class Throttle:
    """Clients often share an address, so one with a wrong password must not lock the others out."""

    def __init__(self, per_period: int, share: Callable[[str, bytes, bool], None] = lambda *_: None) -> None:
        self._share = share
        self.set_limit(per_period)
        self._clear_at: OrderedDict[str, float] = OrderedDict()  # when all of its failures will be forgotten
        self._known_users: OrderedDict[tuple[str, bytes], float] = OrderedDict()  # with the time of their last failure

    def set_limit(self, per_period: int) -> None:
        self._cost = PERIOD / per_period if per_period else 0.0

    def delay(self, address: str, user: bytes, now: float) -> float:
        """Seconds until this user may be given a verdict. Infinite: the login is refused."""
        if not self._cost or self._clear_at.get(address, now) - now <= PERIOD - self._cost / 2:
            return 0.0
        return max(self._known_users.get((address, user), math.inf) + PAUSE - now, 0.0)

    def record(self, address: str, user: bytes, passed: bool, now: float) -> None:
        """A verdict of this process's own."""
        if self._cost and not (passed and (address, user) in self._known_users):
            self._share(address, user, passed)
        self.learn(address, user, passed, now)

    def learn(self, address: str, user: bytes, passed: bool, now: float) -> None:
        if passed:
            self.succeeded(address, user)
        else:
            self.failed(address, user, now)

    def failed(self, address: str, user: bytes, now: float) -> None:
        clear_at = max(self._clear_at.get(address, now), now) + self._cost
        remember(self._clear_at, address, min(clear_at, now + 2 * PERIOD), MAX_ENTRIES)
        if (address, user) in self._known_users:
            self._known_users[address, user] = now

    def succeeded(self, address: str, user: bytes) -> None:
        remember(self._known_users, (address, user), self._known_users.get((address, user), -math.inf), MAX_ENTRIES)
