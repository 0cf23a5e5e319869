"""Recognises the CREATE, ALTER and DROP DATABASE statements that need a database to have no other sessions."""

from typing import Final

from pgweir.sql.lexer import SYMBOL, WORD
from pgweir.sql.set_forms import Token

DATABASE_VERBS: Final = frozenset([b"create", b"alter", b"drop"])
DEFAULT_TEMPLATE: Final = b"template1"


def database_needing_no_sessions(verb: bytes, tokens: list[Token]) -> bytes:
    """The database that must have no other sessions, or empty if there is none. `tokens` follow the word DATABASE."""
    if not tokens:
        return b""
    if verb == b"drop":
        return tokens[2][1] if len(tokens) > 2 and tokens[:2] == [(WORD, b"if"), (WORD, b"exists")] else tokens[0][1]
    options = tokens[1:]
    if verb == b"alter":
        moves = (WORD, b"tablespace") in options[:2]
        return tokens[0][1] if moves or options[:1] == [(WORD, b"rename")] else b""
    options = [token for token in options if token != (SYMBOL, b"=")]
    for at in range(len(options) - 1):
        if options[at] == (WORD, b"template") and options[at + 1] != (WORD, b"default"):
            return options[at + 1][1]
    return DEFAULT_TEMPLATE
