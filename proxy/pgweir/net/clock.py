"""A monotonic clock that is read at most once for each socket event."""

import time
from collections.abc import Callable
from typing import Final

_monotonic: Final[Callable[[], float]] = time.monotonic


class Clock:
    """Caches the time between `freeze` and `unfreeze`, which the poller calls around each socket's callback."""

    def __init__(self) -> None:
        self._frozen = False
        self._reading = 0.0

    def freeze(self) -> None:
        self._frozen = True

    def unfreeze(self) -> None:
        self._frozen = False
        self._reading = 0.0

    def now(self) -> float:
        if not self._frozen:
            return _monotonic()
        if self._reading == 0:
            self._reading = _monotonic()
        return self._reading


CLOCK: Final = Clock()
