"""The SHOW commands that PgBouncer 1.25 has, with its columns and their types."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Final

from pgweir.admin import census
from pgweir.admin.console.table import Row, Scene, Table
from pgweir.admin.instance import VERSION
from pgweir.admin.reload import NEED_A_RESTART
from pgweir.admin.statistics import COUNTS, Period
from pgweir.client.visit import Visit
from pgweir.config.load import TOP_LEVEL
from pgweir.config.model import Database, PoolSettings, Section
from pgweir.config.values import as_name, as_text
from pgweir.net.line import Line
from pgweir.pool.slot import State
from pgweir.server.connection import ServerConnection

SOCKET_COLUMNS: Final = """type user database replication state addr port:int4 local_addr local_port:int4 connect_time
    request_time wait:int4 wait_us:int4 close_needed:int4 ptr link remote_pid:int4 tls application_name
    prepared_statements:int4 id:int8"""
SERVER_STATES: Final = {State.IDLE: "idle", State.PINGING: "tested", State.LENT: "active", State.CLOSING: "used"}
TOTALS: Final = """server_assignment_count xact_count query_count client_bytes server_bytes xact_time query_time
    wait_time ps_client_parse_count ps_server_parse_count ps_bind_count""".split()


def _pools(scene: Scene) -> Iterator[Row]:
    for service in scene.instance.cluster.in_use():
        waiting, states = len(census.waiters(service)), Counter(slot.state for slot in service.slots)
        servers = [slot.connection for slot in service.slots if isinstance(slot.connection, ServerConnection)]
        cancels = [server.cancels for server in servers if server.cancels]
        yield (
            *(service.name, service.user, service.clients - waiting, waiting, sum(cancels), 0),
            *(states[State.LENT], sum(cancels), len(cancels), states[State.IDLE], states[State.CLOSING]),
            *(states[State.PINGING], states[State.OPENING], *_split(census.longest_wait(service, time.monotonic()))),
            *(service.realm.settings.pool_mode, None),
        )
    yield scene.name, scene.name, len(scene.visitors), *[0] * 12, "statement", None


def _clients(scene: Scene) -> Iterator[Row]:
    for client in scene.instance.reception.roster.everyone():
        visit, session, server = client.visit, client.session, client.server
        state = "waiting" if client.waiting else "idle" if server is None else "active"
        yield (
            *("C", visit.user, visit.database, "none", state, *_place(visit.line)),
            _moment(max(session.meter.asked_at, client.since, visit.line.opened_at)),
            *_split(time.monotonic() - client.since if client.waiting else 0),
            *(0, _pointer(visit.line), _pointer(None if server is None else server.login.stream.line), 0),
            *(visit.line.encryption(), session.application, len(session.statements.by_name), visit.line.number),
        )
    yield from map(_visitor, scene.visitors)


def _visitor(visit: Visit) -> Row:
    line = visit.line
    return (
        *("C", visit.user, visit.database, "none", "idle", *_place(line), _moment(line.opened_at)),
        *(0, 0, 0, _pointer(line), "", 0, line.encryption(), "", 0, line.number),
    )


def _servers(scene: Scene) -> Iterator[Row]:
    for service in scene.instance.cluster.with_connections():
        for slot in service.slots:
            server, client = slot.connection, census.holder_of(slot)
            if isinstance(server, ServerConnection) and slot.state in SERVER_STATES:
                line = server.login.stream.line
                yield (
                    *("S", service.user, service.name, "none", SERVER_STATES[slot.state], *_place(line)),
                    _moment(max(slot.since, line.opened_at, client.session.meter.asked_at if client else 0)),
                    *(0, 0, slot.retired, _pointer(line), _pointer(client.visit.line if client else None)),
                    *(census.backend_pid(server), line.encryption()),
                    *(server.backend.reported.get(b"application_name", b""), server.backend.statements.size),
                    line.number,
                )


def _place(line: Line) -> Row:
    far, near = line.ends()
    return *far, *near, _moment(line.opened_at)


def _pointer(line: Line | None) -> str:
    return "" if line is None else hex(line.number)


def _moment(monotonic: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(time.time() - time.monotonic() + monotonic))


def _split(seconds: float) -> tuple[int, int]:
    return divmod(round(seconds * 1e6), 1_000_000)


def _databases(scene: Scene) -> Iterator[Row]:
    cluster, switches = scene.instance.cluster, scene.instance.cluster.switches
    realms, connections = dict(cluster.realms), Counter[bytes]()
    for service in cluster.in_use():
        realms.setdefault(service.key[0], service.realm)
        connections[service.key[0]] += len(service.slots)
    for name, realm in sorted(realms.items()):
        settings, budget = realm.settings, cluster.budgets.get(realm.server)
        yield (
            *(name, settings.url.address.host, settings.url.address.port, realm.target or name),
            realm.url_user if settings.server_user == "url" else None,
            *(settings.pool_size, 0, settings.max_overflow, max(settings.pool_recycle, 0), settings.pool_mode, None),
            *(_most_connections(settings, budget.limit if budget else 0), connections[name]),
            *(settings.max_database_clients, scene.instance.reception.capacity.of_database[name]),
            *(switches.is_paused(name), name in switches.disabled),
        )
    yield scene.name, None, 0, scene.name, None, 0, 0, 0, 0, "statement", None, 0, 0, 0, len(scene.visitors), 0, 0


def _most_connections(settings: Database, cap: int) -> int:
    """Each user has a pool, so in general only the server's cap bounds a database."""
    one_pool = settings.server_user == "url" and settings.pool_size and settings.max_overflow >= 0
    return min(cap, settings.pool_size + settings.max_overflow) if one_pool else cap


