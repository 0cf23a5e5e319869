"""A cheap test of whether a catalog has changed, and in which ranges of OIDs."""

from bisect import insort
from collections.abc import Callable
from typing import Final, NamedTuple

from pgweir.catalog import queries
from pgweir.catalog.queries import LAST_OID, LAST_STOCK_OID, Queries, Range

RANGES_PER_QUERY: Final = 3


class Fingerprint(NamedTuple):
    """Row counts and sums of xmin for one range of OIDs: of pg_proc, and of the other catalogs."""

    functions: bytes
    others: bytes


class Fingerprints(NamedTuple):
    """The fingerprints of a whole catalog."""

    ranges: dict[Range, Fingerprint]
    snapshot: bytes  # taken before the first range; while the server's is the same, nothing has been committed


NO_FINGERPRINTS: Final = Fingerprints({}, b"")


def take_fingerprints(last: Fingerprints, note_count: Callable[[int], None]) -> Queries[Fingerprints]:
    """Fingerprint each range. Ranges keep their bounds until they outgrow them, so one change alters one fingerprint.

    `note_count` is called with the number of ranges known so far.
    """
    taken: dict[Range, Fingerprint] = {}
    waiting, snapshot = list(last.ranges), b""
    too_large = [] if waiting else [Range(LAST_STOCK_OID, LAST_OID)]
    while waiting or too_large:
        note_count(len(taken) + len(waiting) + len(too_large))
        if too_large:
            low, high = too_large.pop()
            end = min(int((yield queries.range_end(low))[0][0] or LAST_OID), high)
            insort(waiting, Range(low, end))
            too_large += [Range(end, high)] if end < high else []
            continue
        batch, waiting = waiting[:RANGES_PER_QUERY], waiting[RANGES_PER_QUERY:]
        first, *rows = yield queries.fingerprints(batch, b"" if snapshot else last.snapshot)
        if not rows:
            return last
        snapshot = snapshot or first[0] or b""
        for span, (outgrown, functions, others) in zip(batch, rows, strict=True):
            if outgrown == b"t":
                too_large.append(span)
            else:
                taken[span] = Fingerprint(functions or b"", others or b"")
    return Fingerprints(dict(sorted(taken.items())), snapshot)
