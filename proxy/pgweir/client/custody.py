"""Between transactions: finding out what a client has left on its connection, and whether it can go back."""

from __future__ import annotations

import asyncio
import logging
from typing import Final

from mypy_extensions import trait

from pgweir.client.catalog_check import CatalogCheck
from pgweir.cluster.listener import SharedListener, Subscriber
from pgweir.net.clock import CLOCK
from pgweir.server.connection import ServerConnection
from pgweir.server.errand import Errand
from pgweir.session.channels import FENCE, MAX_WAITING_BYTES, Channels, sender_mark, with_sender
from pgweir.session.inquiry import Inquiry
from pgweir.session.notes import QuietlyDescribed
from pgweir.session.replies import HIDDEN
from pgweir.session.sequences import SequenceReading, needs_reading
from pgweir.session.settings import PLAIN_TRANSACTION
from pgweir.session.state import DISCARD_ALL, Backend, Pin, Session
from pgweir.session.statements import fresh_name
from pgweir.wire import frontend as fe
from pgweir.wire.errors import LIMIT_EXCEEDED, PgError, own_error

log: Final = logging.getLogger("pgweir")

HANDOVER_RETRY: Final = 5.0
BRIEF_TRANSACTION: Final = PLAIN_TRANSACTION + b"SET LOCAL lock_timeout = '1s';"
TOO_SLOW: Final = own_error(
    LIMIT_EXCEEDED,
    f"over {MAX_WAITING_BYTES >> 20} MiB of notifications were waiting for this client",
    "Read notifications promptly, and keep a listening client's transactions short.",
)


@trait
class Ward:
    """What custody needs of the client."""

    def resume(self) -> None:
        """Settle again if the connection is at rest, and go on with any request that is waiting."""
        raise NotImplementedError

    def deliver(self) -> None:
        raise NotImplementedError

    def send_ready(self) -> None:
        raise NotImplementedError

    def surrender(self) -> None:
        """Let go of the connection, which the caller sees to."""
        raise NotImplementedError

    def dismiss(self, error: PgError) -> None:
        raise NotImplementedError

    def dismiss_when_idle(self, error: PgError) -> None:
        raise NotImplementedError


