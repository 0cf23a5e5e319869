"""Carrying out a pool's decisions on a real server."""

from __future__ import annotations

import asyncio
import logging
import random
from collections import Counter
from typing import Final, cast

from pgweir.catalog.cache import NO_CATALOG
from pgweir.cluster.allowance import Allowance
from pgweir.cluster.shortage import explain_obstacle, explain_timeout
from pgweir.config.sections import Database
from pgweir.config.values import as_sql
from pgweir.net.clock import CLOCK
from pgweir.net.tasks import spawn
from pgweir.pool.pool import Pool
from pgweir.pool.ports import Driver, Limits
from pgweir.pool.slot import Reason, Slot, State
from pgweir.server.connection import ServerConnection
from pgweir.server.errand import Errand
from pgweir.server.login import UNANNOUNCED, Account, Attempt, Login, log_in
from pgweir.wire.backend import IDLE
from pgweir.wire.errors import CONNECTION_FAILURE, UNABLE_TO_CONNECT, PgError, as_pg_error, own_error
from pgweir.wire.startup import read_pairs

log: Final = logging.getLogger("pgweir")

# Classes of SQLSTATE that waiting may cure: the server is starting, stopping, full or unreachable.
PASSING: Final = ("08", "53", "57", "XX")
FIRST_READING: Final = 1.0  # seconds that a new connection may spend on the catalog


class Overseer:
    """Is told what becomes of a driver's connections. This one does not care."""

    def __init__(self) -> None:
        self.catalog = NO_CATALOG

    def objection(self, login: Login) -> PgError | None:
        return None

    def logged_in(self, server: ServerConnection) -> None:
        pass

    def has_fallback(self) -> bool:
        """Whether the waiters can be served elsewhere when a connect fails."""
        return False

    def closing(self, reason: Reason) -> None:
        pass


class ServerDriver(Driver):
    def __init__(
        self, name: str, settings: Database, account: Account, allowance: Allowance, overseer: Overseer
    ) -> None:
        self.name = name
        self.obstacle = ""  # why its pool can have no connection at all
        self.opened = 0
        self.failed = 0
        self.closed: Counter[Reason] = Counter()
        self._settings = settings
        self.account = account
        self.allowance = allowance
        self._overseer = overseer
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self.pool = Pool(_limits(settings), self, allowance)
        allowance.enrol(self.pool)

    def configure(self, settings: Database, account: Account, allowance: Allowance, retire: bool) -> None:
        self._settings = settings
        self.account = account
        self.pool.limits = _limits(settings)
        if allowance.budgets != self.allowance.budgets:
            self.allowance.forget(self.pool)
            self.allowance = allowance
            allowance.enrol(self.pool)
            self.pool.move_to(allowance)
        if retire:
            self.pool.start_afresh(Reason.RECONFIGURED)
        self.pool.resize(self.pool.limits)

    def stop(self) -> None:
        """Once its pool is empty for good."""
        if self._timer is not None:
            self._timer.cancel()
        self.allowance.forget(self.pool)

    def now(self) -> float:
        return CLOCK.now()  # the loop's own counts whole milliseconds

    def random(self) -> float:
        return random.random()

    def wake_at(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(when - self.now() + 0.001, self.pool.wake)

    def open(self, slot: Slot) -> None:
        spawn(self._open(slot, self.account, self.allowance))

    def ping(self, slot: Slot) -> None:
        server = cast(ServerConnection, slot.connection)
        deadline = self._loop.call_later(min(max(self.pool.limits.timeout / 3, 0.25), 3.0), server.link.abort)

        def answered(errand: Errand) -> None:
            deadline.cancel()
            if errand.failure is None and server.replies.status == IDLE:
                server.release()
            elif slot.state is State.PINGING:
                self.closed[Reason.PING_FAILED] += 1
                server.link.abort()

        server.run(as_sql(self._settings.pre_ping_query), answered)

    def close(self, slot: Slot, reason: Reason) -> None:
        self.closed[reason] += 1
        log.debug("database %s: closing a server connection: %s", self.name, reason.value)
        cast(ServerConnection, slot.connection).close()
        self._overseer.closing(reason)

    def timeout_error(self, waited: float) -> Exception:
        if self.obstacle:
            return explain_obstacle(self.name, self._settings, self.obstacle, waited)
        host = self._settings.host_name(self.account.route.url.address) if self._settings.url.several else ""
        return explain_timeout(self.name, host, self._settings, self.pool, self.allowance, waited, self.now())

    async def _open(self, slot: Slot, account: Account, allowance: Allowance) -> None:
        url, budget = account.route.url, allowance.server
        parameters, attempt = read_pairs(slot.flavor) if slot.flavor else (), Attempt()
        error: PgError | None = None
        try:
            login = await log_in(account, parameters, attempt, budget.automatic or allowance.asks_start_time)
        except Exception as failure:  # the slot must be given back, whatever went wrong
            error = as_pg_error(failure)
        if error is not None:
            if attempt.stalled and not slot.retired:
                self._note_failure(error)
                self.pool.last_failure = error
            await attempt.see_off()
            self._open_failed(slot, error, error.code == UNABLE_TO_CONNECT or not error.code.startswith(PASSING))
            return
        if budget.automatic and login.unreserved_slots:
            budget.fit_to(login.unreserved_slots)
        error = self._overseer.objection(login)
        if error is not None or not await allowance.announce(slot, login):
            await login.hang_up()
            self._open_failed(slot, error or UNANNOUNCED.anew(), False)
            return
        if login.stream.ended:
            self._open_failed(slot, own_error(CONNECTION_FAILURE, f"{url.address} closed the connection"), False)
            return
        if self.pool.last_failure is not None:
            log.info("database %s: connected to %s again", self.name, url.address)
        self.opened += 1
        server = ServerConnection(
            login, self.pool, slot, self._settings.max_prepared_statements, self._overseer.catalog
        )
        server.scanner.limit_size(self._settings.max_message_size)
        slot.connection = server
        slot.affinity = login.settings
        if not slot.retired:
            self._overseer.logged_in(server)
        login.stream.hand_over(server)
        # A small catalog is read ahead of the first client, whose transaction then has nothing to wait for.
        catalog, until = self._overseer.catalog, self.now() + FIRST_READING
        first = catalog is not NO_CATALOG and catalog.checks == 0 and not catalog.failure and server.alive
        if first:
            catalog.begin_if_due(self.now())
        server.read_catalog(
            lambda: first and not catalog.is_large and self.now() < until, lambda: self.pool.opened(slot)
        )

    def _open_failed(self, slot: Slot, error: PgError, hopeless: bool) -> None:
        self.failed += 1
        self._note_failure(error)
        falls_back = self._overseer.has_fallback()
        self.pool.open_failed(slot, error, hopeless and not falls_back)
        if falls_back:
            self.pool.redirect_waiters()

    def _note_failure(self, error: PgError) -> None:
        if str(error) != str(self.pool.last_failure):
            log.warning("database %s: %s", self.name, str(error).removeprefix("pgweir: "))


def _limits(settings: Database) -> Limits:
    timeout = settings.pool_timeout
    if settings.waits_for_query_timeout:
        timeout = settings.query_timeout
    return Limits(
        settings.pool_size,
        settings.max_overflow,
        settings.pool_recycle,
        timeout,
        settings.pool_pre_ping,
        ping_delay=settings.pre_ping_delay,
        least=settings.min_pool_size,
        overflow_delay=settings.overflow_delay,
        idle_timeout=settings.server_idle_timeout,
        round_robin=settings.server_round_robin,
    )
