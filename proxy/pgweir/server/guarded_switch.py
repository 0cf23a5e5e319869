"""Applying a client's settings in the same write as its first requests.

    Parse, Bind and Execute for each statement of the switch;  Parse guard;  Sync
    Describe guard;  Close guard;  the client's first batch

The switch commits by itself, so no ROLLBACK of the client's can undo it. If it fails, the guard statement is never
made. Describe then fails too, and the server skips all up to the next Sync, even a simple query.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from pgweir.net.link import Link
from pgweir.protocol.pending import HIDDEN, ReplyHandler
from pgweir.protocol.statements import fresh_name
from pgweir.rewrite.prepared import NO_PARAMETERS
from pgweir.rewrite.reply_handlers import Evicted
from pgweir.server.internal_query import InternalQuery
from pgweir.session.backend_state import BackendState
from pgweir.session.settings import Settings
from pgweir.session.state import LEFTOVER
from pgweir.wire import frontend as fe
from pgweir.wire.backend import READY_AND_IDLE
from pgweir.wire.errors import PgError
from pgweir.wire.framing import HEADER

BIND_AND_EXECUTE: Final = fe.bind(b"", b"") + fe.execute(b"")


class GuardedSwitch(InternalQuery):
    """One switch of settings, as an internal query that ends at its own Sync."""

    def __init__(self, backend: BackendState, link: Link, then: Callable[[InternalQuery], None]) -> None:
        super().__init__(then)
        self.guard = Guard(backend, link)
        self._backend = backend
        self._plans_of = backend.plans_of

    def request(self, settings: Settings) -> bytes:
        """Queue the switch and its guard as unanswered, and return their messages."""
        backend, name = self._backend, fresh_name()
        pending, parts = backend.pending, []
        statements = settings.statements_after(None if backend.needs_switch else backend.settings)
        for sql in statements if backend.plans_of is None else [*statements, b"DISCARD PLANS"]:
            parts += [fe.parse(b"", sql + NO_PARAMETERS), BIND_AND_EXECUTE]
            pending.push(fe.PARSE, self.guard.setting)
            pending.push(fe.BIND, self.guard.setting)
            pending.push(fe.EXECUTE, self.guard.setting)
        parts += [fe.parse(name, NO_PARAMETERS), fe.SYNC_MESSAGE, fe.describe_statement(name), fe.close_statement(name)]
        pending.push(fe.PARSE, self.guard.setting)
        pending.push(fe.SYNC, self)
        pending.push(fe.DESCRIBE, self.guard)
        pending.push(fe.CLOSE, Evicted(backend, name))
        backend.settings, backend.plans_of, backend.unnamed = None, None, LEFTOVER
        return b"".join(parts)

    def done(self) -> None:
        super().done()
        self.failure = self.failure or self.guard.setting.failure
        if self.failure is not None:
            self._backend.plans_of = self._backend.plans_of or self._plans_of


class Setting(ReplyHandler):
    """Hides the replies to the switch's statements, and keeps their error."""

    def __init__(self) -> None:
        super().__init__(hidden=True)
        self.failure: PgError | None = None

    def error(self, message: bytes) -> bytes:
        self.failure = PgError.read(message[HEADER:])
        return b""


class Guard(ReplyHandler):
    """Handles the Describe of the guard statement."""

    def __init__(self, backend: BackendState, link: Link) -> None:
        super().__init__(hidden=True)
        self.setting = Setting()
        self.expected = False  # the switch has succeeded, so an error here is a cancel or a timeout of the client's
        self.passed = False
        self.before_query = False  # the client's first request is a simple query
        self._backend = backend
        self._link = link

    def done(self) -> None:
        self.passed = True

    def error(self, message: bytes) -> bytes:
        return b"" if not self.expected else message + READY_AND_IDLE if self.before_query else message

    def undo(self, skipped: bool) -> None:
        pending = self._backend.pending
        if self.expected and self.before_query and pending.skipping:  # its client knows of no batch to end
            pending.skipping = False
            pending.push(fe.SYNC, HIDDEN)
            self._link.write(fe.SYNC_MESSAGE)
