"""Times that every worker can read at once, in shared memory, because a statement cannot wait for a message."""

import hashlib
from typing import Final

SIZE: Final = 4096  # buckets; keys that collide only cause work that was not needed


class SharedTime:
    """When something last happened. Each worker sets a cell of its own, so that none undoes another's."""

    def __init__(self, cells: "memoryview[float] | None" = None, own: int = 0) -> None:
        self._cells = cells
        self._own = own
        self._only = 0.0  # in place of the cells, where there is one process

    def stamp(self, now: float) -> None:
        self._only = now
        if self._cells is not None:
            self._cells[self._own] = now

    def latest(self) -> float:
        return self._only if self._cells is None else max(self._cells)

    def contains(self, value: float) -> bool:
        """Whether any worker's cell has exactly `value`."""
        return self._only == value if self._cells is None else value in self._cells


class SharedTimes:
    """One `SharedTime` for each key. Without `cells`, they are this process's alone."""

    def __init__(self, cells: "memoryview[float] | None" = None, worker_index: int = 0, workers: int = 1) -> None:
        self._cells = cells
        self._worker_index = worker_index
        self._workers = workers
        self._made: dict[int, SharedTime] = {}

    def of(self, *key: bytes) -> SharedTime:
        index = stable_hash(*key) % SIZE
        if index not in self._made:
            start = index * self._workers
            cells = None if self._cells is None else self._cells[start : start + self._workers]
            self._made[index] = SharedTime(cells, self._worker_index)
        return self._made[index]


def stable_hash(*key: bytes) -> int:
    """A hash of `key` that is the same in every process."""
    return int.from_bytes(hashlib.sha256(b"\0".join(key)).digest()[:5])
