"""A query of pgweir's own, run between clients' transactions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from pgweir.net.clock import CLOCK
from pgweir.protocol.pending import ReplyHandler
from pgweir.wire.backend import read_row
from pgweir.wire.errors import LIMIT_EXCEEDED, PgError, own_error
from pgweir.wire.framing import HEADER

MAX_RESULT: Final = 4 << 20
TOO_LARGE: Final = own_error(LIMIT_EXCEEDED, f"the result is larger than {MAX_RESULT >> 20} MiB")


class InternalQuery(ReplyHandler):
    """Collects the rows or the error of one such query, and hides its replies from the client."""

    def __init__(self, then: Callable[[InternalQuery], None]) -> None:
        super().__init__(hidden=True)
        self.then = then
        self.rows: list[list[bytes | None]] = []
        self.failure: PgError | None = None
        self.finished = False
        self.room = MAX_RESULT  # bytes of rows that may still be kept
        self.started_at = CLOCK.now()

    def row(self, message: bytes) -> None:
        self.room -= len(message)
        if self.room >= 0:
            self.rows.append(read_row(message))
        else:
            self.failure = TOO_LARGE

    def error(self, message: bytes) -> bytes:
        self.failure = PgError.read(message[HEADER:])
        return b""

    def abandon(self, error: PgError) -> None:
        """Called if the connection is lost or closed before the query has finished."""

    def done(self) -> None:
        self.finished = True
