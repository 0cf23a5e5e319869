"""Keeping file descriptors in reserve for the clients that are already connected.

The kernel always hands out the lowest free number, so a new descriptor's number shows how many are left. The highest
numbers are the reserve: a client that arrives on one is refused, which leaves them to server connections and cancels.
"""

import resource
from typing import Final

MAX_RESERVE: Final = 4096
MIN_RESERVE: Final = 16
FOR_CANCELS: Final = 8  # of the reserve, which even server connections leave


def reserve_size(limit: int) -> int:
    return min(max(limit // 4, MIN_RESERVE), MAX_RESERVE)


def in_reserve(descriptor: int) -> bool:
    limit = _limit()
    return descriptor >= limit - reserve_size(limit)


def among_the_last(descriptor: int) -> bool:
    """Whether only cancels may use it."""
    return descriptor >= _limit() - FOR_CANCELS


def _limit() -> int:
    """Read each time, since prlimit can change it."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 30 if limit == resource.RLIM_INFINITY else limit
