"""Dividing slots fairly."""

import bisect


def max_min_fair(available: int, demands: list[int]) -> tuple[list[int], int]:
    """Nobody gets more than they ask, and the rest get the same, but that the first get what is left over.

    Also returns that level.
    """
    available = max(available, 0)
    levels = range(max(demands, default=0) + 1)
    level = bisect.bisect_right(levels, available, key=lambda level: sum(min(each, level) for each in demands)) - 1
    shares = [min(each, level) for each in demands]
    left = available - sum(shares)
    for index, demand in enumerate(demands):
        if left and demand > level:
            shares[index] += 1
            left -= 1
    return shares, level
