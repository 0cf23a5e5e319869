"""The properties that `make fuzz` searches, on seeded changes to its examples."""

import contextlib
import random

import pytest

from fuzz.all_targets import TARGETS
from fuzz.growth import check_linear


def changed(examples, dice):
    data = bytearray(dice.choice(examples))
    for _ in range(dice.choice([0, 1, 1, 2, 5])):
        at, source = dice.randrange(len(data) + 1), dice.choice(examples)
        start = dice.randrange(len(source))
        new = dice.choice([b"", dice.randbytes(1), b"\0", b"\xff", source[start : start + dice.randrange(1, 20)]])
        data[at : at + dice.choice([0, 1, len(new), 9])] = new
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_changed_examples(name):
    function, examples = TARGETS[name]
    dice = random.Random(name)
    assert {function(changed(examples, dice)) for _ in range(4000)} == {True, False}


@pytest.mark.parametrize("power", [1, 2])
def test_quadratic_time_is_a_failure(power):
    now = [0.0]

    def function(data):
        now[0] += len(data) ** power * 1e-6

    with pytest.raises(AssertionError, match="times as long") if power == 2 else contextlib.nullcontext():
        check_linear(function, b"select set_config('a', 'b', false), 1, 2, 3", lambda: now[0])
