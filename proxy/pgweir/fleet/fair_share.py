"""Max-min fair division of slots."""

import bisect


def max_min_fair(available: int, demands: list[int]) -> tuple[list[int], int]:
    """Give each its demand, up to a common level, and the remainder one each to the first that want more.

    Returns the shares and that level.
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
