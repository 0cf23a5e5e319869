"""What is done for the pools a few times a second, so that no transaction needs a timer for it."""

import asyncio
import time
from typing import Final

from pgweir.admin import census
from pgweir.admin.pace import Pace
from pgweir.cluster.cluster import Cluster
from pgweir.cluster.service import Service
from pgweir.pool.slot import Reason
from pgweir.wire.errors import ADMIN_SHUTDOWN, own_error

PERIOD: Final = 0.25
STALLED_AFTER: Final = 0.05  # seconds in which a pool with waiters has lent nothing
QUEUED: Final = own_error("00000", "no server connection is available yet, so this request is queued").or_for_pgbouncer(
    "No server connection available in postgres backend, client being queued", code="00000"
)
REPLACED: Final = own_error(
    ADMIN_SHUTDOWN, "terminating connection so that its server connection can close (server_fast_close)"
).or_for_pgbouncer("database configuration changed")


async def keep_up(cluster: Cluster) -> None:
    last = time.monotonic()
    while True:
        await asyncio.sleep(PERIOD)
        now, pace = time.monotonic(), Pace()
        for service in cluster.in_use():
            _keep_up(service, last, now)
            if pace.due:
                await pace.breathe()
        last = now


def _keep_up(service: Service, last: float, now: float) -> None:
    settings = service.settings
    service.commons.sequences.follow_workers()
    if service.pools.leaving:
        service.pools.tidy()
    if settings.min_pool_size and (service.holders or (service.permanent and settings.server_user == "url")):
        for site in service.pools.at_work():
            site.driver.allowance.top_up(site.pool)
    if census.waiting(service) and now - service.pools.home.served_at(now) > STALLED_AFTER:
        for client in census.waiters(service):
            client.cancel_early()
    if (after := settings.wait_notice_after) and census.longest_wait(service, now) >= after:
        for client in census.waiters(service):
            if last < client.since + after <= now:
                client.notify(QUEUED.notice())
    if settings.server_fast_close:
        for slot, client in census.holders(service):
            keeps_it = client.session.session_mode or client.session.pin is not None
            if keeps_it and slot.due_reason in (Reason.COMMANDED, Reason.RECONFIGURED):
                client.dismiss_when_idle(REPLACED)
