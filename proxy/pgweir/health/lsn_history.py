"""Turning a standby's replay LSN into a time, by where the primary's WAL ended at each probe.

Only pgweir's own clock is used, and a standby that has all the WAL of an idle primary shows no delay.
"""

import bisect
import math
from collections import deque
from typing import Final

from pgweir.health.probe import ProbeResult

MAX_SAMPLES: Final = 4096
PAGE: Final = 8192
PAGE_HEADERS: Final = (24, 40)
LONGEST_RECORD: Final = 4 * PAGE  # the longest WAL record that is common


class LsnHistory:
    """The primary's recent probe results, in LSN order."""

    def __init__(self) -> None:
        self.samples: deque[ProbeResult] = deque(maxlen=MAX_SAMPLES)

    def add(self, sample: ProbeResult) -> None:
        # The new WAL page has only its header, which a standby's replay LSN does not include.
        if sample.flushed_lsn % PAGE == 0 and sample.head_lsn - sample.flushed_lsn in PAGE_HEADERS:
            sample = sample._replace(head_lsn=sample.flushed_lsn)
        if self.samples:
            last = self.samples[-1]
            if last.head_lsn > sample.head_lsn or last.timeline != sample.timeline:
                self.samples.clear()
            elif (last.head_lsn, last.flushed_lsn) == (sample.head_lsn, sample.flushed_lsn):
                self.samples.pop()
        self.samples.append(sample)

    def has_commits_until(self, standby: ProbeResult) -> float:
        """The time up to which `standby` has replayed every commit, even asynchronous ones not yet flushed."""
        return self._time_before(
            bisect.bisect_right(self.samples, standby.head_lsn, key=lambda sample: sample.head_lsn)
        )

    def has_flushed_until(self, standby: ProbeResult) -> float:
        """The time up to which `standby` has replayed what the primary had flushed.

        Delay is measured by this, since WAL can stay unflushed for many seconds, through no fault of a standby.
        """
        last = self.samples[-1]
        ends_in_a_record = last.flushed_lsn % PAGE == 0 and last.head_lsn > last.flushed_lsn
        if (
            ends_in_a_record
            and standby.flushed_lsn >= last.flushed_lsn > standby.head_lsn > last.flushed_lsn - LONGEST_RECORD
        ):
            return last.asked_at
        return self._time_before(
            bisect.bisect_right(self.samples, standby.head_lsn, key=lambda sample: sample.flushed_lsn)
        )

    def _time_before(self, index: int) -> float:
        return self.samples[index - 1].asked_at if index else -math.inf
