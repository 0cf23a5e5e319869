"""Counting failed logins by address. It is told the time."""

from collections import OrderedDict
from enum import Enum
from typing import Final

from pgweir.auth.recent import remember

PERIOD: Final = 60.0
REMEMBERED: Final = 50_000  # addresses, and likewise users at an address


class Standing(Enum):
    CLEAR = "clear"
    SLOWED = "slowed"  # the address has failed too often, but this user has logged in from it
    BARRED = "barred"


class Throttle:
    """Clients often share an address, so one with a wrong password must not lock the others out."""

    def __init__(self, per_period: int) -> None:
        self._cost = PERIOD / per_period if per_period else 0.0
        self._clear_at: OrderedDict[str, float] = OrderedDict()  # when all of its failures will be forgotten
        self._proven: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def standing(self, address: str, user: bytes, now: float) -> Standing:
        if self._clear_at.get(address, now) - now <= PERIOD - self._cost / 2:
            return Standing.CLEAR
        return Standing.SLOWED if (address, user) in self._proven else Standing.BARRED

    def failed(self, address: str, now: float) -> None:
        clear_at = max(self._clear_at.get(address, now), now) + self._cost
        remember(self._clear_at, address, min(clear_at, now + 2 * PERIOD), REMEMBERED)

    def succeeded(self, address: str, user: bytes) -> None:
        remember(self._proven, (address, user), None, REMEMBERED)
