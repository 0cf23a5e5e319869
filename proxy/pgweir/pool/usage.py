"""The measure by which applications are ranked: the connections that they have lately held."""

from typing import Final

from mypy_extensions import i64

MEMORY: Final = 2.0  # seconds; the time constant of the moving average


class RecentUse:
    """A count of held connections, and its moving average."""

    def __init__(self, average: float = 0.0, now: float = 0.0) -> None:
        self.held: i64 = 0
        self.average = average
        self._at = now

    def add(self, change: i64, now: float) -> None:
        passed = (now - self._at) / MEMORY
        self.average = (self.average + float(self.held) * passed) / (1 + passed)
        self.held += change
        self._at = now

    def level(self, now: float) -> float:
        """The average, kept within one connection above the present count.

        With the average alone, a newcomer could take every connection for long transactions before its own had risen.
        """
        self.add(0, now)
        held = float(self.held)
        return held if self.average < held else held + 1 if self.average > held + 1 else self.average
