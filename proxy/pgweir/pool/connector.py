"""What a pool is given: its limits, and the interface through which it does I/O."""

import math
from typing import Final

from mypy_extensions import mypyc_attr

from pgweir.pool.slot import CloseReason, Slot

UNLIMITED: Final = 1 << 30


class Limits:
    """A pool's sizes and timeouts, from the settings as users write them, where 0 and -1 have special meanings."""

    def __init__(
        self,
        size: int,
        overflow: int,
        recycle: float,
        timeout: float,
        pre_ping: bool,
        *,
        ping_delay: float = 1.0,
        min_size: int = 0,
        overflow_delay: float = 0.0,
        idle_timeout: float = 0.0,
        round_robin: bool = False,
    ) -> None:
        self.pool_size = size or UNLIMITED
        self.min_size = min(min_size, self.pool_size)
        # This worker's parts of the two sizes. The allocator lowers them when other workers share the pool.
        self.local_pool_size, self.local_min_size = self.pool_size, self.min_size
        self.max_size = UNLIMITED if size == 0 or overflow < 0 else size + overflow
        self.overflow_delay = overflow_delay
        self.recycle = math.inf if recycle < 0 else recycle
        self.timeout = math.inf if timeout < 0 else timeout
        self.idle_timeout = idle_timeout or math.inf
        self.ping_after = ping_delay if pre_ping else math.inf
        self.round_robin = round_robin

    def max_size_after(self, waited: float) -> int:
        """The size limit for a waiter that has waited this long. Overflow is allowed only after overflow_delay."""
        return self.max_size if waited >= self.overflow_delay else self.pool_size


@mypyc_attr(allow_interpreted_subclasses=True)
class RecycleGuard:
    """Decides whether a connection that has reached its age may be closed. This base class always lets it."""

    def delay(self, overdue: float) -> float:
        """The seconds after which to ask again, or 0 to close it now. It must not touch the pool."""
        return 0.0


RECYCLE_ON_TIME: Final = RecycleGuard()


@mypyc_attr(allow_interpreted_subclasses=True)
class Connector:
    """Does a pool's I/O. It reports each outcome later, never from inside the call that asked for it."""

    def now(self) -> float:
        raise NotImplementedError

    def random(self) -> float:
        raise NotImplementedError

    def wake_at(self, when: float) -> None:
        """Call `Pool.wake` at `when`, in place of any earlier request."""
        raise NotImplementedError

    def open(self, slot: Slot) -> None:
        """Answer with `Pool.opened` or `Pool.open_failed`."""
        raise NotImplementedError

    def ping(self, slot: Slot) -> None:
        """Answer with `Pool.release`, or with `Pool.discard` if the connection is dead."""
        raise NotImplementedError

    def close(self, slot: Slot, reason: CloseReason) -> None:
        """Answer with `Pool.closed` once the server has closed its end."""
        raise NotImplementedError

    def timeout_error(self, waited: float, obstacle: str) -> Exception:
        """`obstacle` is the waiter's own, if a quota has held it back."""
        raise NotImplementedError
