"""max_pins over several workers. A statement cannot wait for an answer, so a pin is a lock on one byte of a file."""

import fcntl
import hashlib
from collections.abc import Callable

from pgweir.config.values import LARGEST


class PinBook:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def of(self, pool: tuple[bytes, bytes]) -> Callable[[int, int], bool]:
        start = int.from_bytes(hashlib.sha256(b"\0".join(pool)).digest()[:5]) * LARGEST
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
