"""Putting users' bytes into pgweir's own queries."""

import re
from typing import Final

_UNSAFE: Final = re.compile(rb"[^A-Za-z0-9 _.,/:=+-]")


def literal(value: bytes) -> bytes:
    """A string constant in plain ASCII, so that no client encoding or setting can change its meaning.

    The server takes `value` to be in its own encoding.
    """
    return b"E'" + _UNSAFE.sub(_escape, value) + b"'"


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\x" + match[0].hex().encode()
