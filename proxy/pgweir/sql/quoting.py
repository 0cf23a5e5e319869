"""Quoting of user-supplied names and values for pgweir's own queries."""

import re
from typing import Final

# SET quotes each item of these, so a whole list cannot be given as one string.
QUOTED_LISTS: Final = frozenset([b"search_path", b"temp_tablespaces"])
_LIST_ITEM: Final = re.compile(rb'"(?:[^"]|"")*+"|[^,\s]+')
_UNSAFE: Final = re.compile(rb"[^A-Za-z0-9 _.,/:=+-]")


def literal(value: bytes) -> bytes:
    """A string constant in plain ASCII, so that no client encoding or setting can change its meaning.

    The server takes `value` to be in its own encoding.
    """
    return b"E'" + _UNSAFE.sub(_escape, value) + b"'"


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\x" + match[0].hex().encode()


def identifier(name: bytes) -> bytes:
    return b'"' + name.replace(b'"', b'""') + b'"'


def set_statement(name: bytes, value: bytes, local: bool) -> bytes:
    """Unlike set_config, SET takes no snapshot, so a later SET TRANSACTION still works."""
    values = list_items(value) if name in QUOTED_LISTS else [value]
    return b"SET %b%b TO %b" % (b"LOCAL " if local else b"", identifier(name), b",".join(map(literal, values)))


def set_config_statement(name: bytes, value: bytes, local: bool) -> bytes:
    """Set by set_config, which unlike SET keeps the exact spelling of a list. The query returns no rows."""
    scope = b"true" if local else b"false"
    return b"SELECT WHERE pg_catalog.set_config(%b,%b,%b) IS NULL" % (literal(name), literal(value), scope)


def list_items(value: bytes) -> list[bytes]:
    items = _LIST_ITEM.findall(value)
    return [item[1:-1].replace(b'""', b'"') if item.startswith(b'"') else item.lower() for item in items] or [b""]


def may_create_in_temp(path: list[bytes]) -> bool:
    """CREATE uses the first existing schema of search_path. Only public and pg_catalog are assumed to exist."""
    return next((each for each in path if each in (b"pg_temp", b"public", b"pg_catalog")), b"") == b"pg_temp"
