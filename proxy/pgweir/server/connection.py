"""One connection to PostgreSQL, from its login to its end."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from enum import Enum
from typing import Final

from mypy_extensions import trait

from pgweir.catalog.cache import QUERY_DEADLINE, CatalogCache
from pgweir.net.link import Link, Receiver
from pgweir.net.tasks import spawn
from pgweir.pool.pool import Pool
from pgweir.pool.slot import CloseReason, PooledConnection, Slot, SlotState
from pgweir.protocol.pending import NOTHING, ReplyHandler
from pgweir.relay.backend import BackendScanner
from pgweir.server.cancel import send_cancel
from pgweir.server.catalog_query import CatalogQuery
from pgweir.server.internal_query import InternalQuery
from pgweir.server.login import ServerLogin
from pgweir.session.server_state import ServerState
from pgweir.session.settings import Settings, reported_of
from pgweir.wire import frontend as fe
from pgweir.wire.backend import IDLE
from pgweir.wire.errors import CONNECTION_FAILURE, NO_PRIVILEGE, UNDECIDED, PgError, as_pg_error, own_error
from pgweir.wire.framing import HEADER, ProtocolError

log: Final = logging.getLogger("pgweir")

FIRST_CANCEL: Final = 0.2  # seconds that abandoned work gets to end by itself
CLOSE_DEADLINE: Final = 2.0
ORPHAN_EXIT: Final = 0.1  # seconds that a cancelled backend gets to find its connection gone
MAX_CANCELS: Final = 4  # in flight at once
LOST: Final = own_error(CONNECTION_FAILURE, "the server connection was lost", UNDECIDED).or_for_pgbouncer(
    "server conn crashed?"
)


class ServerConnectionState(Enum):
    """In any state but CLOSING, a query of pgweir's own may be running too: see `internal_query`."""

    IDLE = "idle"  # the pool has it
    ACTIVE = "active"  # a client or the shared listener holds it, and gets its replies
    RESETTING = "resetting"  # its holder has let go, and pgweir rolls back and resets what that left
    CLOSING = "closing"  # it counts against the limits until the server hangs up


@trait
class Holder:
    def replied(self, data: bytes) -> None:
        """Here are replies, or none, but the connection's state may have changed."""
        raise NotImplementedError

    def notified_meanwhile(self, data: bytes) -> None:
        """Notifications that came during an errand."""
        raise NotImplementedError

    def server_writable_changed(self) -> None:
        raise NotImplementedError

    def server_lost(self, fatal_message: bytes) -> None:
        raise NotImplementedError

    def drain(self, error: PgError) -> None:
        """It may finish its transaction. If it would then keep the connection, it ends with `error`."""

    def describe(self) -> tuple[bytes, str]:
        """Its application_name, and what it is doing with the connection."""
        raise NotImplementedError


