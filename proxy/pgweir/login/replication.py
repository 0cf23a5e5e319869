"""The end of a replication client's login, which waits for its walsender."""

import asyncio
from dataclasses import replace

from pgweir.client.info import ClientSlot
from pgweir.client.replication import ReplicationClient
from pgweir.config.values import as_name
from pgweir.databases.group import PoolGroup
from pgweir.databases.registry import PoolRegistry
from pgweir.login.sessions import ClientSessions
from pgweir.login.startup import PendingLogin
from pgweir.server.connection import LOST
from pgweir.wire import backend as be
from pgweir.wire.errors import FEATURE_NOT_SUPPORTED, own_error
from pgweir.wire.startup import PHYSICAL, StartupMessage, replication_key


def with_known_database(request: StartupMessage, pool_registry: PoolRegistry) -> StartupMessage:
    """PostgreSQL ignores a physical client's database name. So does pgweir, if only one server could be meant."""
    config = pool_registry.config
    if request.replication != PHYSICAL or pool_registry.auth_for(request.database) is not None:
        return request
    # PgBouncer admits only the names that it lists, and so must its files here.
    if config.error_style == "pgbouncer" or len({each.url.servers for each in config.databases.values()}) != 1:
        return request
    return replace(request, database=as_name(next(iter(config.databases))))


async def connect(
    sessions: ClientSessions, pending: PendingLogin, request: StartupMessage, slot: ClientSlot, group: PoolGroup
) -> ReplicationClient:
    """Returns a client that has its walsender. The caller must close it, or pass it to `start`."""
    if not group.settings.allow_simple_queries:
        raise own_error(FEATURE_NOT_SUPPORTED, "replication needs the simple protocol (allow_simple_queries)")
    info = sessions.info_for(pending.stream.connection_info, pending.peer, request, slot)
    client = ReplicationClient(info, group, request.replication, replication_key(request, info.connection_info.number))
    waiting, leaving = asyncio.create_task(client.wait_for_server()), asyncio.create_task(pending.stream.until_ended())
    try:
        await asyncio.wait([waiting, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            raise ConnectionResetError("the connection was closed")
        waiting.result()
        if client.server is None:
            raise LOST.copy()
    except BaseException:
        client.close(b"")
        raise
    finally:
        waiting.cancel()
        leaving.cancel()
    return client


def start(sessions: ClientSessions, pending: PendingLogin, client: ReplicationClient) -> None:
    assert client.server is not None
    statuses = be.parameter_statuses(client.server.backend.reported)
    sessions.start_replication(pending.stream.link, client, pending.auth_ok_messages, statuses)
    pending.stream.hand_over(client)
