"""Prometheus metrics, read from plain counters when they are scraped."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Final
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pgweir.client.login import Reception
from pgweir.cluster.cluster import Cluster
from pgweir.cluster.service import Service
from pgweir.config.address import Address
from pgweir.pool.slot import Reason, State
from pgweir.session.state import Pin

POOL_LABELS: Final = ["database", "user"]
SCRAPE_DEADLINE: Final = 10.0

Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
PER_POOL: Final[list[tuple[Family, str, str, Callable[[Service], float]]]] = [
    (GaugeMetricFamily, "clients", "Clients that are logged in.", lambda s: s.clients),
    (GaugeMetricFamily, "clients_waiting", "Clients waiting for a server connection.", lambda s: s.pool.waiters.length),
    (CounterMetricFamily, "transactions", "Clients' transactions that have ended.", lambda s: s.commons.transactions),
    (CounterMetricFamily, "switches", "Times a connection was given other settings.", lambda s: s.commons.switches),
    (CounterMetricFamily, "state_checks", "Times a server was asked about a session.", lambda s: s.commons.inquiries),
    (CounterMetricFamily, "waits", "Waits for a server connection that have ended.", lambda s: s.pool.waits),
    (CounterMetricFamily, "wait_seconds", "Time spent in those waits.", lambda s: s.pool.wait_seconds),
    (CounterMetricFamily, "timeouts", "Waits that reached pool_timeout.", lambda s: s.pool.timeouts),
    (CounterMetricFamily, "server_connects", "Server connections opened.", lambda s: s.driver.opened),
    (CounterMetricFamily, "server_connect_failures", "Failed tries to open one.", lambda s: s.driver.failed),
]


class Metrics(Collector):
    def __init__(self, cluster: Cluster, reception: Reception) -> None:
        self._cluster = cluster
        self._reception = reception
        self._loop = asyncio.get_running_loop()

    def serve(self, address: Address) -> WSGIServer:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return start_http_server(address.port, address.host, registry)[0]

    def collect(self) -> Iterable[Metric]:
        # This runs in the HTTP server's thread. Only the event loop sees the counters at one instant.
        return asyncio.run_coroutine_threadsafe(self._snapshot(), self._loop).result(SCRAPE_DEADLINE)

    async def _snapshot(self) -> list[Metric]:
        return [*self._pools(), *self._servers()]

    def _pools(self) -> Iterator[Metric]:
        services = {(service.name, service.user): service for service in self._cluster.services.values()}
        for family, name, text, read in PER_POOL:
            metric = family(f"pgweir_{name}", text, labels=POOL_LABELS)
            for labels, service in services.items():
                metric.add_metric(labels, read(service))
            yield metric
        states = GaugeMetricFamily("pgweir_server_connections", "Server connections.", labels=[*POOL_LABELS, "state"])
        closes = CounterMetricFamily(
            "pgweir_server_closes", "Server connections closed.", labels=[*POOL_LABELS, "reason"]
        )
        pins = GaugeMetricFamily("pgweir_pinned_connections", "Pinned connections.", labels=[*POOL_LABELS, "reason"])
        for labels, service in services.items():
            pinned = Counter(session.pin for session in service.commons.pinning)
            for pin in Pin:
                pins.add_metric([*labels, pin.value], pinned[pin])
            states.add_metric([*labels, "listener"], len(service.listener.driver.pool.slots))
            counts = Counter(slot.state for slot in service.pool.slots)
            for state in State:
                if state is not State.GONE:
                    states.add_metric([*labels, state.value], counts[state])
            for reason in Reason:
                closes.add_metric([*labels, reason.value], service.driver.closed[reason])
        yield states
        yield closes
        yield pins

    def _servers(self) -> Iterator[Metric]:
        limits = GaugeMetricFamily("pgweir_max_server_connections", "The cap in force on a server.", labels=["server"])
        for address, budget in self._cluster.budgets.items():
            limits.add_metric([str(address)], budget.limit)
        yield limits
        yield CounterMetricFamily("pgweir_refused_logins", "Logins refused.", self._reception.refused_logins)
