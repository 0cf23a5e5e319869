"""The log line for a pool's timeouts, of which there may be thousands a second."""

import logging
import math
from typing import Final

log: Final = logging.getLogger("pgweir")

INTERVAL: Final = 10.0


class TimeoutLog:
    """Logs a pool's first timeout at once, and then at most one line in each INTERVAL."""

    def __init__(self) -> None:
        self._logged_at = -math.inf
        self._count = 0
        self._latest = ""
        self._shortages = 0

    def take_shortages(self) -> int:
        """The timeouts since the last call that no quota of the client's own has caused."""
        count, self._shortages = self._shortages, 0
        return count

    def add(self, who: str, error: str, by_quota: bool, now: float) -> None:
        self._shortages += not by_quota
        self._count, self._latest = self._count + 1, f"{who}: {error}"
        self.flush(now)

    def flush(self, now: float) -> None:
        if self._count and now >= self._logged_at + INTERVAL:
            several = f"{self._count} pool timeouts, the latest" if self._count > 1 else "a pool timeout"
            log.warning("%s for %s", several, self._latest)
            self._logged_at, self._count = now, 0
