"""The measure by which applications are ranked: the connections that they have lately held."""

from typing import Final

from mypy_extensions import i64

MEMORY: Final = 2.0  # seconds; the time constant of the moving average


class RecentUse:
    """A count of held connections, and its moving average."""

    def __init__(self, average: float = 0.0, now: float = 0.0) -> None:
        self.held: i64 = 0
        self._average = average
        self._averaged_at = now
        # With `held` times the time added, the seconds for which connections have been held since `_averaged_at`.
        self._balance = 0.0

    def begin(self, now: float) -> None:
        self.held += 1
        self._balance -= now

    def end(self, now: float) -> None:
        self.held -= 1
        self._balance += now

    def level(self, now: float) -> float:
        """The average, kept within one connection above the present count.

        With the average alone, a newcomer could take every connection for long transactions before its own had risen.
        """
        held = float(self.held)
        average = (self._average * MEMORY + self._balance + held * now) / (MEMORY + now - self._averaged_at)
        self._average, self._averaged_at, self._balance = average, now, -held * now
        return held if average < held else held + 1 if average > held + 1 else average
