"""Prometheus metrics, read from plain counters when they are scraped."""

import asyncio
import itertools
import platform
from collections.abc import Iterable, Iterator, Mapping
from typing import Final

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pgweir import __version__
from pgweir.admin.instance import COMPILED, Instance
from pgweir.admin.pace import Pace
from pgweir.admin.pool_metrics import POOL_METRICS, Value
from pgweir.client.refusal import Refusal
from pgweir.pool.histogram import BOUNDS, Histogram

SAMPLES_AT_ONCE: Final = 200
BUCKETS: Final = [*map(str, BOUNDS), "+Inf"]


class _Given(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


async def scrape(instance: Instance) -> bytes:
    # Counting 10,000 open files takes 10 ms, nearly all of it without the GIL.
    of_process = await asyncio.to_thread(lambda: list(ProcessCollector(registry=None).collect()))
    pace = Pace()
    parts = [generate_latest(_Given([*_of_instance(instance), *of_process]))]
    services = {(service.name, service.user): service for service in instance.cluster.in_use()}
    for each in POOL_METRICS:
        metric = Metric(f"pgweir_{each.name}", each.text, each.kind)
        heading = generate_latest(_Given([metric]))
        parts.append(heading)
        for count, ((database, user), service) in enumerate(services.items(), 1):
            labels, value = {"database": database, "user": user}, each.read(service)
            for key, part in value.items() if isinstance(value, Mapping) else [("", value)]:
                _add(metric, labels | {each.label: key} if each.label else labels, part)
                if len(metric.samples) >= SAMPLES_AT_ONCE:
                    parts.append(_take_samples(metric, heading))
                    await pace.breathe()
            if count == len(services):
                parts.append(_take_samples(metric, heading))
            await pace.breathe()
    return b"".join(parts)


def _take_samples(metric: Metric, heading: bytes) -> bytes:
    lines = generate_latest(_Given([metric])).removeprefix(heading)
    metric.samples.clear()
    return lines


def _add(metric: Metric, labels: dict[str, str], value: Value) -> None:
    if not isinstance(value, Histogram):
        metric.add_sample(f"{metric.name}_total" if metric.type == "counter" else metric.name, labels, value)
        return
    for bound, count in zip(BUCKETS, itertools.accumulate(value.counts()), strict=True):
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
    metric.add_sample(f"{metric.name}_count", labels, value.count)
    metric.add_sample(f"{metric.name}_sum", labels, value.seconds)


def _of_instance(instance: Instance) -> Iterator[Metric]:
    reception, reloader = instance.reception, instance.reloader
    build = {"version": __version__, "compiled": str(COMPILED).lower(), "python": platform.python_version()}
    for name, text, labels, value in [
        ("build_info", "Always 1.", build, 1),
        ("max_client_connections", "The limit in force.", {}, reception.capacity.most_clients),
        ("pending_logins", "Connections that have yet to authenticate.", {}, len(reception.capacity.pending)),
        ("draining", "1 from SIGTERM on.", {}, instance.shutdown.begun),
        ("last_reload_successful", "0 if the latest reload changed nothing.", {}, reloader.last_succeeded),
    ]:
        gauge = GaugeMetricFamily(f"pgweir_{name}", text)
        _add(gauge, labels, value)
        yield gauge
    limits = GaugeMetricFamily("pgweir_max_server_connections", "The cap in force on a server.", labels=["server"])
    used = GaugeMetricFamily("pgweir_budget_used_connections", "Open or reserved under that cap.", labels=["server"])
    for address, budget in instance.cluster.budgets.items():
        limits.add_metric([str(address)], budget.limit)
        used.add_metric([str(address)], budget.used + budget.reserved)
    refusals = CounterMetricFamily("pgweir_refused_logins", "Logins refused.", labels=["reason"])
    for reason in Refusal:
        refusals.add_metric([reason.value], reception.refusals[reason])
    reloads = CounterMetricFamily("pgweir_reloads", "Reloads of the configuration.", labels=["result"])
    reloads.add_metric(["success"], reloader.successes)
    reloads.add_metric(["failure"], reloader.failures)
    lags = Metric("pgweir_event_loop_lag_seconds", "How late a timer fires.", "histogram")
    _add(lags, {}, instance.lags)
    yield from (limits, used, refusals, reloads, lags)
