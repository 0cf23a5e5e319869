"""A client that has logged in: the relay between its socket and whichever server it has borrowed."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Final, cast

from pgweir.client.custody import Custody
from pgweir.client.fitting import Customer, Fitting
from pgweir.client.stopwatch import Stopwatch
from pgweir.client.visit import Visit, doing
from pgweir.cluster.admission import Admitted
from pgweir.cluster.service import Service
from pgweir.net.clock import CLOCK
from pgweir.net.link import Link, Receiver
from pgweir.net.tasks import soon
from pgweir.pool.pool import Pool
from pgweir.pool.slot import Reason, Slot
from pgweir.server.connection import Borrower, ServerConnection
from pgweir.session.early_cancel import MAX_REQUEST, cancelled_by
from pgweir.session.recheck import has_missed_state
from pgweir.session.replies import NOTHING
from pgweir.session.requests import Host, Refused, RequestScanner
from pgweir.session.router import Router
from pgweir.session.state import IN_HOT_STANDBY, Backend, Session
from pgweir.session.survey import PRIMARY
from pgweir.wire.backend import IDLE, READY_AND_IDLE
from pgweir.wire.errors import QUERY_CANCELED, PgError, as_pg_error
from pgweir.wire.frontend import TERMINATE_MESSAGE

log: Final = logging.getLogger("pgweir")

MAX_BACKLOG: Final = 1 << 18  # read ahead from a client that has to wait
MAX_UNREAD: Final = 1 << 18  # replies thrown away for a client that said goodbye before they came
LOOK_AGAIN: Final = 0.1
MISSED_STATE: Final = "closed a server connection that may have session state from DDL that pgweir had yet to see"
CANCELED: Final = PgError(QUERY_CANCELED, b"canceling statement due to user request")


class Client(Host, Receiver, Borrower, Customer):
    def __init__(
        self, link: Link, visit: Visit, service: Service, admitted: Admitted, on_end: Callable[[Client], None]
    ) -> None:
        super().__init__(admitted.flavor, admitted.settings)
        self._link = link
        self.visit = visit
        self.service = service
        self._pools = service.pools
        self._pool = service.pools.home  # that it waits in, or last borrowed from
        self._router: Router | None = None
        self._recall: PgError | None = None  # it is ended with this rather than keep its present connection
        self._on_end = on_end
        self.session = Session(service.commons, admitted.settings, admitted.reported, visit.login_id)
        self.session.analyser = service.pools.main.catalog.analyser
        self._requests = RequestScanner(self.session, self)
        self.server: ServerConnection | None = None
        self.custody: Custody | None = None  # made when first needed
        self._watched = service.commons.strict or service.commons.always_reset or admitted.settings.makes_temporary
        self._answers: list[bytes] = []
        self._needs_server = False
        self._fitting: Fitting | None = None  # until a connection is ready
        self._cancel_due = False  # a cancel came while the server was being made ready
        self._leaving = False  # its socket has closed, behind requests and a Terminate
        self._unread = 0
        self._examined_wait = 0.0  # the start of the latest wait whose request `cancel_early` has looked at
        self._ended = False
        self._stopwatch: Stopwatch | None = None
        self._last_call: PgError | None = None  # it is ended with this once it is between transactions
        self.apply_limits()

    # The client's socket

    def received(self, data: bytes) -> None:
        if self._ended:
            return
        if self.session.owed_ready:
            self.send_ready()
        self.session.tally.received += len(data)
        requests = self._requests
        server = self.server
        requests.held_up = (self.waiting or not self._link.writable) if server is None else self._is_busy(server)
        try:
            output = requests.scan(data)
            if requests.refused is not Refused.NO and not requests.mid_message:
                requests.finish_refusal(self._link.has_unread())
        except Exception as error:  # whatever it is, it must not reach the pool, which may be the caller
            self.reject(as_pg_error(error))
            return
        if self._answers:
            self._send_answers()
        server = self.server
        if server is not None:
            if server.replies.probe_due and not requests.half_sent:
                output += requests.take_probe(server.backend)
            if len(output) > 0:
                self.session.meter.sending()
                server.link.write(output)
            if self._router is not None and not self._pass_routed(self._router, server, b""):
                return
        if requests.terminated or (self._leaving and not requests.stalled):
            self._end(b"", False)
        elif self._needs_server:
            self._needs_server = False
            self._pace()
            self._pool.enqueue(self)
        else:
            if server is not None and server.replies.kind == NOTHING:
                self._settle(server)
            self._pace()
        if self._stopwatch is not None:
            self._observe(self._stopwatch, len(data) > 0 and not requests.mid_message)

    def writable_changed(self) -> None:
        server = self.server
        if server is not None and server.errand is None:
            server.link.set_reading(self._link.writable)
        if self._link.writable and self._requests.stalled:
            soon(self.received, b"")
        self.deliver()

    def disconnected(self) -> None:
        # On a direct connection, what is sent ahead of Terminate runs even if nobody waits for it.
        if not self._ended and self._requests.stalled and self._requests.held().endswith(TERMINATE_MESSAGE):
            self._leaving = True
            self.writable_changed()
        else:
            self._end(b"", False)

    # The server

    def replied(self, data: bytes) -> None:
        server = self.server
        if server is None:
            return
        if self._leaving:
            self._unread += len(data)
            if self._unread > MAX_UNREAD:
                self._end(b"", False)
                return
        if self._router is not None:
            if not self._pass_routed(self._router, server, data):
                return
        elif len(data) > 0:
            self._write(data)
        replies = server.replies
        if (replies.quiet or replies.probe_due) and not server.scanner.fatal:
            self._settle(server)
            if self._requests.stalled or replies.probe_due:
                self.received(b"")
        if self._stopwatch is not None:
            self._observe(self._stopwatch, False)

    def overheard(self, data: bytes) -> None:
        self._write(data)

    def server_writable_changed(self) -> None:
        self._pace()

    def server_lost(self, last_words: bytes) -> None:
        rehearsal = None if self._router is None else self._router.rehearsal
        if rehearsal is not None and rehearsal.open:
            self._rerun(cast(ServerConnection, self.server))
            return
        spared = self.custody is not None and self.custody.loses_nothing(cast(ServerConnection, self.server))
        self._detach()
        if spared:
            soon(self.received, b"")
        elif self._fitting is None:
            self._end(last_words, False)
        else:
            self._fitting.failed(last_words)

    def recall(self, error: PgError) -> None:
        self._recall = error
        self._requests.lockstep = True
        self.resume()

    def describe(self) -> tuple[bytes, str]:
        return self.session.application, doing(self.session, cast(ServerConnection, self.server).replies)

    # The pool

    def granted(self, slot: Slot) -> None:
        self._attach(slot)
        self._needs_server = False
        self.received(b"")

    def refused(self, error: Exception) -> None:
        assert isinstance(error, PgError)
        self.session.signals = None
        router = self._router
        if error.ends_client or (router is not None and router.opening):  # it has been told that it is in a transaction
            self._expire(error, False)
            return
        if router is not None:
            router.rerunning = False
        self._write(error.response())
        self._requests.refused = Refused.STARTING
        self.received(b"")

    def redirect(self) -> Pool:
        router, pool = self._router, None
        if router is not None:
            pool = None if router.wish == PRIMARY else self._pools.for_read(router.needs_writes_until())
            router.on_standby = pool is not None
        self._pool = pool or self._pools.place_for(self._takes_it_for_primary())
        return self._pool

    # The scanner

    def borrow(self) -> Backend | None:
        if self._router is None and self._pools.plain:
            self._pool = self._pools.home
        else:
            self.redirect()
        slot = self._pool.take(self)
        if slot is None:
            self._needs_server = True
        else:
            self._attach(slot)
        return self._requests.backend

    def must_queue(self) -> bool:
        return self._pools.home.exhausted

    def should_yield(self) -> bool:
        server = self.server
        if self._last_call is not None:
            return True
        movable = not self.session.session_mode and self.session.pin is None
        return server is not None and movable and self._pool.wants_back(server.slot)

    def answer(self, replies: bytes) -> None:
        self._answers.append(replies)

    # Fitting and custody

    def fitted(self, server: ServerConnection) -> None:
        if self._cancel_due and server.replies.status == IDLE:
            self._detach()
            server.release()
            self.try_again(None)
        else:
            self._cancel_due = False
            self._begin(server)
            self.received(b"")

    def try_again(self, last_words: bytes | None) -> None:
        if self._cancel_due:
            self._cancel_due, self._fitting = False, None
            self.refused(CANCELED)
        elif last_words is None:
            self.received(b"")
        else:
            self._end(last_words, False)

    def reject(self, error: PgError) -> None:
        log.warning("database %s: ended a client's connection: %s", self.service.name, error)
        self._end(error.fatal(), True)

    def resume(self) -> None:
        server = self.server
        if server is None or server.errand is not None or self._requests.backend is None:
            return
        self._hear_replies(server)
        if self._answers:
            self._send_answers()
        self._settle(server)
        if self._cancel_due and (self.server is None or server.errand is None):
            self._cancel_due = False
            self.refused(CANCELED)
        elif self._requests.stalled:
            self.received(b"")

    def deliver(self) -> None:
        session, server = self.session, self.server
        channels = session.channels
        if channels is None or not channels.waiting or not self._link.writable:
            return
        if session.doubts is not None and session.doubts.listens and not self._keeper().stuck:
            return
        if server is None or (server.at_rest and server.replies.status == IDLE):
            self._write(channels.take(session.reported))

    def send_ready(self) -> None:
        if self.session.owed_ready:
            self.session.owed_ready = False
            self._write(READY_AND_IDLE)
            if self._stopwatch is not None:
                self._observe(self._stopwatch, False)

    def surrender(self) -> None:
        self._detach()

    # Other connections, and signals

    def cancel(self) -> asyncio.Task[None] | None:
        """Returns the task that carries the cancel to a server, if it has to go to one."""
        server = self.server
        if self.waiting:
            self._pool.withdraw(self)
            self.refused(CANCELED)
        elif server is not None and self._is_busy(server):
            self._cancel_due = self._requests.stalled
            self.send_ready()
        elif server is not None and server.replies.kind != NOTHING:
            return server.cancel()
        return None

    def dismiss(self, error: PgError) -> None:
        self._end(error.fatal(), False)

    def terminate(self, error: PgError) -> None:
        """As pg_terminate_backend would: whatever it is running ends too."""
        if self.server is not None:
            self.server.overdue = True
        self.dismiss(error)

    def cancel_early(self) -> None:
        """While it waits: if its request only cancels another client, that need not wait."""
        port, requests = self.session.commons.signal_port, self._requests
        unseen, self._examined_wait = self._examined_wait != self.since, self.since
        victim = cancelled_by(self.session, requests.held()) if unseen and requests.backlog <= MAX_REQUEST else 0
        if port is not None and victim:
            port.cancel_early(self.session.login_id, victim)

    def go_on(self) -> None:
        """Something outside its two sockets that it was waiting for has happened."""
        if self.server is not None and self.server.scanner.stalled:
            self.server.received(b"")
        elif self._requests.stalled:
            self.received(b"")

    def dismiss_when_idle(self, error: PgError) -> None:
        if self._last_call is None:
            self._last_call = error
            self._watch_for_idleness()

    @property
    def between_transactions(self) -> bool:
        server = self.server
        return server is None or (server.replies.status == IDLE and server.at_rest and not self._requests.half_sent)

    def notify(self, notice: bytes) -> None:
        """Only while it waits, or the notice could land inside a reply."""
        self._write(notice)

    def apply_limits(self) -> None:
        """If the time limits have changed, whatever it is doing counts from now."""
        self._requests.limit_size(self.service.settings.max_message_size)
        if self._router is None and self.session.commons.routes_reads:
            self._router = self._requests.start_routing(self.session.meter.asked_at > 0)
        limits = self.session.commons.time_limits(self.service.realm.idle_limit_of(self.visit.user))
        if self._stopwatch is not None:
            if self._stopwatch.limits.seconds == limits.seconds:
                return
            self._stopwatch.stop()
        self._stopwatch = Stopwatch(limits, self._expire) if limits.any_set else None
        if self._stopwatch is not None:
            self._observe(self._stopwatch, False)

    def _watch_for_idleness(self) -> None:
        """`_settle` sees a transaction end, but a wait can end too."""
        if self._last_call is not None and self.between_transactions and not self.waiting:
            self.dismiss(self._last_call)
        elif not self._ended:
            asyncio.get_running_loop().call_later(LOOK_AGAIN, self._watch_for_idleness)

    def _attach(self, slot: Slot) -> None:
        server = cast(ServerConnection, slot.connection)
        if server.backend.stray and self._takes_it_for_primary() and self.service.drift.misleads():
            server.discard(Reason.FAILOVER)
            self._pool = self._pools.holding.pool
            self._needs_server = True
            return
        backend = server.backend
        if backend.edition != backend.catalog.edition and not self._catch_up(server):
            self._needs_server = True
            return
        if backend.plans_of is not None and backend.plans_of is not self.session.identity:
            backend.settings = None  # the switch discards them
        self.session.meter.held_since = slot.since
        self.session.tally.loans += 1
        self.server = server
        server.borrower = self
        if server.backend.settings is self.session.settings and (self._router is None or not self._router.opening):
            self._begin(server)
        else:
            self._fitting = self._fitting or Fitting(self._requests, self.service.admission, self)
            self._fitting.begin(server)

    def _catch_up(self, server: ServerConnection) -> bool:
        """With a catalog that has changed since the connection was last used. False if it had to be closed."""
        backend = server.backend
        if has_missed_state(backend, self.session.reported):
            log.warning("database %s: %s", self.service.name, MISSED_STATE)
            server.discard(Reason.UNUSABLE)
            return False
        backend.edition, backend.analyser = backend.catalog.edition, backend.catalog.analyser
        return True

    def _is_busy(self, server: ServerConnection) -> bool:
        """With work of pgweir's own, so that the client's requests must wait."""
        return server.errand is not None or (self.custody is not None and self.custody.catalog.holds_requests)

    def _takes_it_for_primary(self) -> bool:
        return self.session.reported.get(IN_HOT_STANDBY) == b"off"

    def _begin(self, server: ServerConnection) -> None:
        self._fitting = None
        self._requests.attach(server.backend)
        server.backend.ear = self.session.channels
        self._hear_replies(server)

    def _pass_routed(self, router: Router, server: ServerConnection, replies: bytes) -> bool:
        """Show the client what it may see. False if its requests go to the primary instead."""
        rehearsal = router.rehearsal
        if rehearsal is not None and rehearsal.open and server.scanner.fatal:
            return False  # `server_lost` comes next
        if rehearsal is not None and not router.must_move:
            replies = rehearsal.sift(replies, self._requests.stalled)
        if router.must_move or (rehearsal is not None and rehearsal.refused and server.replies.quiet):
            self._rerun(server)
            return False
        if router.wrote and (replies or self.session.owed_ready):
            router.stamp(server.backend)
        if replies:
            self._write(replies)
        return True

    def _rerun(self, server: ServerConnection) -> None:
        self._requests.put_back(cast(Router, self._router).rewind())
        self._detach()
        if server.alive:
            server.reclaim(False, b"")
        self.received(b"")

    def _hear_replies(self, server: ServerConnection) -> None:
        session = self.session
        server.scanner.session = session
        if server.backend.reported is not session.reported:
            self._answers.append(session.catch_up(server.backend.reported))
            session.accounted = session.reported
        if not self._link.writable:
            server.link.set_reading(False)

    def _settle(self, server: ServerConnection) -> None:
        if server.replies.status != IDLE or not server.at_rest or self._requests.half_sent or self.session.set_up:
            return
        if self._last_call is not None:
            self.dismiss(self._last_call)
            return
        session = self.session
        if self._recall is not None and (session.session_mode or session.unkept):
            self.dismiss(self._recall)
            return
        if session.reported is not session.accounted:
            session.account_for_reported()
        backend, now = server.backend, CLOCK.now()
        judged = backend.catalog.needs_nothing(now) and backend.edition == backend.catalog.edition
        if session.unkept:
            self.send_ready()
        elif session.session_mode:  # what its functions leave matters to the connection's next client
            backend.history.settle(now) if judged else self._keeper().catalog.passes(server, self._requests.stalled)
            session.doubts = None
        elif judged and self.custody is None and session.doubts is None and not self._needs_custody():
            backend.history.settle(now)
            self._detach()
            server.release()
        else:
            self._settle_in_custody(server)

    def _needs_custody(self) -> bool:
        return self._watched or self.session.commons.sequences.carries or self.session.sequence_values is not None

    def _settle_in_custody(self, server: ServerConnection) -> None:
        session, custody = self.session, self._keeper()
        if custody.frees(server, self._requests.stalled):
            server.backend.spoilt = server.backend.spoilt or session.lasting
            session.lasting = False
            self.affinity = server.backend.settings  # so that on a quiet pool it comes back to its lastval
            if not custody.has_joined:  # its next transactions may need none
                self.custody = None
            self._detach()
            server.reclaim(False, session.commons.reset_query if session.commons.always_reset else b"")
        elif self._recall is not None and server.errand is None and not custody.catalog.waiting:
            self.dismiss(self._recall)
            return
        self.deliver()
        if self.server is None or (server.errand is None and not custody.awaits_listener):
            self.send_ready()

    def _keeper(self) -> Custody:
        if self.custody is None:
            self.custody = Custody(self.session, self.service.listener, self)
        return self.custody

    def _detach(self) -> None:
        self.session.meter.book_hold(self.session.reported)
        self.server = None
        self._recall = None
        self._requests.detach()
        self._pace()

    def _pace(self) -> None:
        server = self.server
        backed_up = self._requests.stalled and self._requests.backlog > MAX_BACKLOG
        self._link.set_reading(not backed_up and (server is None or server.link.writable))

    def _write(self, data: bytes) -> None:
        self.session.tally.sent += len(data)
        self._link.write(data)

    def _send_answers(self) -> None:
        self._write(b"".join(self._answers))
        self._answers.clear()

    def _observe(self, stopwatch: Stopwatch, spoke: bool) -> None:
        server = self.server
        held = server is not None and self._is_busy(server) and self._requests.stalled
        stopwatch.observe(server, self.waiting or held, self.session.owed_ready, spoke)

    def _expire(self, error: PgError, running: bool) -> None:
        log.info("database %s: ended a client's connection: %s", self.service.name, error)
        self.terminate(error) if running else self.dismiss(error)

    def _end(self, last_words: bytes, torn: bool) -> None:
        if self._ended:
            return
        self._ended = True
        self.send_ready()  # what it did is committed, whatever comes now
        if self._stopwatch is not None:
            self._stopwatch.stop()
        server = self.server
        if last_words and (server is None or not server.scanner.half_sent):
            self._answers.append(last_words)
            self._send_answers()
        self._link.close()
        self._pool.withdraw(self)
        self._on_end(self)
        session = self.session
        session.commons.unpin(session)
        # These can be large, and the client's objects refer to each other, so they wait for the garbage collector.
        session.statements.clear()
        session.unnamed = None
        self._requests.drop_backlog()
        reset = self._keeper().end(None if server is None else server.backend)
        if server is not None:
            if session.defines or session.altered_defaults is not None:
                session.announce_ddl(server.backend, False)
            self._detach()
            if session.doubts is not None or session.session_mode or session.reported is not session.accounted:
                server.backend.settings = None
            server.backend.spoilt = server.backend.spoilt or session.lasting or session.has_slots
            server.reclaim(torn or self._requests.half_sent, reset)
