"""Draining and stopping."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Final

from pgweir.admin import census
from pgweir.admin.logs import audit
from pgweir.admin.systemd import notify
from pgweir.client.login import Reception
from pgweir.client.roster import dismiss
from pgweir.cluster.cluster import Cluster
from pgweir.net.poller import poller_of
from pgweir.pool.slot import Reason
from pgweir.wire.errors import ADMIN_SHUTDOWN, own_error

LAST_CALL: Final = 0.8  # of the time after the delay; the rest is for open transactions
LOOK_AGAIN: Final = 0.02
STOP_DEADLINE: Final = 3.0  # for abandoned queries to be cancelled
SHUTTING_DOWN: Final = own_error(
    ADMIN_SHUTDOWN, "terminating connection because pgweir is shutting down"
).or_for_pgbouncer("server shutting down")


class Shutdown:
    def __init__(self, cluster: Cluster, reception: Reception) -> None:
        self._cluster = cluster
        self._reception = reception
        self._begun = asyncio.Event()
        self._at_once = False
        self._signalled = False
        self._for_servers = False
        self.close_ports: Callable[[], None] = lambda: None
        self._poller = poller_of(asyncio.get_running_loop())

    @property
    def begun(self) -> bool:
        return self._begun.is_set()

    def drain(self) -> None:
        self._begun.set()

    def stop(self) -> None:
        self._at_once = True
        self._begun.set()

    def wait_for_servers(self) -> None:
        """Serve only those who hold a server connection, and only until they give it back."""
        self._for_servers = True
        self._begun.set()

    def signalled(self, first_time: Callable[[], None]) -> None:
        self._at_once = self._at_once or self._signalled
        self._signalled = True
        first_time()

    async def run(self) -> None:
        """Returns when the process may exit."""
        await self._begun.wait()
        notify("STOPPING=1")
        if not self._at_once:
            await self._drain()
        self._reception.accepting = False
        audit.info("shutting down, and ending %d clients", len(self._reception.roster.by_key))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_DEADLINE):
                await self._close_everything()

    async def _drain(self) -> None:
        config, reception, began = self._cluster.config, self._reception, time.monotonic()
        delay, timeout = config.shutdown_delay, math.inf if config.shutdown_timeout < 0 else config.shutdown_timeout
        audit.info(
            "draining %d clients%s", reception.capacity.clients, f" for up to {timeout:g} s" * (timeout < math.inf)
        )
        while not self._at_once and (passed := time.monotonic() - began) < timeout:
            reception.accepting = passed < delay and not self._for_servers
            if not reception.accepting and config.shutdown_closes_ports:
                self.close_ports()
            if passed >= delay + (timeout - delay) * LAST_CALL:
                for client in reception.roster.everyone():
                    client.dismiss_when_idle(SHUTTING_DOWN)
            busy = self._lend_no_more() if self._for_servers else reception.capacity.clients
            if not reception.accepting and not busy and not self._poller.lingering:
                return
            await asyncio.sleep(LOOK_AGAIN)

    def _lend_no_more(self) -> int:
        """Returns how many clients still hold a connection."""
        self._cluster.pause(None, True)
        services = self._cluster.in_use()
        dismiss([client for service in services for client in census.waiters(service)], SHUTTING_DOWN)
        return sum(len(census.holders(service)) for service in services)

    async def _close_everything(self) -> None:
        while True:
            dismiss(self._reception.roster.everyone(), SHUTTING_DOWN)
            services = self._cluster.with_connections()
            for service in services:
                service.pool.paused = True  # logins may still be waiting
                service.retire_all(Reason.SHUTDOWN)
            if not any(service.slots for service in services) and not self._poller.lingering:
                break
            await asyncio.sleep(LOOK_AGAIN)
        await self._cluster.close_desks()
