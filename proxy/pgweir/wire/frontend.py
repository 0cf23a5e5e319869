"""Messages that a client sends, under the names that PostgreSQL's manual gives them."""

from typing import Final

from pgweir.wire.framing import message

BIND: Final = ord("B")
CLOSE: Final = ord("C")
COPY_DATA: Final = ord("d")
COPY_DONE: Final = ord("c")
COPY_FAIL: Final = ord("f")
DESCRIBE: Final = ord("D")
EXECUTE: Final = ord("E")
FLUSH: Final = ord("H")
FUNCTION_CALL: Final = ord("F")
PARSE: Final = ord("P")
PASSWORD: Final = ord("p")
QUERY: Final = ord("Q")
SYNC: Final = ord("S")
TERMINATE: Final = ord("X")

# The first byte of a Describe or Close that is about a statement, not a portal.
STATEMENT: Final = ord("S")

FLUSH_MESSAGE: Final = message(FLUSH, b"")
SYNC_MESSAGE: Final = message(SYNC, b"")
TERMINATE_MESSAGE: Final = message(TERMINATE, b"")


def query(sql: bytes) -> bytes:
    return message(QUERY, sql + b"\0")


def parse(name: bytes, definition: bytes) -> bytes:
    """`definition` is all that follows the name: the text, its terminator and the parameter types."""
    return message(PARSE, name + b"\0" + definition)


def describe_statement(name: bytes) -> bytes:
    return message(DESCRIBE, b"S" + name + b"\0")


def close_statement(name: bytes) -> bytes:
    return message(CLOSE, b"S" + name + b"\0")