class Custody(Subscriber):
    def __init__(self, session: Session, listener: SharedListener, ward: Ward) -> None:
        self._session = session
        self._listener = listener
        self._ward = ward
        self.catalog = CatalogCheck(session, ward.resume)
        self._joined: set[bytes] = set()  # the channels that the shared listener knows this client by
        self.has_joined = False  # the shared listener may call it
        self._listening = False  # the connection listens to something
        self._misapplied = False
        self._counted: Pin | None = None
        self.pinned_at = 0.0
        self.stuck = False  # an errand failed, so none is tried until after the next transaction
        self._retry: asyncio.TimerHandle | None = None

    def frees(self, server: ServerConnection, has_request: bool) -> bool:
        """Whether the connection, which is at rest and idle, can go back now. If not, an errand may have begun."""
        session = self._session
        if session.worked:
            session.worked = False
            self.stuck = False
            if session.strict:
                session.doubt().suspect_everything()
            elif session.settings.makes_temporary or session.pin not in (None, Pin.LISTEN, Pin.UNSEEN_STATE):
                session.doubt().holds = True
        if self.stuck or (session.doubts is not None and self._inquire(server)):
            return False
        if self._listening and self._stop_listening(server):
            return False
        if not self.catalog.passes(server, has_request):
            return False
        if session.doubts is not None and self._inquire(server):  # a newer catalog has raised them
            return False
        if needs_reading(session, server.backend):
            self._read_sequences(server)
            return False
        if session.pin is None and session.channels is not None and session.channels.marked:
            self._unmark_sender(server, session.channels)
            return False
        if session.pin is not self._counted:
            self._counted = session.pin
            self.pinned_at = CLOCK.now()
            if session.pin is not None:
                session.tally.pins[session.pin.value] += 1
        if session.pin is None:
            self._misapplied = False
            session.commons.unpin(session)
            return True
        session.commons.pinning.add(session)
        if self._misapplied:
            self._misapplied = False
            server.switch(session.settings, self._ran)
        return False

    def end(self, backend: Backend | None) -> bytes:
        """The client has gone. Returns the query that resets its connection, if it may have left more than settings."""
        session, unjudged = self._session, self.catalog.end(backend)
        if self._retry is not None:
            self._retry.cancel()
        if session.channels is not None:
            self._listener.forget(self, self._joined, session.channels.fence)
        if session.session_mode:
            return session.commons.reset_query
        doubts = session.doubts
        doubtful = doubts is not None and (doubts.holds or doubts.listens or b"search_path" in doubts.names)
        watched = session.strict or session.settings.makes_temporary
        left_state = doubtful or unjudged or watched or self._listening or session.pin is not None or session.unseen
        return DISCARD_ALL if left_state else b""

    def loses_nothing(self, server: ServerConnection) -> bool:
        """Whether a lost connection was kept only to confirm a catalog by which the client had left nothing on it."""
        session, check = self._session, self.catalog
        only_waiting = check.holds_requests and server.backend.catalog.checks > 0
        check.waiting = check.holds_requests = False
        unread = needs_reading(session, server.backend)
        return only_waiting and not (unread or session.doubts or session.pin or session.session_mode or self.stuck)

    @property
    def awaits_listener(self) -> bool:
        channels = self._session.channels
        return channels is not None and len(channels.own) > 0 and len(channels.shared) > 0 and not self.stuck

    def listener_ready(self) -> None:
        self._ward.resume()

    def _try_again(self) -> None:
        self._retry = None
        self._ward.send_ready()
        self._ward.resume()

    def notified(self, channel: bytes, notification: bytes, login_id: int) -> None:
        channels = self._session.channels
        if channels is not None and login_id and login_id == self._session.login_id:
            notification = with_sender(notification, channels.login_id)
        if channels is not None and channels.hold(channel, notification):
            self._ward.deliver()
        else:
            self._ward.dismiss(TOO_SLOW)

    def cut_off(self, error: PgError) -> None:
        self._ward.dismiss_when_idle(error)  # or a write in flight would go unacknowledged

    def _inquire(self, server: ServerConnection) -> bool:
        """Whether the server had to be asked."""
        session = self._session
        doubts = session.doubt()
        inquiry = Inquiry(session, doubts)
        described = self._describe_new_statements(server)

        def conclude(rows: list[list[bytes | None]]) -> None:
            inquiry.conclude(server.backend, rows)
            session.doubts = None
            if session.settings.makes_temporary and not doubts.holds:
                session.doubt().holds = True
            self._misapplied = inquiry.misapplied
            if doubts.listens:
                self._listening = inquiry.left_listening
                self._leave_unheard()

        def answered(errand: Errand) -> None:
            if errand.failure is None:
                conclude(errand.rows)
            self._ran(errand)

        if not inquiry.sql and not described:
            conclude([])
            return session.doubts is not None and not session.unseen and self._inquire(server)
        session.tally.inquiries += 1
        server.run(inquiry.sql, answered)
        return True

    def _read_sequences(self, server: ServerConnection) -> None:
        reading = SequenceReading(self._session, server.backend, True)

        def answered(errand: Errand) -> None:
            if errand.failure is not None:
                log.warning("a client's currval and lastval are lost, since they could not be read: %s", errand.failure)
            reading.conclude(errand.rows if errand.failure is None else None)
            self._ward.resume()

        self._session.tally.sequence_reads += 1
        server.run(BRIEF_TRANSACTION + b";".join(reading.statements), answered)

    def _unmark_sender(self, server: ServerConnection, channels: Channels) -> None:
        def unmarked(errand: Errand) -> None:
            channels.marked = False
            server.backend.spoilt = server.backend.spoilt or errand.failure is not None
            self._ward.resume()

        server.run(sender_mark(0), unmarked)

    def _describe_new_statements(self, server: ServerConnection) -> bool:
        session = self._session
        new = [each for each in session.undescribed if session.statements.by_name.get(each.name) is each]
        session.undescribed = []
        for statement in new:
            server.ask_ahead(fe.describe_statement(statement.name), QuietlyDescribed(statement, None, True))
            server.ask_ahead(fe.SYNC_MESSAGE, HIDDEN)
        return len(new) > 0

    def _ran(self, errand: Errand) -> None:
        if errand.failure is not None:
            log.warning("a client stays pinned, since its session could not be read: %s", errand.failure)
            self.stuck = True
            if self._session.pin in (None, Pin.LISTEN):
                self._session.pin = Pin.UNSEEN_STATE
            self._session.doubt().holds = True
        self._ward.resume()

    def _leave_unheard(self) -> None:
        channels = self._session.channels
        if channels is not None:
            unheard = self._joined - channels.shared - channels.own
            self._joined -= unheard
            self._listener.leave(self, unheard)

    def _stop_listening(self, server: ServerConnection) -> bool:
        """Whether an errand has begun towards that."""
        channels = self._session.channels
        if channels is not None and channels.own:
            return self._hand_over(server, channels)

        def stopped(errand: Errand) -> None:
            if errand.failure is None:
                self._listening = False
                if channels is not None:
                    channels.past_fence = False
                if self._session.pin is Pin.LISTEN:
                    self._session.pin = None
            self._ran(errand)

        server.run(b"UNLISTEN *", stopped)
        return True

    def _hand_over(self, server: ServerConnection, channels: Channels) -> bool:
        moving = channels.own
        self._joined |= moving
        self.has_joined = True
        if not self._listener.join(self, moving):
            if self._session.pin is Pin.LISTEN and self._may_give_away(server, moving):
                channels.shared |= moving
                channels.own = set()
                self._listening = False
                self._session.pin = self._counted = None
                self._session.commons.unpin(self._session)
                self._ward.surrender()
                return True
            if self._retry is None:
                self._retry = asyncio.get_running_loop().call_later(HANDOVER_RETRY, self._try_again)
            return False
        channels.fence = fresh_name()
        self._listener.fence(self, moving, channels.fence)

        def fenced(errand: Errand) -> None:
            if errand.failure is None:
                channels.shared |= moving
                channels.own = set()
            self._ran(errand)

        server.run(b"LISTEN %b; NOTIFY %b, '%b'" % (FENCE, FENCE, channels.fence), fenced)
        return True

    def _may_give_away(self, server: ServerConnection, moving: set[bytes]) -> bool:
        return len(server.pool.slots) > 1 and self._listener.adopt(server, self, moving)
