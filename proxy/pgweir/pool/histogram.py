"""A histogram of durations."""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

BOUNDS: Final = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0]


class Histogram:
    """Counts durations in the buckets of `BOUNDS`. It uses `vec`, whose numbers compiled code need not box."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._bounds = vec[float](BOUNDS)
        self._counts = vec[i64]([0] * (len(BOUNDS) + 1))

    def counts(self) -> list[int]:
        """The count in each bucket, not cumulative. The last bucket has no upper bound."""
        return [int(count) for count in self._counts]

    @property
    def count(self) -> int:
        return sum(self.counts())

    def add(self, seconds: float) -> None:
        index: i64 = 0
        while index < len(self._bounds) and seconds > self._bounds[index]:
            index += 1
        self._counts[index] += 1
        self.seconds += seconds

    def count_above(self, bound: float) -> int:
        return sum(self.counts()[BOUNDS.index(bound) + 1 :])
