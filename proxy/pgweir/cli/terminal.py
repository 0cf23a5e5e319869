"""Keeping users' text from acting on a terminal or forging a log line."""

import logging
import sys
from typing import Final

MAX_LINE: Final = 4000


def harmless(text: str) -> str:
    shown = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text[:MAX_LINE])
    return shown + "..." if len(text) > MAX_LINE else shown


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return harmless(super().formatMessage(record))


def start_logging(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("pgweir").setLevel(level.upper())
