"""What a worker and the ledger tell each other about one pool. Times are of the clock that all processes share."""

import math
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from pgweir.config.address import Address
from pgweir.pool.connector import UNLIMITED
from pgweir.server.login import ServerLogin


class CapKey(NamedTuple):
    setting: str
    subject: Hashable


class Sizes(NamedTuple):
    """Of a pool, over all workers."""

    min_size: int = 0
    pool_size: int = UNLIMITED
    max_size: int = UNLIMITED
    overflow_delay: float = 0.0


class BackendId(NamedTuple):
    cancel_key: bytes
    address: Address  # that answered
    tls: bool

    @property
    def pid(self) -> int:
        return int.from_bytes(self.cancel_key[:4], signed=True)


class Demand(NamedTuple):
    server: Address
    pool: Hashable  # None for the connection that checks logins
    sizes: Sizes
    limits: dict[CapKey, int]
    provisional: bool = False  # the server's own limit is not known yet
    reserved: int = 0  # of the server's, for checking logins
    returned: int = 0  # permits, since its last claim
    closing: int = 0
    target: int = 0  # the connections that it would like, without those
    tops_up: bool = False  # and, this once, any that the pool lacks of its least
    idle_since: tuple[float, ...] = ()  # the longest idle first
    waiting_since: float = math.inf
    served_at: float = 0.0
    starving: bool = False
    backends: tuple[BackendId, ...] = ()
    holders: str = ""
    listens: bool = False  # so its connection is never given back


class Grant(NamedTuple):
    granted: int = 0  # permits, since the last terms
    keep: int = UNLIMITED  # it is to close any beyond this
    for_waiter_since: float = -math.inf  # unless its own have waited longer
    pool_size: int = UNLIMITED  # its parts of the pool's sizes
    min_size: int = 0
    elsewhere: int = 0  # the pool's connections in other workers
    full: bool = True
    denied: bool = False
    reached: tuple[tuple[str, int], ...] = ()  # the caps that are in its way
    holders: str = ""  # in other workers
    remark: str = ""  # the fleet's


class PermitHolder(Protocol):
    def take_demand(self, now: float, surveyed: bool) -> Demand | None:
        """None if the ledger has no need of it."""

    def apply_grant(self, grant: Grant, now: float) -> None: ...


class Clerk(Protocol):
    """A debtor's way to the ledger."""

    worker: int
    in_fleet: bool

    def note(self, holder: PermitHolder) -> None:
        """It will be asked for its statement."""

    def dismiss(self, holder: PermitHolder) -> None:
        """It will hold no permit again."""

    async def announce(self, holder: PermitHolder, place: Address, login: ServerLogin) -> bool:
        """Send its statement, which names the new backend. Returns whether all who must know of that do."""


def backend_of(login: ServerLogin) -> BackendId:
    return BackendId(login.cancel_key, login.endpoint.address, login.endpoint.tls)
