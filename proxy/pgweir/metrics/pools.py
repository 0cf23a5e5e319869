"""The metrics that each pool has."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from pgweir.catalog.cache import CatalogCache
from pgweir.client import pool_clients
from pgweir.databases.connector import ServerConnector
from pgweir.databases.group import PoolGroup
from pgweir.databases.host_pool import HostPool
from pgweir.pool.connector import UNLIMITED
from pgweir.pool.histogram import Histogram
from pgweir.pool.slot import CloseReason, SlotState
from pgweir.runtime.aggregate import Aggregation
from pgweir.runtime.escape import decoded
from pgweir.session.pins import Pin

Value = float | Histogram


@dataclass(frozen=True)
class PoolMetric:
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    text: str
    read: Callable[[PoolGroup], Value | Mapping[str, Value]]
    label: str = ""  # what the keys are, if `read` returns a mapping
    aggregation: Aggregation = Aggregation.SUM  # of a gauge, over the workers


def _clients(group: PoolGroup) -> dict[str, int]:
    active, waiting = len(pool_clients.holders(group)), len(pool_clients.waiters(group))
    return {"idle": group.clients - active - waiting, "active": active, "waiting": waiting}


def _connections(group: PoolGroup) -> dict[str, int]:
    found = (slot.state for pool in group.client_pools for slot in pool.slots)
    states = _each([state for state in SlotState if state is not SlotState.CLOSED], found)
    return states | {"listener": len(group.listener.connector.pool.slots)}


def _by_host(group: PoolGroup, read: Callable[[HostPool], int]) -> dict[str, int]:
    return (
        {host_pool.name: read(host_pool) for host_pool in group.hosts.host_pools}
        if group.settings.url.is_multi_host
        else {}
    )


def _each(members: Iterable[Enum], found: Iterable[Enum | None] | Mapping[CloseReason, int]) -> dict[str, int]:
    """Zeros too, since a series that appears only with its first event hides that event from rate()."""
    counts: Counter[object] = Counter(found)
    return {member.value: counts[member] for member in members}


def _held(group: PoolGroup) -> dict[str, float]:
    pool_clients.book_holds(group)
    return {decoded(name): usage.seconds for name, usage in group.pool_context.stats.usage.items()}


def _longest_hold(group: PoolGroup) -> float:
    return max((time.monotonic() - slot.since for slot, _ in pool_clients.holders(group)), default=0.0)


def _drivers(group: PoolGroup, read: Callable[[ServerConnector], int]) -> int:
    return sum(map(read, group.connectors))


def _catalogs(group: PoolGroup, read: Callable[[CatalogCache], int]) -> int:
    return sum(read(host_pool.catalog) for host_pool in group.hosts.host_pools)


def _failed_pings(group: PoolGroup) -> int:
    return sum(connector.closed[CloseReason.PING_FAILED] for connector in group.hosts.connectors)


def _limit(count: int) -> float:
    return math.inf if count == UNLIMITED else count


def _routed(group: PoolGroup) -> dict[str, int]:
    pool_stats = group.pool_context.stats
    return {"standby": pool_stats.standby_reads, "primary": pool_stats.fallback_reads}


POOL_METRICS: Final = [
    PoolMetric("gauge", "clients", "Clients that are logged in.", _clients, "state"),
    PoolMetric("gauge", "clients_waiting", "Clients and logins that wait.", pool_clients.waiting),
    PoolMetric("gauge", "server_connections", "Server connections.", _connections, "state"),
    PoolMetric(
        "gauge", "host_connections", "The same, by host.", lambda s: _by_host(s, lambda at: len(at.pool.slots)), "host"
    ),
    PoolMetric("gauge", "pool_size", "The setting.", lambda s: s.settings.pool_size, aggregation=Aggregation.MAX),
    PoolMetric("gauge", "max_overflow", "The setting.", lambda s: s.settings.max_overflow, aggregation=Aggregation.MAX),
    PoolMetric(
        "gauge",
        "pool_limit",
        "The most connections the pool may have on one host.",
        lambda s: _limit(s.hosts.main.pool.limits.max_size),
        aggregation=Aggregation.MAX,
    ),
    PoolMetric(
        "gauge",
        "pool_timeout_seconds",
        "The setting.",
        lambda s: s.hosts.main.pool.limits.timeout,
        aggregation=Aggregation.MAX,
    ),
    PoolMetric(
        "gauge",
        "pool_recycle_seconds",
        "The setting.",
        lambda s: s.hosts.main.pool.limits.recycle,
        aggregation=Aggregation.MAX,
    ),
    PoolMetric("gauge", "paused", "1 while the pool is paused.", lambda s: s.paused, aggregation=Aggregation.MAX),
    PoolMetric(
        "gauge",
        "longest_wait_seconds",
        "Of the present waits.",
        lambda s: pool_clients.longest_wait(s, time.monotonic()),
        aggregation=Aggregation.MAX,
    ),
    PoolMetric(
        "gauge",
        "longest_hold_seconds",
        "Of the present holds on server connections.",
        _longest_hold,
        aggregation=Aggregation.MAX,
    ),
    PoolMetric(
        "gauge",
        "pinned_connections",
        "Connections that clients keep between transactions.",
        lambda s: _each(Pin, (client.session.pin for _, client in pool_clients.holders(s))),
        "reason",
    ),
    PoolMetric(
        "counter",
        "pins",
        "Times a client became pinned.",
        lambda s: {pin.value: s.pool_context.stats.pins[pin.value] for pin in Pin},
        "reason",
    ),
    PoolMetric("histogram", "wait_seconds", "Waits for a server connection that have ended.", lambda s: s.hosts.waits),
    PoolMetric(
        "histogram", "transaction_seconds", "Clients' transactions.", lambda s: s.pool_context.stats.transactions
    ),
    PoolMetric("counter", "held_seconds", "Time for which clients held connections.", _held, "application_name"),
    PoolMetric("counter", "transactions", "Clients' transactions.", lambda s: s.pool_context.stats.transactions.count),
    PoolMetric("counter", "queries", "Clients' queries and executions.", lambda s: s.pool_context.stats.queries),
    PoolMetric(
        "counter", "received_bytes", "From clients, after their login.", lambda s: s.pool_context.stats.received
    ),
    PoolMetric("counter", "sent_bytes", "To clients, after their login.", lambda s: s.pool_context.stats.sent),
    PoolMetric("counter", "timeouts", "Waits that reached pool_timeout.", pool_clients.timeouts),
    PoolMetric("counter", "routed_reads", "Transactions that were fit for a standby.", _routed, "to"),
    PoolMetric(
        "counter", "host_reads", "Those given to each standby.", lambda s: _by_host(s, lambda at: at.reads), "host"
    ),
    PoolMetric("counter", "read_retries", "Those run again on the primary.", lambda s: s.pool_context.stats.reruns),
    PoolMetric(
        "counter", "switches", "Times a connection got other settings.", lambda s: s.pool_context.stats.switches
    ),
    PoolMetric(
        "counter", "state_checks", "Times a session was read back.", lambda s: s.pool_context.stats.state_checks
    ),
    PoolMetric(
        "counter",
        "sequence_reads",
        "Times currval and lastval were read.",
        lambda s: s.pool_context.stats.sequence_reads,
    ),
    PoolMetric(
        "counter", "catalog_checks", "Checks of the catalog for changes.", lambda s: _catalogs(s, lambda c: c.checks)
    ),
    PoolMetric("counter", "catalog_reads", "Those that found one.", lambda s: _catalogs(s, lambda c: c.reads)),
    PoolMetric(
        "gauge",
        "catalog_unreadable",
        "1 while the catalog cannot be read.",
        lambda s: any(site.catalog.failure for site in s.hosts.host_pools),
        aggregation=Aggregation.MAX,
    ),
    PoolMetric(
        "counter", "statement_cache_hits", "Binds that found their statement.", lambda s: s.pool_context.stats.hits
    ),
    PoolMetric(
        "counter", "statement_cache_misses", "Statements prepared again.", lambda s: s.pool_context.stats.misses
    ),
    PoolMetric("counter", "server_connects", "Server connections opened.", lambda s: _drivers(s, lambda d: d.opened)),
    PoolMetric("counter", "server_connect_failures", "Failed tries.", lambda s: _drivers(s, lambda d: d.failed)),
    PoolMetric("counter", "ping_failures", "Failed pre-pings.", _failed_pings),
    PoolMetric(
        "counter",
        "server_closes",
        "Server connections closed.",
        lambda s: _each(CloseReason, sum((driver.closed for driver in s.connectors), Counter[CloseReason]())),
        "reason",
    ),
]