def _users(scene: Scene) -> Iterator[Row]:
    cluster, capacity = scene.instance.cluster, scene.instance.reception.capacity
    connections = Counter[bytes]()
    for service in cluster.in_use():
        connections[service.driver.account.user] += len(service.slots)
    for name in _user_names(scene):
        yield name, "", "", None, 0, connections[name], capacity.most_for(name), capacity.of_user[name]


def _user_names(scene: Scene) -> list[bytes]:
    cluster, config = scene.instance.cluster, scene.instance.cluster.config
    names = [*map(as_name, [*config.users, *config.admin_users, *config.stats_users]), *cluster.directory.secrets()]
    names += [realm.url_user for realm in cluster.realms.values() if realm.url_user]
    return list(dict.fromkeys([*names, *scene.instance.reception.capacity.of_user]))


def _lists(scene: Scene) -> Iterator[Row]:
    cluster, reception = scene.instance.cluster, scene.instance.reception
    services = cluster.in_use()
    yield from {
        "databases": len(cluster.realms.keys() | {service.key[0] for service in services}) + 1,
        "users": len(_user_names(scene)),
        "peers": 0,
        "pools": len(services) + 1,
        "peer_pools": 0,
        "free_clients": 0,
        "used_clients": len(reception.roster.by_key) + len(scene.visitors),
        "login_clients": len(reception.capacity.pending),
        "free_servers": 0,
        "used_servers": sum(len(service.slots) for service in services),
        **dict.fromkeys(["dns_names", "dns_zones", "dns_queries", "dns_pending"], 0),
    }.items()


def _config(scene: Scene) -> Iterator[Row]:
    config = scene.instance.cluster.config
    sections: dict[str, Section] = dict.fromkeys(TOP_LEVEL, config)
    sections |= dict.fromkeys(PoolSettings.model_fields, config.defaults)
    for key, section in sorted(sections.items()):
        default = as_text(type(section).model_fields[key].default)
        yield key, section.shown(key), default, "no" if key in NEED_A_RESTART else "yes"


def _state(scene: Scene) -> list[Row]:
    paused = scene.instance.cluster.switches.all_paused
    return [("active", "no" if paused else "yes"), ("paused", "yes" if paused else "no"), ("suspended", "no")]


def _version(scene: Scene) -> list[Row]:
    """Exporters choose their columns by the first number here."""
    return [[f"PgBouncer 1.25.0 console of {VERSION}" if scene.name == b"pgbouncer" else VERSION]]


def _stats_table(totals: list[str], averages: list[str]) -> Table:
    async def rows(scene: Scene) -> Iterator[Row]:
        periods = await scene.instance.statistics.by_database()
        return (
            [name, *(period.total_row() if totals else []), *(period.average_row() if averages else [])]
            for name, period in (periods | {scene.name.decode(): Period()}).items()
        )

    return Table(" ".join(["database", *(f"{name}:numeric" for name in totals + averages)]), rows)


async def _totals(scene: Scene) -> Iterator[Row]:
    whole = Period()
    for period in (await scene.instance.statistics.by_database()).values():
        whole.totals.update(period.totals)
        whole.recent.update(period.recent)
        whole.seconds = period.seconds
    names = [f"{kind}_{name}" for kind in ("total", "avg") for name in TOTALS]
    return zip(names, whole.total_row() + whole.average_row(), strict=True)


_WITH_BYTES: Final = [f"bytes_{name}" if name in ("received", "sent") else name for name in COUNTS]
BOUNCER_TABLES: Final = {
    "POOLS": Table(
        """database user cl_active:int4 cl_waiting:int4 cl_active_cancel_req:int4 cl_waiting_cancel_req:int4
        sv_active:int4 sv_active_cancel:int4 sv_being_canceled:int4 sv_idle:int4 sv_used:int4 sv_tested:int4
        sv_login:int4 maxwait:int4 maxwait_us:int4 pool_mode load_balance_hosts""",
        _pools,
    ),
    "CLIENTS": Table(SOCKET_COLUMNS, _clients),
    "SERVERS": Table(SOCKET_COLUMNS, _servers),
    "DATABASES": Table(
        """name host port:int4 database force_user pool_size:int4 min_pool_size:int4 reserve_pool_size:int4
        server_lifetime:int4 pool_mode load_balance_hosts max_connections:int4 current_connections:int4
        max_client_connections:int4 current_client_connections:int4 paused:int4 disabled:int4""",
        _databases,
    ),
    "USERS": Table(
        """name pool_size reserve_pool_size pool_mode max_user_connections:int4 current_connections:int4
        max_user_client_connections:int4 current_client_connections:int4""",
        _users,
    ),
    "STATS": _stats_table(
        [f"total_{name}" for name in COUNTS], [f"avg_{name}".replace("received", "recv") for name in COUNTS]
    ),
    "STATS_TOTALS": _stats_table(_WITH_BYTES, []),
    "STATS_AVERAGES": _stats_table([], [*_WITH_BYTES[:-3], *(f"avg_{name}" for name in COUNTS[-3:])]),
    "TOTALS": Table("name value:numeric", _totals),
    "LISTS": Table("list items:int4", _lists),
    "CONFIG": Table("key value default changeable", _config),
    "STATE": Table("key value", _state),
    "VERSION": Table("version", _version),
}
