"""The log: one line for each event, as text or JSON, with repeats held back."""

import datetime
import json
import logging
import sys
import threading
from collections import Counter
from typing import Final

from pgweir.admin.terminal import MAX_LINE, harmless

PERIOD: Final = 10.0
SAME_LINE: Final = 10  # in each period
SAME_KIND: Final = 100

# What operators do is never held back.
audit: Final = logging.getLogger("pgweir.audit")
audit.setLevel(logging.INFO)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = harmless(f"{self.formatTime(record)} {record.levelname} {record.getMessage()}")
        return f"{line}: {harmless(self.formatException(record.exc_info)[-MAX_LINE:])}" if record.exc_info else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage()[:MAX_LINE],
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)[-MAX_LINE:]
        return json.dumps(fields).replace("\x7f", "\\u007f")


class Thrifty(logging.Handler):
    """Passes lines on until a kind has had its share of a period, and then says how many it left out."""

    def __init__(self, target: logging.Handler, period: float = PERIOD) -> None:
        super().__init__()
        self.target = target
        self._period = period
        self._timer: threading.Timer | None = None
        self._kinds: Counter[str] = Counter()
        self._lines: Counter[str] = Counter()
        self._left_out: dict[str, tuple[int, logging.LogRecord]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == audit.name:
            self.target.handle(record)
            return
        if self._timer is None:
            self._timer = threading.Timer(self._period, self.flush)
            self._timer.daemon = True
            self._timer.start()
        kind, line = f"{record.pathname}:{record.lineno}", record.getMessage()[:MAX_LINE]
        if self._kinds[kind] < SAME_KIND and self._lines[line] < SAME_LINE:
            self._kinds[kind] += 1
            self._lines[line] += 1
            self.target.handle(record)
        else:
            self._left_out[kind] = (self._left_out.get(kind, (0, None))[0] + 1, record)

    def flush(self) -> None:
        self.acquire()
        try:
            for count, last in self._left_out.values():
                fields = {"msg": f"left out {count} more lines like: {last.getMessage()}", "levelname": last.levelname}
                self.target.handle(logging.makeLogRecord(fields))
            for table in (self._kinds, self._lines, self._left_out):
                table.clear()
            self._timer = None
        finally:
            self.release()


_handler: Final = Thrifty(logging.StreamHandler(sys.stderr))


def configure_logging(level: str, form: str) -> None:
    _handler.target.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[_handler])
    logging.captureWarnings(True)
    logging.getLogger("pgweir").setLevel(level.upper())
