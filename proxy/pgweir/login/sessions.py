"""The last step of a login, which makes its `ClientConnection`, and the reverse when that closes."""

import functools
import time

from pgweir.client.connection import ClientConnection
from pgweir.client.info import ClientInfo, ClientSlot
from pgweir.client.peers import WorkerPeers
from pgweir.client.registry import ClientRegistry, cancel_key
from pgweir.client.replication import ReplicationClient
from pgweir.client.signals import ClientSignals
from pgweir.config.values import MAX_NAME
from pgweir.databases.evict import IdleEvictor
from pgweir.databases.group import PoolGroup
from pgweir.databases.registry import PoolRegistry
from pgweir.databases.startup import APPLICATION_NAME, StartupResult
from pgweir.login.limits import ClientLimits
from pgweir.net.connection_info import ConnectionInfo
from pgweir.net.link import Link
from pgweir.net.peer import Peer
from pgweir.net.rpc import RpcProxy
from pgweir.wire import backend as be
from pgweir.wire.errors import PgError
from pgweir.wire.startup import StartupMessage, read_options


class ClientSessions:
    """Registers each client that has been admitted, and gives back its slot and its pool group when it leaves."""

    def __init__(
        self, pool_registry: PoolRegistry, client_limits: RpcProxy[ClientLimits], worker_peers: WorkerPeers
    ) -> None:
        self.registry = ClientRegistry()
        self.evictor = IdleEvictor(pool_registry, worker_peers.evict_idle)
        self._pool_registry = pool_registry
        self._client_limits = client_limits
        self._worker_peers = worker_peers
        self._on_end = self._end  # one bound method for all clients, to save memory

    def start(
        self,
        link: Link,
        connection_info: ConnectionInfo,
        peer: Peer,
        request: StartupMessage,
        slot: ClientSlot,
        group: PoolGroup,
        startup: StartupResult,
        auth_ok_messages: bytes,
    ) -> ClientConnection:
        """The caller has acquired `slot` and `group`, and must then make the client the link's receiver."""
        info = self.info_for(connection_info, peer, request, slot)
        key = info.cancel_key
        if self._pool_registry.config.log_connections:
            info.log("has logged in")
        if group.pool_context.evict_idle is None:
            group.pool_context.evict_idle = functools.partial(self.evictor.evict, group)
            group.pool_context.signal_port = ClientSignals(self.registry, self._worker_peers)
        client = ClientConnection(link, info, group, startup, self._on_end)
        self.registry.add(client)
        group.clients += 1
        group.logins += 1
        statuses = with_notice(startup.statuses, self._pool_registry.config.login_notice)
        link.write(auth_ok_messages + be.greeting(statuses, key))
        return client

    def info_for(
        self, connection_info: ConnectionInfo, peer: Peer, request: StartupMessage, slot: ClientSlot
    ) -> ClientInfo:
        key = cancel_key(self.registry.by_login_id, request.version, self._worker_peers.index, self._worker_peers.count)
        return ClientInfo(request.user, request.database, connection_info, peer, key, slot, _first_name(request))

    def start_replication(
        self, link: Link, client: ReplicationClient, auth_ok_messages: bytes, statuses: bytes
    ) -> None:
        """Like `start`, for a client that has its walsender."""
        if self._pool_registry.config.log_connections:
            client.info.log(f"has logged in for {client.mode.decode()} replication")
        self.registry.replication[client.info.cancel_key] = client
        client.group.clients += 1
        client.start(link, self._end_replication)
        client.apply_limits()  # a reload may have come while it waited
        link.write(auth_ok_messages + be.greeting(statuses, client.info.cancel_key))

    def release_slot(self, slot: ClientSlot) -> None:
        self._client_limits.cast(ClientLimits.release, self._worker_peers.number, slot)

    def _end(self, client: ClientConnection) -> None:
        self.registry.remove(client)
        self._leave(client.info, client.group, client.session.application)

    def _end_replication(self, client: ReplicationClient) -> None:
        del self.registry.replication[client.info.cancel_key]
        self._leave(client.info, client.group, b"")

    def _leave(self, info: ClientInfo, group: PoolGroup, application: bytes) -> None:
        if self._pool_registry.config.log_disconnections:
            info.log(f"has gone after {time.monotonic() - info.connection_info.opened_at:.1f} s", application)
        group.clients -= 1
        self.release_slot(info.slot)
        self._pool_registry.release(group)


def with_notice(statuses: bytes, text: str | None) -> bytes:
    """Add login_notice to a login's ParameterStatus messages. Only a UTF-8 client gets more than ASCII."""
    if text is None:
        return statuses
    encoding = "utf-8" if be.parameter_status(b"client_encoding", b"UTF8") in statuses else "ascii"
    return statuses + PgError("00000", text.encode(encoding, "replace")).notice()


def _first_name(request: StartupMessage) -> bytes:
    """The client's own application_name, without what the URL or application_name_add_host would make of it."""
    name = b""
    for key, value in request.parameters:
        if key.lower() == APPLICATION_NAME:
            return value[:MAX_NAME]
        for setting, given in (read_options(value) or ()) if key == b"options" else ():
            name = given[:MAX_NAME] if setting.lower() == APPLICATION_NAME else name
    return name
