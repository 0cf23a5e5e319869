"""Merging the workers' rows into one table, for metrics and the console."""

import operator
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from enum import Enum
from typing import Any, Final

DEAD_WORKER_TTL: Final = 3600.0  # seconds for which counters that only a dead worker had are still shown

Row = Sequence[Any]
Reading = tuple[tuple[Hashable, ...], int]  # a row's key, and a column


class Aggregation(Enum):
    """How the workers' values in one column are combined."""

    SAME = ""
    KEY = "*"
    SUM = "+"
    MAX = "^"
    MIN = "<"
    COUNTER = "#"  # a sum that does not fall when a worker, or one of its pools, restarts


_COMBINED: Final[dict[Aggregation, Callable[[list[Any]], Any]]] = {
    Aggregation.SUM: sum,
    Aggregation.MAX: max,
    Aggregation.MIN: min,
}


class Aggregator:
    """Merges the workers' rows of one table by their KEY columns, which must come first.

    Without KEY columns the rows are only concatenated.
    """

    def __init__(self, aggregations: Sequence[Aggregation]) -> None:
        self._aggregations = aggregations
        self._keys = [column for column, aggregation in enumerate(aggregations) if aggregation is Aggregation.KEY]
        self._counters = [
            column for column, aggregation in enumerate(aggregations) if aggregation is Aggregation.COUNTER
        ]
        self._totals: dict[Reading, float] = {}
        self._latest: dict[int, tuple[float, dict[Reading, float]]] = {}

    def merge(self, tables: dict[int, list[Row]]) -> list[Row]:
        """`tables` is by worker. They must be newer than those of the last call, or counters would seem to reset."""
        if not self._keys:
            return [row for rows in tables.values() for row in rows]
        groups: dict[tuple[Hashable, ...], list[Row]] = {}
        for worker, rows in tables.items():
            keyed = [(tuple(row[column] for column in self._keys), row) for row in rows]
            for key, row in keyed:
                groups.setdefault(key, []).append(row)
            self._count(worker, {(key, column): row[column] for key, row in keyed for column in self._counters})
        self._forget_old(tables.keys())
        if self._counters and len(self._keys) + len(self._counters) == len(self._aggregations):
            groups |= {key: [key] for key, _ in self._totals if key not in groups}
        return [
            [self._cell(key, rows, column) for column in range(len(self._aggregations))] for key, rows in groups.items()
        ]

    def _count(self, worker: int, readings: dict[Reading, float]) -> None:
        _, before = self._latest.get(worker, (0.0, {}))
        for reading, value in readings.items():
            earlier = before.get(reading, 0)
            self._totals[reading] = self._totals.get(reading, 0) + value - (earlier if earlier <= value else 0)
        self._latest[worker] = (time.monotonic(), readings)

    def _forget_old(self, answered: Collection[int]) -> None:
        now = time.monotonic()
        self._latest = {
            worker: each
            for worker, each in self._latest.items()
            if worker in answered or now - each[0] < DEAD_WORKER_TTL
        }
        known = {reading for _, readings in self._latest.values() for reading in readings}
        self._totals = {reading: total for reading, total in self._totals.items() if reading in known}

    def _cell(self, key: tuple[Hashable, ...], rows: list[Row], column: int) -> Any:
        aggregation = self._aggregations[column]
        if aggregation is Aggregation.COUNTER:
            return self._totals[key, column]
        return _COMBINED.get(aggregation, operator.itemgetter(0))([row[column] for row in rows])
