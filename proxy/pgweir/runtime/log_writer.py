"""Writing log lines from a thread, so that a full pipe, a stalled disk or a stuck syslog cannot stop the relay."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final

MAX_QUEUED: Final = 1 << 20  # bytes of lines, for each destination
# A line is normally written before the event that it reports takes effect, so the caller waits this long for it.
BRIEF_WAIT: Final = 0.01
NO_WAIT_FOR: Final = 10.0  # seconds after a line has taken longer than that
EXIT_WAIT: Final = 1.0

Job = Callable[[], object]


class LogWriter:
    """One destination's queue of writes. Lines that do not fit, or that cannot be written, are dropped and counted."""

    def __init__(self) -> None:
        self.dropped = 0
        self._queue: deque[tuple[Job, int]] = deque()  # the first stays until it has been written
        self._bytes = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._slow_until = 0.0

    def submit(self, job: Job, size: int = 0) -> None:
        """`size` is that of the line. A job without one, such as closing a file, is never dropped."""
        with self._changed:
            if size and self._bytes + size > MAX_QUEUED:
                self.dropped += 1
                return
            if self._thread is None:
                self._thread = threading.Thread(target=self._write_forever, name="log", daemon=True)
                self._thread.start()
            self._queue.append((job, size))
            self._bytes += size
            self._changed.notify_all()
            waits = len(self._queue) == 1 and time.monotonic() >= self._slow_until
            if waits and not self._changed.wait_for(lambda: not self._queue, BRIEF_WAIT):
                self._slow_until = time.monotonic() + NO_WAIT_FOR

    def finish(self) -> None:
        """At exit: give the queued lines a moment to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, EXIT_WAIT)

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                job, size = self._queue[0]
            failed = False
            try:
                job()
            except (OSError, ValueError):  # a full disk, or a closed pipe
                failed = True
            with self._changed:
                self._queue.popleft()
                self._bytes -= size
                self.dropped += failed and size > 0
                self._changed.notify_all()
