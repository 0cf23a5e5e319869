"""Traffic counters and timings, for each pool and each client."""

from collections import Counter
from typing import Final

from mypy_extensions import i64

from pgweir.net.clock import CLOCK
from pgweir.pool.histogram import Histogram
from pgweir.protocol.history import History
from pgweir.session.statement_stats import STATEMENTS, Owner

OTHER: Final = b"(other)"
PIPELINE_SIZES: Final = [2.0, 4.0, 8.0, 12.0, 16.0]
FORGOTTEN_AFTER: Final = 3600.0  # seconds; names often hold a process id, and would fill the table for good


class Usage:
    """How long the clients with one application_name have held a pool's server connections."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.last_at = 0.0


_NO_USAGE: Final = Usage()
_NO_HISTORY: Final = History()
_NO_OWNER: Final = (b"", b"", b"")


class PoolStats:
    """One pool's counters, for the metrics and the console."""

    def __init__(self) -> None:
        self.transactions: Final = Histogram()
        self.acquisitions = 0
        self.queries = 0
        self.query_seconds = 0.0
        self.received = 0
        self.sent = 0
        self.client_parses = 0  # this and the next four count named statements only
        self.server_parses = 0
        self.binds = 0
        self.hits = 0
        self.misses = 0
        self.state_checks = 0
        self.sequence_reads = 0
        self.switches = 0
        self.standby_reads = 0
        self.fallback_reads = 0
        self.reruns = 0
        self.pipelined_reads = 0  # those whose clients got the replies
        self.pipeline_sizes: Final = Histogram(PIPELINE_SIZES)
        self.pipeline_reruns: Counter[str] = Counter()
        self.pins: Counter[str] = Counter()
        self.held_seconds = 0.0
        self.usage: dict[bytes, Usage] = {}
        self.edition = 0  # grows when `usage` is pruned, so that clients look their entry up again
        self.max_names = 0

    def usage_of(self, name: bytes) -> Usage:
        if name not in self.usage and len(self.usage) - (OTHER in self.usage) >= self.max_names:
            name = OTHER
        if name not in self.usage:
            self.usage[name] = Usage()
        return self.usage[name]

    def forget_unused(self, at: float) -> None:
        self.usage = {name: usage for name, usage in self.usage.items() if at - usage.last_at < FORGOTTEN_AFTER}
        self.edition += 1


class ClientStats:
    """One client's timers, which add to its pool's counters. A start time of 0 means "not in progress"."""

    def __init__(self, pool_stats: PoolStats) -> None:
        self.asked_at = 0.0  # when it last sent a request with none outstanding
        self.transaction_since = 0.0
        self._pool_stats: Final = pool_stats
        self._busy_since = 0.0
        self.held_since = 0.0  # start of the time holding a server connection that is not yet in the pool's counters
        self._usage = _NO_USAGE
        self._usage_reported: object = None
        self._edition = 0
        # For the table of statements:
        self.owner: Owner = _NO_OWNER
        self.failed = False  # a request has, since the last ReadyForQuery
        self.last_seconds = 0.0  # that its last request took
        self.last_idle = 0.0  # and that it last paused for inside a transaction
        self._ready_at = 0.0
        self._history = _NO_HISTORY  # of the connection that it holds
        self._first: i64 = 0  # the position there of its first request
        self._unanswered: i64 = 0  # and of the first that is not yet in the table
        self._charged_at = 0.0  # the time until then is in the table

    def begin_hold(self, since: float, history: History) -> None:
        self.held_since, self._history = since, history
        self._first = self._unanswered = history.end

    def end_hold(self, reported: dict[bytes, bytes]) -> None:
        self.record_hold(reported)
        if self.transaction_since != 0:
            self.record_statement()
        self._history = _NO_HISTORY

    def idle_for(self, now: float) -> float:
        return now - self._ready_at

    def statement(self) -> bytes:
        """Its current or last statement on the connection that it holds, without literals."""
        history = self._history
        return STATEMENTS.shown(history.latest_text()) if history.end > self._first else b""

    def sending(self) -> None:
        if self._busy_since == 0:
            now = self.asked_at = self._busy_since = CLOCK.now()
            if self.transaction_since == 0:
                self.transaction_since = now
            else:
                self.last_idle = now - self._ready_at
                if (weight := STATEMENTS.weight(self.last_idle, False, now)) > 0:
                    self._record_idle((now - self._charged_at) * float(weight))
            self._charged_at = now

    def record_statement(self) -> None:
        """Add the time of a request that is still running, or of a transaction that is idle, to the table."""
        now, history = CLOCK.now(), self._history
        if self._busy_since != 0 and history.end > self._unanswered:
            STATEMENTS.add_batch(self.owner, history, self._unanswered, now - self._charged_at, 0, False)
        elif self._busy_since == 0 and self.transaction_since != 0:
            self._record_idle(now - self._charged_at)
        self._charged_at = now

    def _record_idle(self, seconds: float) -> None:
        last = self._unanswered - 1
        if last >= self._first and self._history is not _NO_HISTORY:
            requests = self._history.since(last, last + 1)
            STATEMENTS.add(self.owner, b"" if requests is None else requests[0].text, 0.0, seconds, 0, False)

    def _record_answered(self, at: float) -> None:
        history, seconds = self._history, at - self._charged_at
        if history.end > self._unanswered:
            weight = STATEMENTS.weight(self.last_seconds, self.failed, at)
            if weight > 0:
                STATEMENTS.add_batch(
                    self.owner, history, self._unanswered, seconds * float(weight), weight, self.failed
                )
            self._unanswered = history.end
        self._charged_at, self.failed = at, False

    def ready(self, idle: bool, worked: bool, more_pending: bool) -> None:
        """The server has sent ReadyForQuery."""
        at = self._ready_at = CLOCK.now()
        if self._busy_since != 0:
            self.last_seconds = at - self._busy_since
            self._pool_stats.query_seconds += self.last_seconds
            if not more_pending:
                self._record_answered(at)
        self._busy_since = at if more_pending else 0.0
        if idle:
            if worked:
                self._pool_stats.transactions.add(0.0 if self.transaction_since == 0 else at - self.transaction_since)
            self.transaction_since = self._busy_since

    def ran_pipelined(self, sent_at: float, own_seconds: float, fingerprint: bytes, failed: bool) -> None:
        now = CLOCK.now()
        pool_stats, seconds, weight = self._pool_stats, now - sent_at, STATEMENTS.weight(own_seconds, failed, now)
        if weight > 0:
            STATEMENTS.add(self.owner, fingerprint, own_seconds * float(weight), 0.0, weight, failed)
        self.asked_at = sent_at
        pool_stats.pipelined_reads += 1
        pool_stats.queries += 1
        pool_stats.query_seconds += seconds
        pool_stats.transactions.add(seconds)

    def record_hold(self, reported: dict[bytes, bytes]) -> None:
        pool_stats, until = self._pool_stats, CLOCK.now()
        if reported is not self._usage_reported or self._edition != pool_stats.edition:
            self._usage_reported, self._edition = reported, pool_stats.edition
            self._usage = pool_stats.usage_of(reported.get(b"application_name", b""))
        seconds = until - self.held_since
        self._usage.seconds += seconds
        self._usage.last_at = self.held_since = until
        pool_stats.held_seconds += seconds
