"""Where the primary's log ended at each probe, which turns a standby's position into a time.

Only pgweir's own clock is used, and an idle primary leaves a standby that has it all up to date.
"""

import bisect
import math
from collections import deque
from typing import Final

from pgweir.health.probe import ProbeResult

MAX_SAMPLES: Final = 4096
PAGE: Final = 8192
PAGE_HEADERS: Final = (24, 40)
LONGEST_RECORD: Final = 4 * PAGE  # of those that are common


class LsnHistory:
    def __init__(self) -> None:
        self.samples: deque[ProbeResult] = deque(maxlen=MAX_SAMPLES)

    def add(self, sample: ProbeResult) -> None:
        # no record is on the new page yet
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
        """Asynchronous ones too, which the primary may not have flushed."""
        return self._time_before(
            bisect.bisect_right(self.samples, standby.head_lsn, key=lambda sample: sample.head_lsn)
        )

    def has_flushed_until(self, standby: ProbeResult) -> float:
        """What a primary has not flushed can lie there for many seconds, and no standby is to blame for that."""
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
