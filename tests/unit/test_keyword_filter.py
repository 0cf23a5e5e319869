"""The keyword filter gives the same answers with and without its first pass in C."""

import random

import pytest

from pgweir.sql.analyser import Analyser
from pgweir.sql.prefilter import FIRST_PASS
from pgweir.sql.stored import StoredEffects

pytestmark = pytest.mark.skipif(FIRST_PASS is None, reason="the first pass is not built")

PIECES = [
    *b'select SET into Insert update set_config set_tenant T1 1 9x _ U& U&" ; ( /* -- \' " . , & <+> \xc3\xa9'.split(),
    *[b" "] * 12,
    b"\0",
    b"n" * 59,
    b"n" * 70,
]
# Long enough to be remembered, and alike in their first bytes.
STARTS = [b""] * 4 + [b"select " + b"column, " * 40 + each + b" WHERE " for each in (b"a", b"t1", b"set_config")]


@pytest.mark.parametrize("names", [[], [b"set_tenant", b"t1"], [b"<+>", b"n" * 62]])
def test_the_first_pass_changes_no_answer(names):
    dice, found = random.Random(0), 0
    with_it, without = (Analyser(StoredEffects()).keyword_filter for _ in range(2))
    without.first_pass = None
    assert not with_it.matches(STARTS[-2] + b"\0", 0, len(STARTS[-2]) + 1)
    for name in names:
        with_it.add(name), without.add(name)
    for _ in range(4000):
        text = (
            dice.choice(STARTS)
            + b"".join(dice.choices(PIECES, k=dice.randint(0, 9)))
            + dice.choice([b"\0", b"\0set ", b""])
        )
        start, end = dice.choice([0, 0, min(2, len(text))]), dice.choice([len(text), len(text), max(len(text) - 3, 0)])
        expected = without.matches(text, start, max(start, end))
        assert with_it.matches(text, start, max(start, end)) == expected, text
        found += expected
    assert 200 < found < 3800


@pytest.mark.parametrize(
    "arguments",
    [(b"a", -1, 1, bytes(256), b"\0", 9), (b"a", 0, 2, bytes(256), b"\0", 9), (b"a", 0, 1, b"\1" * 256, b"\0", 9)],
)
def test_the_first_pass_refuses_what_would_take_it_out_of_its_text(arguments):
    with pytest.raises(ValueError, match="out of range"):
        FIRST_PASS(*arguments)