class ServerConnection(Receiver, PooledConnection):
    def __init__(self, login: ServerLogin, pool: Pool, slot: Slot, max_statements: int, catalog: CatalogCache) -> None:
        self.link: Link = login.stream.link
        self.backend = ServerState(reported_of(login.reported), max_statements, catalog, login.cancel_key[:4])
        self.backend.settings = login.settings
        self.backend.standby = login.standby
        self.pending = self.backend.pending
        self.scanner = BackendScanner(self.backend)
        self.slot = slot
        self.holder: Holder | None = None
        self.internal_query: InternalQuery | None = None
        self.state = ServerConnectionState.IDLE
        self.login = login
        self.pool = pool
        self.cancels = 0
        self._partial_write = False  # a message was left half-written
        self._desynced = False
        self._aborted = False  # it was aborted from this side
        self._reset = b""
        self.serves_catalog = False  # when it is next released
        self.overdue = False  # it has passed a time limit, so all that it runs is to be cancelled

    @property
    def at_rest(self) -> bool:
        return self.pending.at_rest and self.cancels == 0 and not self.scanner.mid_message

    @property
    def alive(self) -> bool:
        return self.state is not ServerConnectionState.CLOSING

    def received(self, data: bytes) -> None:
        self.advance(data)

    def advance(self, data: bytes = b"") -> None:
        """Scan the replies that are held and then `data`, and pass them to whoever has the connection in this state."""
        if self.state is ServerConnectionState.CLOSING:
            self._scan_while_closing(data)
            return
        try:
            output = self.scanner.scan(data)
        except Exception as error:
            self._desynced = True
            self._on_lost(as_pg_error(error))
            return
        internal_query = self.internal_query
        if len(self.scanner.fatal) > 0:
            if self.holder is not None and internal_query is None:
                self.holder.replied(output)
            self._on_lost(PgError.read(self.scanner.fatal[HEADER:]))
        elif internal_query is not None:
            if output and self.holder is not None:
                self.holder.notified_meanwhile(output)
            if internal_query.finished:
                self.internal_query = None
                internal_query.then(internal_query)
        elif self.holder is not None:
            self.holder.replied(output)
        elif self.state is ServerConnectionState.RESETTING:
            self._reclaim()

    def writable_changed(self) -> None:
        if self.holder is not None:
            self.holder.server_writable_changed()

    def disconnected(self) -> None:
        # A server that obeys Terminate drops the replies of an open batch.
        cut_off = self._busy() and (self.alive or self.pending.flushed)
        self._on_lost(LOST)
        if cut_off and not (self._aborted or self._desynced or self.pending.more_batches_follow()):
            spawn(self._stop_orphan())
        else:
            self.pool.closed(self.slot)

    def run(self, sql: bytes, then: Callable[[InternalQuery], None]) -> None:
        """Only while at rest. If the connection is lost, a borrower hears of that instead of `then`."""
        self.start(sql, InternalQuery(then))

    def start(self, sql: bytes, internal_query: InternalQuery) -> None:
        self.internal_query = internal_query
        self.scanner.session = None
        self.pending.push(fe.QUERY, internal_query)
        self.link.set_reading(True)
        self.link.write(fe.query(sql))

    def send_hidden(self, request: bytes, handler: ReplyHandler) -> None:
        """Send a request whose replies `handler` hides. An errand must follow."""
        self.pending.push(request[0], handler)
        self.link.write(request)

    def switch(self, settings: Settings, then: Callable[[InternalQuery], None]) -> None:
        """Apply `settings` in a transaction of their own, which no ROLLBACK of a client's can undo."""
        plans = b"" if self.backend.plans_of is None else b";DISCARD PLANS"

        def switched(internal_query: InternalQuery) -> None:
            self.backend.settings = settings if internal_query.failure is None else None
            if internal_query.failure is None:
                self.backend.plans_of = None
            then(internal_query)

        def tried(internal_query: InternalQuery) -> None:
            if (
                internal_query.failure is not None
                and internal_query.failure.code == NO_PRIVILEGE
                and settings.sql_as_role
            ):
                self.run(settings.sql_as_role + plans, switched)
            else:
                switched(internal_query)

        self.run(settings.sql + plans, tried)

    def attach(self, holder: Holder) -> None:
        self._enter(ServerConnectionState.ACTIVE, holder)

    def release(self) -> None:
        self._enter(ServerConnectionState.IDLE, None)
        self.scanner.session = None
        self.backend.notification_filter = None
        self.pending.barrier = False
        if self.backend.must_close:
            self.discard(CloseReason.WRITE_REFUSED if self.backend.unexpected_standby else CloseReason.UNUSABLE)
        elif self.alive:
            self.link.set_reading(True)
            self.slot.affinity = self.backend.settings
            if self.serves_catalog:
                self._release_after_catalog_queries()
            else:
                self.pool.release(self.slot)

    def read_catalog(self, keep_going: Callable[[], bool], then: Callable[[], None]) -> None:
        """With no borrower: run the catalog's queries while it has any and `goes_on`. If lost, `then` is not called."""
        catalog = self.backend.catalog
        if not self.alive:
            return
        if not catalog.busy or self.slot.retired or not keep_going():
            then()
        elif catalog.query:
            deadline = asyncio.get_running_loop().call_later(QUERY_DEADLINE, self.discard, CloseReason.UNUSABLE)

            def answered(_: InternalQuery) -> None:
                deadline.cancel()
                self.read_catalog(keep_going, then)

            query = CatalogQuery(catalog, answered)
            self.start(query.sql, query)
        else:
            catalog.waiters[lambda: self.read_catalog(keep_going, then)] = None

    def reclaim(self, partial_write: bool, reset: bytes) -> None:
        """Take the connection from a client that has gone. `reset` clears what it left behind, if anything."""
        self._enter(ServerConnectionState.RESETTING, None)
        self.scanner.session = None
        self.backend.notification_filter = None
        self._partial_write = partial_write
        self._reset = reset
        self.link.set_reading(True)
        if self.internal_query is not None:
            self.backend.settings = None
            self.internal_query.then = self._on_cleanup_done
        else:
            self._reclaim()

    def discard(self, reason: CloseReason) -> None:
        self.pool.discard(self.slot, reason)

    def abandon(self, error: PgError) -> None:
        """Its host is gone, so no goodbye would be answered."""
        self._on_lost(error)
        self._abort()

    def close(self) -> None:
        """The slot stays taken until the server hangs up, since only then is its backend gone."""
        if self.alive and self.internal_query is not None and not self.internal_query.finished:
            self.internal_query.abandon(LOST)
        self._enter(ServerConnectionState.CLOSING, None)
        if not self._partial_write:  # more bytes could complete the torn message
            self.link.write(fe.TERMINATE_MESSAGE)
        self.link.write_eof()
        self.link.set_reading(True)
        spawn(self._await_close())

    def cancel(self) -> asyncio.Task[None] | None:
        """Until the task ends the connection stays with its borrower, so the cancel can hit nobody else."""
        if self.cancels >= MAX_CANCELS:
            return None
        self.cancels += 1
        return spawn(self._cancel())

    def _enter(self, state: ServerConnectionState, holder: Holder | None) -> None:
        if self.state is not ServerConnectionState.CLOSING:
            self.state, self.holder = state, holder

    def _release_after_catalog_queries(self) -> None:
        """It runs the query that is waiting, and the next ones for as long as no client wants a connection."""
        self.serves_catalog = False
        catalog, pool, answered = self.backend.catalog, self.pool, self.pending.answered
        if not catalog.query or self.slot.retired:
            pool.release(self.slot)
            return
        pool.set_aside(self.slot)
        self.read_catalog(lambda: self.pending.answered == answered or pool.waiters.first is None, self.release)

    async def _cancel(self) -> None:
        if not await send_cancel(self.login.endpoint, self.login.cancel_key):
            self.backend.must_close = True  # the cancel may still arrive
        self.cancels -= 1
        self.advance()

    def _scan_while_closing(self, data: bytes) -> None:
        """While closing, keep count of what is still running."""
        if not self._desynced:
            try:
                self.scanner.scan(data)
            except ProtocolError:
                self._desynced = True

    async def _await_close(self) -> None:
        timeout = CLOSE_DEADLINE if self.pending.kind == NOTHING else FIRST_CANCEL
        if self.overdue and self.pending.kind != NOTHING:
            timeout = 0.0
        while not self._gone():
            await asyncio.sleep(timeout)
            timeout = min(max(timeout * 2, FIRST_CANCEL), CLOSE_DEADLINE)
            # Cancelling one batch of several would lose its writes, and still commit those behind it.
            spared = not (self.overdue or self._desynced or self.scanner.fatal) and self.pending.more_batches_follow()
            if self._gone() or spared:
                continue
            if not (self._busy() and await send_cancel(self.login.endpoint, self.login.cancel_key)):
                self._abort()

    async def _stop_orphan(self) -> None:
        """A backend does not notice a cut connection while it runs a query, and still counts against the limit."""
        try:
            if await send_cancel(self.login.endpoint, self.login.cancel_key, CLOSE_DEADLINE):
                await asyncio.sleep(ORPHAN_EXIT)
        finally:
            self.pool.closed(self.slot)

    def _abort(self) -> None:
        self._aborted = True
        self.link.abort()

    def _busy(self) -> bool:
        return self.pending.kind != NOTHING and not self.scanner.fatal

    def _gone(self) -> bool:
        return self.slot.state is SlotState.CLOSED

    def _reclaim(self) -> None:
        # An open batch cannot be ended without the risk of committing half of it.
        if self._partial_write or not self.pending.at_rest:
            self.discard(CloseReason.UNUSABLE)
        elif not self.at_rest:
            return
        elif self.pending.status != IDLE:
            self.run(b"ROLLBACK", self._on_cleanup_done)
        elif self._reset:
            reset, self._reset = self._reset, b""
            self.backend.settings = None
            self.run(reset, self._on_cleanup_done)
        else:
            self.release()

    def _on_cleanup_done(self, internal_query: InternalQuery) -> None:
        if internal_query.failure is None:
            self._reclaim()
        else:
            self.discard(CloseReason.UNUSABLE)

    def _on_lost(self, error: PgError) -> None:
        if not self.alive:
            return
        log.warning("lost a connection to %s: %s", self.login.endpoint.address, error)
        holder, internal_query = self.holder, self.internal_query
        omit_error = (self.scanner.fatal != b"" and internal_query is None) or self.scanner.half_sent
        self._enter(ServerConnectionState.CLOSING, None)
        self.internal_query = None
        self._partial_write = True
        if self.slot.state is SlotState.PINGING:
            self._abort()
        else:
            self.discard(CloseReason.LOST)
        if internal_query is not None:
            internal_query.abandon(error)
        if holder is not None:
            holder.server_lost(b"" if omit_error else error.fatal())
        elif internal_query is not None:
            internal_query.failure = error
            internal_query.then(internal_query)


def server_of(slot: Slot) -> ServerConnection:
    """The connection of a slot that has finished opening."""
    server = slot.connection
    assert isinstance(server, ServerConnection)
    return server


def servers_in(slots: list[Slot]) -> list[ServerConnection]:
    """The connections of those slots that have one."""
    return [server_of(slot) for slot in slots if slot.connection is not None]
