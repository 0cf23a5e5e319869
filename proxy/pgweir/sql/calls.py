"""Collects the arguments of a function call, and recognises literals, parameters and simple concatenations."""

from typing import Final

from pgweir.sql.effects import Effects
from pgweir.sql.lexer import DOLLAR_STRING, STRING, SYMBOL, WORD
from pgweir.sql.set_forms import Token

MAX_ARGUMENTS: Final = 100
MAX_TOKENS: Final = 5  # kept of each argument: one more than the longest form that is understood
COMPUTED_VALUE: Final[Token] = (SYMBOL, b"")
_CAST_WORDS: Final = frozenset(b"cast as text varchar character varying bool boolean pg_catalog unknown".split())
_BAR: Final[Token] = (SYMBOL, b"|")
_EQUALS: Final[Token] = (SYMBOL, b"=")
_COMMA: Final[Token] = (SYMBOL, b",")


class Call:
    """The arguments of one function call or EXECUTE, fed token by token."""

    def __init__(self, depth: int, callee: Effects | None = None) -> None:
        self.depth = depth  # the parenthesis depth of its arguments
        self.callee = callee  # of a stored function that takes a setting's name; None for set_config and EXECUTE
        self.arguments: list[list[Token]] = [[]]  # the first few tokens of each, without casts and parentheses
        self._in_cast = False
        self._brackets = 0

    def add(self, kind: int, text: bytes, depth: int) -> None:
        if kind == SYMBOL and (text == b"[" or text == b"]"):
            self._brackets += 1 if text == b"[" else -1
        outermost = depth == self.depth and self._brackets == 0
        if kind == SYMBOL and text == b"," and outermost and len(self.arguments) < MAX_ARGUMENTS:
            self.arguments.append([])
        elif kind == SYMBOL:
            if text not in b"():." and len(self.arguments[-1]) < MAX_TOKENS:
                self.arguments[-1].append((kind, text))
        elif len(self.arguments[-1]) < MAX_TOKENS and not (kind == WORD and (self._in_cast or text in _CAST_WORDS)):
            self.arguments[-1].append((STRING if kind == DOLLAR_STRING else kind, text))
        self._in_cast = text == b":" or text == b"as"

    def value(self, index: int) -> Token:
        """The argument, if it is a single token."""
        prefix, token = self.prefixed_value(index)
        return COMPUTED_VALUE if prefix else token

    def prefixed_value(self, index: int) -> tuple[bytes, Token]:
        """The argument as a literal prefix and one token. Understands 'a.' || x, concat('a.', x), format('a.%s', x)."""
        tokens = self.arguments[index] if index < len(self.arguments) else []
        if len(tokens) == 1:
            return b"", tokens[0]
        if len(tokens) == 4 and tokens[0][0] == STRING and tokens[1] == _BAR and tokens[2] == _BAR:
            return tokens[0][1], tokens[3]
        if len(tokens) == 4 and tokens[1][0] == STRING and tokens[2] == _COMMA:
            text = tokens[1][1]
            if tokens[0] == (WORD, b"concat"):
                return text, tokens[3]
            if tokens[0] == (WORD, b"format") and text.endswith(b"%s") and text.count(b"%") == 1:
                return text[:-2], tokens[3]
        return b"", COMPUTED_VALUE

    def named_strings(self) -> list[bytes]:
        """The values, if every argument is a string in named notation, as in f(key => 'a.b')."""
        plain = all(
            len(each) >= 3 and each[-1][0] == STRING and each[1:-1] in ([_EQUALS], [_EQUALS, (SYMBOL, b">")])
            for each in self.arguments
        )
        return [each[-1][1] for each in self.arguments] if plain else []

    def strings(self) -> list[bytes | None]:
        values = [self.value(index) for index in range(len(self.arguments))]
        return [text if kind == STRING else None for kind, text in values]
