"""A monotonic clock that is read once for each socket event."""

import time
from collections.abc import Callable
from typing import Final

_monotonic: Final[Callable[[], float]] = time.monotonic


class Clock:
    """Caches the time between `freeze` and `unfreeze`, which the poller calls around each socket's callback."""

    def __init__(self) -> None:
        self._frozen = False
        self._reading = 0.0

    def freeze(self, now: float) -> None:
        self._frozen, self._reading = True, now

    def unfreeze(self) -> None:
        self._frozen = False

    def now(self) -> float:
        return self._reading if self._frozen else _monotonic()


CLOCK: Final = Clock()
