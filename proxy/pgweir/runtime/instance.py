"""A running pgweir as operators see it: one whole, however many workers it has."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Final, cast

from pgweir import __version__
from pgweir.client import connection
from pgweir.config.address import Address
from pgweir.config.source import ConfigSource
from pgweir.databases.pause import PauseState
from pgweir.health.monitor import HostMonitor
from pgweir.health.view import Views
from pgweir.net.poller import poller_of, transport_name
from pgweir.net.rpc import GoneError, RpcProxy
from pgweir.runtime.aggregate import Aggregation, Aggregator, Row
from pgweir.runtime.reload import Reloader
from pgweir.runtime.server import ProxyServer
from pgweir.runtime.shutdown import Shutdown
from pgweir.runtime.statistics import COUNTS, Period, Totals

if TYPE_CHECKING:
    from pgweir.fleet.agent import FleetAgent

COMPILED: Final = not connection.__file__.endswith(".py")
AS_PGBOUNCER: Final = "PgBouncer 1.25.0 console of "  # exporters choose their columns by the first number
SHOWN_WITHOUT_AFTER: Final = 3.0  # seconds that a table waits for a worker


def version(transport: str | None = None) -> str:
    """`transport` is the setting. Without it, the one in use is named."""
    name = poller_of(asyncio.get_running_loop()).name if transport is None else transport_name(transport)
    return f"pgweir {__version__} ({'compiled' if COMPILED else 'not compiled'}, {name})"


class Instance:
    def __init__(self, source: ConfigSource, workers: int) -> None:
        self.workers = workers
        self.replacements = 0
        self.proxies: dict[int, RpcProxy[ProxyServer]] = {}  # each start of a worker has a number of its own
        self.unresponsive: set[int] = set()  # those that have stopped answering
        self.pause_state = PauseState()
        self.fleet: FleetAgent | None = None
        self.monitor = HostMonitor()
        self.monitor.callbacks.append(self._send_views)
        self.reloader = Reloader(source, self)
        self.shutdown = Shutdown(self)
        self._aggregators: dict[Hashable, Aggregator] = {}
        self._turns: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def call_all(
        self, job: Callable[..., Any], *arguments: object, timeout: float | None = None, skipping: Collection[int] = ()
    ) -> dict[int, Any]:
        """Each relay's result, but for those that die or take too long. An error is raised once all have answered."""

        async def ask(number: int, proxy: RpcProxy[ProxyServer]) -> None:
            with contextlib.suppress(GoneError, TimeoutError):
                async with asyncio.timeout(timeout):
                    results[number] = await proxy.call(job, *arguments)

        results: dict[int, Any] = {}
        outcomes = await asyncio.gather(
            *(ask(*each) for each in self.proxies.items() if each[0] not in skipping), return_exceptions=True
        )
        for error in filter(None, outcomes):
            raise error
        return dict(sorted(results.items()))

    async def aggregate_rows(
        self, aggregations: Sequence[Aggregation], job: Callable[..., Any], *arguments: Hashable
    ) -> list[Row]:
        """The rows that `job` gives on every relay."""
        if self.workers == 1:
            return cast(list[Row], await self.proxies[0].call(job, *arguments))
        async with self._turns[job, arguments]:
            tables = await self.call_all(job, *arguments, timeout=SHOWN_WITHOUT_AFTER, skipping=self.unresponsive)
            return self._aggregators.setdefault((job, arguments), Aggregator(aggregations)).merge(tables)

    async def periods(self) -> dict[str, Period]:
        """By database."""
        size = len(COUNTS)
        rows = await self.aggregate_rows(
            [Aggregation.KEY, Aggregation.MAX, *[Aggregation.COUNTER] * size, *[Aggregation.SUM] * size], _period_rows
        )
        return {
            name: Period(_totals(rest[:size]), _totals(rest[size:]), seconds)
            for name, seconds, *rest in sorted(rows, key=lambda row: row[0])
        }

    async def pause(self, database: bytes | None, paused: bool) -> None:
        self.pause_state = self.pause_state.with_paused(database, paused)
        await self._send_pause_state()
        if paused:
            await self.call_all(_close_auth_connections)

    async def disable(self, database: bytes, disabled: bool) -> None:
        self.pause_state = self.pause_state.with_disabled(database, disabled)
        await self._send_pause_state()

    async def detach(self, server: Address, detached: bool) -> None:
        self.monitor.detach(server, detached)
        await self.call_all(ProxyServer.count_clients)  # by then each has been told

    def _send_views(self, views: Views) -> None:
        for proxy in self.proxies.values():
            proxy.cast(ProxyServer.on_hosts_changed, views)

    async def _send_pause_state(self) -> None:
        await self.call_all(ProxyServer.set_pause_state, self.pause_state)


def _totals(row: list[int]) -> Totals:
    return Totals(dict(zip(COUNTS, row, strict=True)))


async def _close_auth_connections(proxy: ProxyServer) -> None:
    await proxy.pool_registry.close_auth_connections()


async def _period_rows(proxy: ProxyServer) -> list[Row]:
    periods = await proxy.statistics.by_database()
    return [
        [name, each.seconds, *each.total_row(), *(each.recent[key] for key in COUNTS)] for name, each in periods.items()
    ]
