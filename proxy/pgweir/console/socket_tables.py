"""PgBouncer's SHOW commands that list connections."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Final

from pgweir.client import pool_clients
from pgweir.client.info import ClientInfo
from pgweir.console.table import Row, Table, WorkerContext
from pgweir.net.connection_info import ConnectionInfo
from pgweir.pool.slot import SlotState
from pgweir.server.connection import servers_in

SOCKET_COLUMNS: Final = """type user database replication state addr port:int4 local_addr local_port:int4 connect_time
    request_time wait:int4 wait_us:int4 close_needed:int4 ptr link remote_pid:int4 tls application_name
    prepared_statements:int4 id:int8"""
SERVER_STATES: Final = {
    SlotState.IDLE: "idle",
    SlotState.PINGING: "tested",
    SlotState.ACTIVE: "active",
    SlotState.CLOSING: "used",
}
# Positions in PgBouncer's buffers, which pgweir does not have.
BUFFER_COLUMNS: Final = "recv_pos pkt_pos pkt_remain send_pos send_remain pkt_avail send_avail".split()
STATE: Final = 4


def _clients(context: WorkerContext) -> Iterator[Row]:
    for client in context.proxy.login_handler.client_registry.all():
        info, session, server = client.info, client.session, client.server
        state = "waiting" if client.waiting else "idle" if server is None else "active"
        yield (
            *("C", info.user, info.database, "none", state, *_place(info.connection_info)),
            moment(max(session.client_stats.asked_at, client.since, info.connection_info.opened_at)),
            *in_two(time.monotonic() - client.since if client.waiting else 0),
            *(
                0,
                _pointer(info.connection_info),
                _pointer(None if server is None else server.login.stream.connection_info),
                0,
            ),
            *(
                info.connection_info.encryption(),
                session.application,
                len(session.statements.by_name),
                info.connection_info.number,
            ),
        )
    yield from map(_visitor, context.console_clients)


def _visitor(info: ClientInfo) -> Row:
    connection_info = info.connection_info
    return (
        *("C", info.user, info.database, "none", "idle", *_place(connection_info), moment(connection_info.opened_at)),
        *(0, 0, 0, _pointer(connection_info), "", 0, connection_info.encryption(), "", 0, connection_info.number),
    )


def _servers(context: WorkerContext) -> Iterator[Row]:
    for group in context.proxy.pool_registry.with_connections():
        for server in servers_in(group.slots):
            slot, client = server.slot, pool_clients.holder_of(server.slot)
            if slot.state in SERVER_STATES:
                connection_info = server.login.stream.connection_info
                yield (
                    *("S", group.user, group.name, "none", SERVER_STATES[slot.state], *_place(connection_info)),
                    moment(
                        max(
                            slot.since, connection_info.opened_at, client.session.client_stats.asked_at if client else 0
                        )
                    ),
                    *(
                        0,
                        0,
                        slot.retired,
                        _pointer(connection_info),
                        _pointer(client.info.connection_info if client else None),
                    ),
                    *(pool_clients.backend_pid(server), connection_info.encryption()),
                    *(server.backend.reported.get(b"application_name", b""), server.backend.statements.size),
                    connection_info.number,
                )


def _place(connection_info: ConnectionInfo) -> Row:
    far, near = connection_info.ends()
    return *far, *near, moment(connection_info.opened_at)


def _pointer(connection_info: ConnectionInfo | None) -> str:
    return "" if connection_info is None else hex(connection_info.number)


def moment(monotonic: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(time.time() - time.monotonic() + monotonic))


def in_two(seconds: float) -> tuple[int, int]:
    """Whole seconds, and microseconds."""
    return divmod(round(seconds * 1e6), 1_000_000)


def _sockets(context: WorkerContext) -> Iterable[Row]:
    return ((*row, *[0] * len(BUFFER_COLUMNS)) for row in itertools.chain(_clients(context), _servers(context)))


def _active_sockets(context: WorkerContext) -> Iterable[Row]:
    return (row for row in _sockets(context) if row[STATE] != "idle")


_WITH_BUFFERS: Final = " ".join([SOCKET_COLUMNS, *(f"{name}:int4" for name in BUFFER_COLUMNS)])
SOCKET_TABLES: Final = {
    "CLIENTS": Table(SOCKET_COLUMNS, _clients, True),
    "SERVERS": Table(SOCKET_COLUMNS, _servers, True),
    "SOCKETS": Table(_WITH_BUFFERS, _sockets, True),
    "ACTIVE_SOCKETS": Table(_WITH_BUFFERS, _active_sockets, True),
}
