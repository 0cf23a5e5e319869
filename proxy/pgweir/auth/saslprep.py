"""SASLprep (RFC 4013) as PostgreSQL applies it to passwords.

Unlike the RFC, PostgreSQL looks for prohibited characters and checks the direction of writing before it normalizes,
and uses a password that fails either test as it is.
"""

import stringprep
import unicodedata
from typing import Final

_PROHIBITED: Final = (
    stringprep.in_table_a1,
    stringprep.in_table_c21_c22,
    stringprep.in_table_c3,
    stringprep.in_table_c4,
    stringprep.in_table_c6,
    stringprep.in_table_c7,
    stringprep.in_table_c8,
    stringprep.in_table_c9,
)


def saslprep(password: bytes) -> bytes:
    if password.isascii():
        return password
    try:
        text = password.decode()
    except UnicodeDecodeError:
        return password
    text = text.translate({ord(each): _mapped(each) for each in set(text)})
    if not text or _is_prohibited(text):
        return password
    # By today's Unicode, as in PostgreSQL: the RFC's version, 3.2, has five mappings that were corrected later.
    return unicodedata.normalize("NFKC", text).encode()


def _mapped(character: str) -> str:
    if stringprep.in_table_c12(character):  # first, since the zero-width space is in both tables
        return " "
    return "" if stringprep.in_table_b1(character) else character


def _is_prohibited(text: str) -> bool:
    characters, right_to_left = set(text), stringprep.in_table_d1
    if any(in_table(each) for each in characters for in_table in _PROHIBITED):
        return True
    if not any(map(right_to_left, characters)):
        return False
    return any(map(stringprep.in_table_d2, characters)) or not (right_to_left(text[0]) and right_to_left(text[-1]))
