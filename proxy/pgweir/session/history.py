"""The requests that a server connection has lately run.

They are kept because some questions come up only afterwards: what a transaction did by a newer reading of the catalog,
and whose value currval would show. Positions count every request since the connection was opened.
"""

import re
from typing import Final

from mypy_extensions import i64

from pgweir.session.statements import Statement
from pgweir.wire import frontend as fe
from pgweir.wire.framing import HEADER

MAX_ENTRIES: Final = 2000  # within one client's hold on the connection
MAX_BYTES: Final = 1 << 20
KEPT_ENTRIES: Final = 32  # between holds, up to twice as many
KEPT_BYTES: Final = 1 << 15
MAX_BIND: Final = 1 << 12  # bytes kept of each
# Statements that can call no function: pings, and those that control transactions and settings.
_CALLS_NOTHING: Final = re.compile(
    rb"(?:\s*+(?:select\s++\d++\s*+|(?:begin|start|commit|end|rollback|savepoint|release|set|reset|show|discard"
    rb"|listen|unlisten|deallocate)\b(?:[\w\s,.=*]|'[^'\\]*+')*+)?(?:;|\Z))++",
    re.I,
)


class Request:
    """One Query, Bind or FunctionCall."""

    def __init__(self, text: bytes, message: bytes) -> None:
        self.text = text  # with its terminator; empty for a FunctionCall
        self.message = message  # the start of it

    @property
    def calls_nothing(self) -> bool:
        text = self.text.partition(b"\0")[0]
        return self.message[0] != fe.FUNCTION_CALL and len(text) < 500 and _CALLS_NOTHING.fullmatch(text) is not None


class History:
    def __init__(self) -> None:
        self.end: i64 = 0
        self.judged: i64 = 0  # up to here, what the requests left has been seen to
        self.judged_at = 0.0
        self.dropped_at = 0.0  # no later request has been dropped between holds
        self.first: i64 = 0  # the oldest that is still kept
        self._messages: list[bytes] = []
        self._statements: list[Statement | None] = []
        self._bytes: i64 = 0

    def add(self, message: bytes, statement: Statement | None) -> None:
        """A Bind comes with its statement. An empty `message` stands for a request that is too large to keep."""
        self.end += 1
        self._bytes += len(message) if statement is None else len(message) + len(statement.source)
        self._messages.append(message)
        self._statements.append(statement)
        if self._bytes > MAX_BYTES or self.end - self.first > MAX_ENTRIES or len(message) == 0:
            self._keep(0)

    def settle(self, now: float) -> None:
        self.judged, self.judged_at = self.end, now
        if self._bytes > KEPT_BYTES or self.end - self.first > 2 * KEPT_ENTRIES:
            self._keep(KEPT_ENTRIES)
            self.dropped_at = now

    def since(self, position: i64, end: i64 = -1) -> list[Request] | None:
        """None if some of them are no longer kept."""
        if position < self.first:
            return None
        requests = []
        for index in range(position - self.first, (self.end if end < 0 else end) - self.first):
            message, statement = self._messages[index], self._statements[index]
            text = message[HEADER:] if message[0] == fe.QUERY else b"" if statement is None else statement.source
            requests.append(Request(text, message))
        return requests

    def _keep(self, most: i64) -> None:
        """Of the latest, as many as fit in half of what is kept between holds."""
        start: i64 = len(self._messages)
        lowest = max(start - most, 0)
        self._bytes = 0
        while start > lowest:
            statement = self._statements[start - 1]
            size: i64 = len(self._messages[start - 1]) + (0 if statement is None else len(statement.source))
            if self._bytes + size > KEPT_BYTES // 2:
                break
            self._bytes += size
            start -= 1
        del self._messages[:start]
        del self._statements[:start]
        self.first += start
