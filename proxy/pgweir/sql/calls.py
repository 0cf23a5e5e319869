"""The arguments of a call, as far as they are plain values."""

from typing import Final

from pgweir.sql.lexer import DOLLAR_STRING, STRING, SYMBOL, WORD
from pgweir.sql.set_forms import Token

MAX_ARGUMENTS: Final = 100
_CAST_WORDS: Final = frozenset(b"cast as text varchar character varying bool boolean pg_catalog unknown".split())


class Call:
    def __init__(self, depth: int) -> None:
        self.depth = depth  # of parentheses, inside it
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
            if text not in b"():." and len(self.arguments[-1]) < 3:
                self.arguments[-1].append((kind, text))
        elif len(self.arguments[-1]) < 3 and not (kind == WORD and (self._in_cast or text in _CAST_WORDS)):
            self.arguments[-1].append((STRING if kind == DOLLAR_STRING else kind, text))
        self._in_cast = text == b":" or text == b"as"

    def value(self, index: int) -> Token:
        """The argument, if it is a single token."""
        tokens = self.arguments[index] if index < len(self.arguments) else []
        return tokens[0] if len(tokens) == 1 else (SYMBOL, b"")

    def strings(self) -> list[bytes | None]:
        values = [self.value(index) for index in range(len(self.arguments))]
        return [text if kind == STRING else None for kind, text in values]
