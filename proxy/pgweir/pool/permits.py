"""What a pool asks of the caps that it shares with others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mypy_extensions import mypyc_attr

from pgweir.pool.slot import Slot

if TYPE_CHECKING:
    from pgweir.pool.pool import Pool


@mypyc_attr(allow_interpreted_subclasses=True)
class Permits:
    def provisional(self) -> bool:
        """Whether it is too early to say that there is no room."""
        raise NotImplementedError

    def contended(self) -> bool:
        """Whether some pool is waiting for room."""
        raise NotImplementedError

    def overdrawn(self) -> bool:
        """Whether the cap has been lowered below the connections that are not yet closing."""
        raise NotImplementedError

    def full(self) -> bool:
        raise NotImplementedError

    def denied(self) -> bool:
        """Whether room has been asked for, and there is none."""
        raise NotImplementedError

    def acquire(self) -> bool:
        raise NotImplementedError

    def release(self, beneficiary: Pool | None) -> None:
        """Free one unit, and offer it to `beneficiary` first."""
        raise NotImplementedError

    def make_room(self, pool: Pool, now: float) -> bool:
        """Have another pool `give_up` a connection for this one now, or else remember the wish."""
        raise NotImplementedError

    def claim(self, pool: Pool, slot: Slot, now: float) -> bool:
        """Have the pool `give_up` a connection that has just been returned to it, if another deserves the room."""
        raise NotImplementedError
