"""Times that every worker can read at once, in shared memory, because a statement cannot wait for a message."""

import hashlib
from array import array
from typing import Final

SIZE: Final = 4096  # keys that come to share a time only cause work that was not needed


class SharedTime:
    """When something last happened. Each worker sets a cell of its own, so that none undoes another's."""

    def __init__(self, cells: "memoryview[float] | None" = None, own: int = 0) -> None:
        self._cells: array[float] | memoryview[float] = array("d", [0.0]) if cells is None else cells
        self._own = own
        self._alone = len(self._cells) == 1

    def stamp(self, now: float) -> None:
        self._cells[self._own] = now

    def latest(self) -> float:
        return self._cells[0] if self._alone else max(self._cells)

    def holds(self, value: float) -> bool:
        return value in self._cells


class SharedTimes:
    """One `SharedTime` for each key. Without `cells`, they are this process's alone."""

    def __init__(self, cells: "memoryview[float] | None" = None, place: int = 0, workers: int = 1) -> None:
        self._cells = memoryview(bytearray(SIZE * 8)).cast("d") if cells is None else cells
        self._place = place
        self._workers = workers

    def of(self, *key: bytes) -> SharedTime:
        start = number_of(*key) % SIZE * self._workers
        return SharedTime(self._cells[start : start + self._workers], self._place)


def number_of(*key: bytes) -> int:
    """The same in every process."""
    return int.from_bytes(hashlib.sha256(b"\0".join(key)).digest()[:5])
