"""The caps on each database's and each user's server connections."""

from collections.abc import Callable

from pgweir.config.address import Address
from pgweir.config.values import LARGEST
from pgweir.limits.cap import Cap


class CapTable:
    """A name with no cap has a budget too, so that the count is right if it is given one."""

    def __init__(self, setting: str, limit_of: Callable[[bytes], int]) -> None:
        self._setting = setting
        self._limit_of = limit_of
        self._caps: dict[tuple[bytes, Address | None], Cap] = {}

    def of(self, name: bytes, host: Address | None) -> Cap:
        """Each of several hosts has a cap of its own."""
        if (name, host) not in self._caps:
            self._caps[name, host] = Cap(self._limit_of(name) or LARGEST, self._setting, (name, host))
        return self._caps[name, host]

    def apply(self) -> None:
        for (name, _), cap in list(self._caps.items()):
            cap.configure(self._limit_of(name) or LARGEST, False)

    def remove_unused(self) -> None:
        self._caps = {name: cap for name, cap in self._caps.items() if cap.in_use}
