"""What the pools are told of each host. Times are of the clock that all processes share."""

import math
from enum import Enum
from typing import NamedTuple

from pgweir.config.address import Address


class Role(Enum):
    UNKNOWN = "unknown"
    PRIMARY = "primary"
    STANDBY = "standby"


class Health(Enum):
    UNKNOWN = "unknown"
    UP = "up"
    SLOW = "slow"  # a probe's answer is overdue
    RETURNING = "returning"  # it answers again, and has yet to do so for long enough
    DOWN = "down"


class RoutingState(Enum):
    """What its pools do."""

    WRITES = "writes"
    READS = "reads"
    IDLE = "rests"  # they start no transaction
    DRAINING = "drains"  # nor keep a connection past its transaction
    GONE = "gone"  # and do not wait for that


class HostView(NamedTuple):
    routing: RoutingState = RoutingState.IDLE
    role: Role = Role.UNKNOWN  # as last seen
    health: Health = Health.UNKNOWN
    detached: bool = False
    epoch: int = 0  # changes whenever its connections are no longer to be trusted
    fresh_as_of: float = -math.inf  # it has replayed every commit that came before this
    delay: float = math.inf
    lag_bytes: int = 0
    streaming: bool = False
    timeline: int = 0
    changed_at: float = 0.0
    trouble: str = ""
    obstacle: str = "the hosts have yet to answer"  # why there is no primary to write to, if there is none

    @property
    def status(self) -> str:
        return "detached" + ", down" * (self.health is Health.DOWN) if self.detached else self.health.value


Views = dict[Address, HostView]
UNPROBED_VIEW = HostView()


def rank_for_logins(view: HostView) -> int:
    """The primary comes first, since it is the first to know of a changed password."""
    return list(RoutingState).index(view.routing) + (view.health is Health.DOWN) * len(RoutingState)
