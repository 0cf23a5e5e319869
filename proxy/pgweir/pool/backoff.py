"""Exponential backoff after failed connects."""

from typing import Final

FIRST_DELAY: Final = 0.05
LONGEST_DELAY: Final = 2.0


class Backoff:
    """The delay before a pool's next connect.

    Delays double, and each is cut by a random 0-50% so that many pools do not retry in step.
    """

    def __init__(self) -> None:
        self.delay = 0.0  # zero while connects succeed
        self.until = 0.0

    def failed(self, now: float, random: float) -> None:
        if now >= self.until:  # connects that started together count as one failure
            self.delay = min(max(self.delay * 2, FIRST_DELAY), LONGEST_DELAY)
            self.until = now + self.delay * (1 - random / 2)

    def succeeded(self) -> None:
        self.delay = 0.0
        self.until = 0.0
