"""What a login needs of the instance's other workers. This one has none."""

from typing import NamedTuple

from pgweir.config.address import Address
from pgweir.credentials.database_auth import AuthResult
from pgweir.databases.group import Key
from pgweir.databases.startup import StartupResult
from pgweir.wire.startup import Pairs


class SignalTarget(NamedTuple):
    """A client that another wants to cancel or terminate."""

    user: bytes  # on the server
    servers: frozenset[Address]
    open_to: Key | None  # its own pool, whose clients are sure to be allowed unless the function has been revoked


class WorkerPeers:
    number = 0  # of this worker; its replacement gets another
    count = 1  # with this worker
    index = 0  # of this one among them

    async def cancel(self, key: bytes) -> None:
        """Of a client that is not this worker's."""

    async def signal_targets(self, login_ids: list[int]) -> dict[int, SignalTarget]:
        """Of those that are other workers' clients."""
        return {}

    async def signal(self, login_id: int, terminate: bool) -> None:
        """Cancel or terminate a client that is not this worker's."""

    def share_login_outcome(self, address: str, user: bytes, passed: bool) -> None:
        """Of a login."""

    def share_auth_result(self, pool: Key, auth_result: AuthResult) -> None:
        """Of a credential or a role that is new to the pool."""

    async def startup_results(self, pool: Key, parameters: Pairs) -> list[StartupResult]:
        """What they have found out about these start-up parameters, so that this login needs no server."""
        return []
