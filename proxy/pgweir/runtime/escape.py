"""Escaping users' text, so that it cannot control a terminal or forge a log line."""

from typing import Final

MAX_LINE: Final = 4000


def escape_controls(text: str) -> str:
    shown = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text[:MAX_LINE])
    return shown + "..." if len(text) > MAX_LINE else shown
