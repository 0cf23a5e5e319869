"""Keeping long jobs from blocking the event loop, and measuring the loop's lag."""

import asyncio
import time
from typing import Final

from pgweir.pool.histogram import Histogram

SLICE: Final = 0.002  # seconds
LAG_SAMPLE_PAUSE: Final = 0.25


class TimeSlice:
    """Lets a long job yield to the event loop every SLICE seconds.

    A thread would be worse: the relay would wait for the GIL after every system call.
    """

    def __init__(self) -> None:
        self._until = time.monotonic() + SLICE

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._until

    async def maybe_yield(self) -> None:
        if self.due:
            await asyncio.sleep(0)
            self._until = time.monotonic() + SLICE


async def measure_lag(lags: Histogram) -> None:
    while True:
        due = time.monotonic() + LAG_SAMPLE_PAUSE
        await asyncio.sleep(LAG_SAMPLE_PAUSE)
        lags.add(max(time.monotonic() - due, 0.0))
