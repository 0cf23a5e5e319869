"""What workers tell each other through one file, because a statement cannot wait for a message."""

import fcntl
import mmap
import os
from collections.abc import Callable

from pgweir.config.values import LARGEST
from pgweir.net.shared_times import SIZE, SharedTimes, number_of


class SharedState:
    def __init__(self, descriptor: int, worker: int, workers: int) -> None:
        self._descriptor = descriptor
        os.ftruncate(descriptor, SIZE * workers * 8)
        self.times = SharedTimes(memoryview(mmap.mmap(descriptor, 0)).cast("d"), worker % workers, workers)

    def pins_of(self, pool: tuple[bytes, bytes]) -> Callable[[int, int], bool]:
        """For max_pins. A pin is a lock on one byte."""
        start = number_of(*pool) * LARGEST
        held: set[int] = set()

        def hold(count: int, most: int) -> bool:
            """Whether this process now has `count` of the pool's `most`."""
            while len(held) > count:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, start + held.pop())
            free = (each for each in range(most) if each not in held and self._lock(start + each))
            while len(held) < count and (taken := next(free, None)) is not None:
                held.add(taken)
            return len(held) == count

        return hold

    def _lock(self, offset: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except OSError:
            return False
        return True
