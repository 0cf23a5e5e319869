"""The check that a target's time grows no faster than its input, when parts of that input are repeated."""

import random
import time

SMALL = 4000  # bytes added to the smaller input
FACTOR = 8  # linear time grows by this, and quadratic time by its square
MAX_GROWTH = 3 * FACTOR
LEAST_TIME = 0.02  # seconds; anything shorter is mostly noise
ATTEMPTS = 3


def inflated(data, size):
    """Repeats two parts of `data`, chosen by its content: a cost can also be the product of two counts."""
    dice = random.Random(data)
    a, b, c, d = sorted(dice.randint(0, len(data)) for _ in range(4))
    first, second = data[a : min(b, a + dice.choice([1, 2, 8, 200]))], data[c:d]
    return b"".join([data[:a], _repeated(first, size // 2), data[a:c], _repeated(second, size // 2), data[c:]])


def check_linear(function, data, clock=time.process_time):
    def cost(size):
        text, began = inflated(data, size), clock()
        function(text)
        return clock() - began

    # A limit between the two sizes changes the path, and the time with it. So the growth must go on at a third size.
    for _ in range(ATTEMPTS):
        small, large = cost(SMALL), cost(SMALL * FACTOR)
        if large < LEAST_TIME or large < MAX_GROWTH * small or cost(SMALL * FACTOR * 4) < 8 * large:
            return
    raise AssertionError(f"{FACTOR} times the input takes {large / max(small, 1e-9):.0f} times as long")


def _repeated(part, size):
    return part * (size // len(part)) if part else b""
