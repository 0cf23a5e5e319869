"""The interface through which a fleet limits an instance's allocator."""

from typing import Protocol

from pgweir.config.address import Address
from pgweir.limits.messages import CapKey, Demand


class ExternalLimits(Protocol):
    """Limits that come from outside the instance."""

    def limits(self, demand: Demand) -> dict[CapKey, int]: ...

    def may_grant(self, now: float) -> bool: ...

    def timeout_detail(self, demand: Demand) -> str:
        """Text to add to the timeout message of a pool that is denied permits."""

    def on_rebalanced(self, now: float) -> None: ...

    async def still_running(self, demands: list[Demand]) -> set[int]:
        """The process ids of those of a dead worker's backends that are known to be running."""

    async def announce(self, server: Address, start_time: int, pid: int) -> bool:
        """Report a new backend. Returns whether it may be used."""
