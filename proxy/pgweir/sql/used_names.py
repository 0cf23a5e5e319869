"""The names by which a statement, or a function's body, may reach a stored object."""

from typing import Final

from mypy_extensions import i64

from pgweir.sql.lexer import NAME, SYMBOL, WORD, Dialect, Lexer

# The first byte of a name says what to look it up among.
FUNCTION: Final = b"f"
RELATION_OR_TYPE: Final = b"r"
OPERATOR: Final = b"o"

_OPERATOR_CHARACTERS: Final = b"+-*/<>=~!@#%^&|`?"
_READS: Final = frozenset(b"select with values table (".split())
_WRITES_OR_LOCKS: Final = frozenset(b"insert update delete merge into".split())


class UsedNames(Lexer):
    """A lexer that collects every word and operator. It knows no grammar, so it finds too many and never too few."""

    def __init__(self, text: bytes) -> None:
        super().__init__(Dialect(b"", True))
        self.names: set[bytes] = set()
        self.is_one_read = False  # a single SELECT that neither writes nor locks rows, as far as its text shows
        self.has_execute = False
        self._last = b""  # the latest token, or empty at the start
        self._last_is_name = False
        self._ended = False
        self._operator = b""
        self._operator_end: i64 = -1
        self.feed(text, True)
        self._end_operator()

    def token(self, kind: i64, text: bytes, end: i64) -> None:
        last, named, symbol = self._last, kind == WORD or kind == NAME, text if kind == SYMBOL else b""
        if not last:
            self.is_one_read = (kind == WORD or kind == SYMBOL) and text in _READS
        if self._ended and symbol != b";":
            self.is_one_read = False
        if kind == WORD and last != b".":
            self.has_execute = self.has_execute or text == b"execute"
            if text in _WRITES_OR_LOCKS or (text == b"share" and last in (b"for", b"key")):
                self.is_one_read = False
        if named:
            self.names.add(RELATION_OR_TYPE + text)
            if last == b".":  # PostgreSQL reads x.f as f(x)
                self.names.add(FUNCTION + text)
        elif symbol == b"(" and self._last_is_name:
            self.names.add(FUNCTION + last[1:] if last[:1] == b'"' else FUNCTION + last)
        elif len(symbol) == 1 and symbol in _OPERATOR_CHARACTERS:
            if end != self._operator_end + 1:
                self._end_operator()
            self._operator, self._operator_end = self._operator + symbol, end
        self._ended = self._ended or symbol == b";"
        self._last = b'"' + text if kind == NAME else text if kind == WORD else symbol or b"'"
        self._last_is_name = named

    def _end_operator(self) -> None:
        if self._operator:  # PostgreSQL may read a final + or - as an operator of its own
            self.names |= {OPERATOR + self._operator, OPERATOR + self._operator.rstrip(b"+-")}
        self._operator = b""
