"""The metrics that each pool has."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from pgweir.admin import census
from pgweir.admin.merging import How
from pgweir.admin.terminal import decoded
from pgweir.catalog.cache import CatalogCache
from pgweir.cluster.driver import ServerDriver
from pgweir.cluster.service import Service
from pgweir.cluster.site import Site
from pgweir.pool.histogram import Histogram
from pgweir.pool.ports import UNLIMITED
from pgweir.pool.slot import Reason, State
from pgweir.session.state import Pin

Value = float | Histogram


@dataclass(frozen=True)
class PoolMetric:
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    text: str
    read: Callable[[Service], Value | Mapping[str, Value]]
    label: str = ""  # what the keys are, if `read` returns a mapping
    how: How = How.SUM  # of a gauge, over the workers


def _clients(service: Service) -> dict[str, int]:
    active, waiting = len(census.holders(service)), len(census.waiters(service))
    return {"idle": service.clients - active - waiting, "active": active, "waiting": waiting}


def _connections(service: Service) -> dict[str, int]:
    found = (slot.state for pool in service.client_pools for slot in pool.slots)
    states = _each([state for state in State if state is not State.GONE], found)
    return states | {"listener": len(service.listener.driver.pool.slots)}


def _by_host(service: Service, read: Callable[[Site], int]) -> dict[str, int]:
    return {site.name: read(site) for site in service.pools.sites} if service.settings.url.several else {}


def _each(members: Iterable[Enum], found: Iterable[Enum | None] | Mapping[Reason, int]) -> dict[str, int]:
    """Zeros too, since a series that appears only with its first event hides that event from rate()."""
    counts: Counter[object] = Counter(found)
    return {member.value: counts[member] for member in members}


def _held(service: Service) -> dict[str, float]:
    census.book_holds(service)
    return {decoded(name): usage.seconds for name, usage in service.commons.tally.usage.items()}


def _longest_hold(service: Service) -> float:
    return max((time.monotonic() - slot.since for slot, _ in census.holders(service)), default=0.0)


def _drivers(service: Service, read: Callable[[ServerDriver], int]) -> int:
    return sum(map(read, service.drivers))


def _catalogs(service: Service, read: Callable[[CatalogCache], int]) -> int:
    return sum(read(site.catalog) for site in service.pools.sites)


def _failed_pings(service: Service) -> int:
    return sum(driver.closed[Reason.PING_FAILED] for driver in service.pools.drivers)


def _limit(count: int) -> float:
    return math.inf if count == UNLIMITED else count


def _routed(service: Service) -> dict[str, int]:
    tally = service.commons.tally
    return {"standby": tally.standby_reads, "primary": tally.fallback_reads}


POOL_METRICS: Final = [
    PoolMetric("gauge", "clients", "Clients that are logged in.", _clients, "state"),
    PoolMetric("gauge", "clients_waiting", "Clients and logins that wait.", census.waiting),
    PoolMetric("gauge", "server_connections", "Server connections.", _connections, "state"),
    PoolMetric(
        "gauge", "host_connections", "The same, by host.", lambda s: _by_host(s, lambda at: len(at.pool.slots)), "host"
    ),
    PoolMetric("gauge", "pool_size", "The setting.", lambda s: s.settings.pool_size, how=How.MOST),
    PoolMetric("gauge", "max_overflow", "The setting.", lambda s: s.settings.max_overflow, how=How.MOST),
    PoolMetric(
        "gauge",
        "pool_limit",
        "The most connections the pool may have on one host.",
        lambda s: _limit(s.pools.main.pool.limits.most),
        how=How.MOST,
    ),
    PoolMetric(
        "gauge", "pool_timeout_seconds", "The setting.", lambda s: s.pools.main.pool.limits.timeout, how=How.MOST
    ),
    PoolMetric(
        "gauge", "pool_recycle_seconds", "The setting.", lambda s: s.pools.main.pool.limits.recycle, how=How.MOST
    ),
    PoolMetric("gauge", "paused", "1 while the pool is paused.", lambda s: s.paused, how=How.MOST),
    PoolMetric(
        "gauge",
        "longest_wait_seconds",
        "Of the present waits.",
        lambda s: census.longest_wait(s, time.monotonic()),
        how=How.MOST,
    ),
    PoolMetric(
        "gauge", "longest_hold_seconds", "Of the present holds on server connections.", _longest_hold, how=How.MOST
    ),
    PoolMetric(
        "gauge",
        "pinned_connections",
        "Connections that clients keep between transactions.",
        lambda s: _each(Pin, (session.pin for session in s.commons.pinning)),
        "reason",
    ),
    PoolMetric(
        "counter",
        "pins",
        "Times a client became pinned.",
        lambda s: {pin.value: s.commons.tally.pins[pin.value] for pin in Pin},
        "reason",
    ),
    PoolMetric("histogram", "wait_seconds", "Waits for a server connection that have ended.", lambda s: s.pools.waits),
    PoolMetric("histogram", "transaction_seconds", "Clients' transactions.", lambda s: s.commons.tally.transactions),
    PoolMetric("counter", "held_seconds", "Time for which clients held connections.", _held, "application_name"),
    PoolMetric("counter", "transactions", "Clients' transactions.", lambda s: s.commons.tally.transactions.count),
    PoolMetric("counter", "queries", "Clients' queries and executions.", lambda s: s.commons.tally.queries),
    PoolMetric("counter", "received_bytes", "From clients, after their login.", lambda s: s.commons.tally.received),
    PoolMetric("counter", "sent_bytes", "To clients, after their login.", lambda s: s.commons.tally.sent),
    PoolMetric("counter", "timeouts", "Waits that reached pool_timeout.", census.timeouts),
    PoolMetric("counter", "routed_reads", "Transactions that were fit for a standby.", _routed, "to"),
    PoolMetric(
        "counter", "host_reads", "Those given to each standby.", lambda s: _by_host(s, lambda at: at.reads), "host"
    ),
    PoolMetric("counter", "read_retries", "Those run again on the primary.", lambda s: s.commons.tally.reruns),
    PoolMetric("counter", "switches", "Times a connection got other settings.", lambda s: s.commons.tally.switches),
    PoolMetric("counter", "state_checks", "Times a session was read back.", lambda s: s.commons.tally.inquiries),
    PoolMetric(
        "counter", "sequence_reads", "Times currval and lastval were read.", lambda s: s.commons.tally.sequence_reads
    ),
    PoolMetric(
        "counter", "catalog_checks", "Checks of the catalog for changes.", lambda s: _catalogs(s, lambda c: c.checks)
    ),
    PoolMetric("counter", "catalog_reads", "Those that found one.", lambda s: _catalogs(s, lambda c: c.reads)),
    PoolMetric(
        "gauge",
        "catalog_unreadable",
        "1 while the catalog cannot be read.",
        lambda s: any(site.catalog.failure for site in s.pools.sites),
        how=How.MOST,
    ),
    PoolMetric("counter", "statement_cache_hits", "Binds that found their statement.", lambda s: s.commons.tally.hits),
    PoolMetric("counter", "statement_cache_misses", "Statements prepared again.", lambda s: s.commons.tally.misses),
    PoolMetric("counter", "server_connects", "Server connections opened.", lambda s: _drivers(s, lambda d: d.opened)),
    PoolMetric("counter", "server_connect_failures", "Failed tries.", lambda s: _drivers(s, lambda d: d.failed)),
    PoolMetric("counter", "ping_failures", "Failed pre-pings.", _failed_pings),
    PoolMetric(
        "counter",
        "server_closes",
        "Server connections closed.",
        lambda s: _each(Reason, sum((driver.closed for driver in s.drivers), Counter[Reason]())),
        "reason",
    ),
]
