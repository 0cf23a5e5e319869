"""Recognising a request that does nothing but cancel another client, as knex and others send on a query's timeout.

That is when the pool is most likely full, and the request would wait for the very query that it is meant to end.
"""

import re
from typing import Final

from mypy_extensions import i64

from pgweir.rewrite.signals import ids_in_value
from pgweir.session.state import Session
from pgweir.sql.call_sites import is_login_id
from pgweir.wire import frontend as fe
from pgweir.wire.framing import HEADER

MAX_REQUEST: Final = 1024
_CANCEL: Final = re.compile(
    rb"\s*+select\s++(?:pg_catalog\.)?pg_cancel_backend\s*+\(\s*+(?:'?(\d{10})'?|\$1)(?:::\w++)?\s*+\)[\s;]*+\0", re.I
)


def cancelled_by(session: Session, waiting: bytes) -> int:
    """The login id that the first of these messages would cancel, or 0."""
    text, executes = b"", False
    arguments: list[bytes | None] | None = None
    at: i64 = 0
    while at + HEADER <= len(waiting) and not executes:
        end = at + 1 + max(int.from_bytes(waiting[at + 1 : at + HEADER], "big"), 4)
        kind, fields = waiting[at], waiting[at + HEADER : end].split(b"\0", 2)
        if end > len(waiting) or len(fields) < 2:
            return 0
        if kind == fe.QUERY or kind == fe.PARSE:
            text, arguments = fields[0 if kind == fe.QUERY else 1] + b"\0", [] if kind == fe.QUERY else None
        elif kind == fe.BIND and len(fields) == 3:
            statement = session.statements.by_name.get(fields[1]) if fields[1] else session.unnamed
            text = text or (b"" if statement is None else statement.source)
            arguments = fe.read_arguments(waiting[at:end])
        executes, at = kind == fe.QUERY or kind == fe.EXECUTE, end
    found = _CANCEL.match(text)
    if found is None or arguments is None or not executes:
        return 0
    numbers = [int(found[1])] if found[1] else ids_in_value(arguments[0] or b"") if len(arguments) == 1 else []
    return numbers[0] if len(numbers) == 1 and is_login_id(numbers[0]) and numbers[0] != session.login_id else 0
