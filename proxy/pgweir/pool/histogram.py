"""How durations are spread."""

from typing import Final

BOUNDS: Final = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0]


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # each up to its bound and above the one before
        self.seconds = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    def add(self, seconds: float) -> None:
        index = 0
        while index < len(BOUNDS) and seconds > BOUNDS[index]:
            index += 1
        self.counts[index] += 1
        self.seconds += seconds

    def count_above(self, bound: float) -> int:
        return sum(self.counts[BOUNDS.index(bound) + 1 :])
