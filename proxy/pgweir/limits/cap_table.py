"""The caps on each database's and each user's server connections."""

from collections.abc import Callable

from pgweir.config.address import Address
from pgweir.config.values import MAX_COUNT
from pgweir.limits.cap import Cap


class CapTable:
    """The caps of one setting, by database or user name.

    A name with no limit has a `Cap` too, so that the count is right if a reload gives it one.
    """

    def __init__(self, setting: str, limit_of: Callable[[bytes], int]) -> None:
        self._setting = setting
        self._limit_of = limit_of
        self._caps: dict[tuple[bytes, Address | None], Cap] = {}

    def of(self, name: bytes, host: Address | None) -> Cap:
        """The cap for `name`. A multi-host database passes `host`, since each host has a cap of its own."""
        if (name, host) not in self._caps:
            self._caps[name, host] = Cap(self._limit_of(name) or MAX_COUNT, self._setting, (name, host))
        return self._caps[name, host]

    def apply(self) -> None:
        """Read every limit again, after a reload."""
        for (name, _), cap in list(self._caps.items()):
            cap.configure(self._limit_of(name) or MAX_COUNT, False)

    def remove_unused(self) -> None:
        self._caps = {name: cap for name, cap in self._caps.items() if cap.in_use}
