"""The properties that `make fuzz` searches, on seeded changes to its examples."""

import random

import pytest

from fuzz.targets import TARGETS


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
