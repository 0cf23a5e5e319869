"""Traffic counters and timings, for each pool and each client."""

from collections import Counter
from typing import Final

from pgweir.net.clock import CLOCK
from pgweir.pool.histogram import Histogram

OTHER: Final = b"(other)"
PIPELINE_SIZES: Final = [2.0, 4.0, 8.0, 12.0, 16.0]
FORGOTTEN_AFTER: Final = 3600.0  # seconds; names often hold a process id, and would fill the table for good


class Usage:
    """How long the clients with one application_name have held a pool's server connections."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.last_at = 0.0


_NO_USAGE: Final = Usage()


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

    def sending(self) -> None:
        if self._busy_since == 0:
            self.asked_at = self._busy_since = CLOCK.now()
            if self.transaction_since == 0:
                self.transaction_since = self._busy_since

    def ready(self, idle: bool, worked: bool, more_pending: bool) -> None:
        """The server has sent ReadyForQuery."""
        at = CLOCK.now()
        if self._busy_since != 0:
            self._pool_stats.query_seconds += at - self._busy_since
        self._busy_since = at if more_pending else 0.0
        if idle:
            if worked:
                self._pool_stats.transactions.add(0.0 if self.transaction_since == 0 else at - self.transaction_since)
            self.transaction_since = self._busy_since

    def ran_pipelined(self, sent_at: float) -> None:
        pool_stats, seconds = self._pool_stats, CLOCK.now() - sent_at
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
