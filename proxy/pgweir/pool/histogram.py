"""A histogram, by default of durations."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

BOUNDS: Final = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0]


class Histogram:
    """Counts values in the buckets of `bounds`. It uses `vec`, whose numbers compiled code need not box."""

    def __init__(self, bounds: list[float] = BOUNDS) -> None:
        self.bounds: Final = bounds
        self.total = 0.0
        self._bounds = vec[float](bounds)
        self._counts = vec[i64]([0] * (len(bounds) + 1))

    def counts(self) -> list[int]:
        """The count in each bucket, not cumulative. The last bucket has no upper bound."""
        return [int(count) for count in self._counts]

    @property
    def count(self) -> int:
        return sum(self.counts())

    def add(self, value: float) -> None:
        index: i64 = 0
        while index < len(self._bounds) and value > self._bounds[index]:
            index += 1
        self._counts[index] += 1
        self.total += value

    def count_above(self, bound: float) -> int:
        return sum(self.counts()[self.bounds.index(bound) + 1 :])
