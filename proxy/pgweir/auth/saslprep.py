"""SASLprep (RFC 4013), which gives the different spellings of a Unicode password one form."""

import stringprep
import unicodedata
from typing import Final

_PROHIBITED: Final = (
    stringprep.in_table_a1,
    stringprep.in_table_b1,
    stringprep.in_table_c12,
    stringprep.in_table_c21_c22,
    stringprep.in_table_c3,
    stringprep.in_table_c4,
    stringprep.in_table_c5,
    stringprep.in_table_c6,
    stringprep.in_table_c7,
    stringprep.in_table_c8,
    stringprep.in_table_c9,
)


def saslprep(password: bytes) -> bytes:
    """As in PostgreSQL, a password that is not UTF-8, or that the rules prohibit, is used as it is."""
    if password.isascii():
        return password
    try:
        kept = [each for each in password.decode() if not stringprep.in_table_b1(each)]
    except UnicodeDecodeError:
        return password
    spaced = "".join(" " if stringprep.in_table_c12(each) else each for each in kept)
    text = unicodedata.ucd_3_2_0.normalize("NFKC", spaced)
    if not text or _mixes_directions(text) or any(prohibits(each) for each in text for prohibits in _PROHIBITED):
        return password
    return text.encode()


def _mixes_directions(text: str) -> bool:
    """Text with a right-to-left character must begin and end with one, and have no left-to-right one."""
    right_to_left = [*map(stringprep.in_table_d1, text)]
    if not any(right_to_left):
        return False
    return not (right_to_left[0] and right_to_left[-1]) or any(map(stringprep.in_table_d2, text))
