"""Messages that a server sends, under the names that PostgreSQL's manual gives them."""

from typing import Final

from librt.strings import read_i32_be

from pgweir.wire.framing import HEADER, int32, message, string_end

AUTHENTICATION: Final = ord("R")
BACKEND_KEY_DATA: Final = ord("K")
BIND_COMPLETE: Final = ord("2")
CLOSE_COMPLETE: Final = ord("3")
COMMAND_COMPLETE: Final = ord("C")
COPY_DATA: Final = ord("d")
COPY_DONE: Final = ord("c")
COPY_IN_RESPONSE: Final = ord("G")
COPY_OUT_RESPONSE: Final = ord("H")
DATA_ROW: Final = ord("D")
EMPTY_QUERY_RESPONSE: Final = ord("I")
ERROR_RESPONSE: Final = ord("E")
FUNCTION_CALL_RESPONSE: Final = ord("V")
NEGOTIATE_PROTOCOL_VERSION: Final = ord("v")
NO_DATA: Final = ord("n")
NOTICE_RESPONSE: Final = ord("N")
NOTIFICATION_RESPONSE: Final = ord("A")
PARAMETER_DESCRIPTION: Final = ord("t")
PARAMETER_STATUS: Final = ord("S")
PARSE_COMPLETE: Final = ord("1")
PORTAL_SUSPENDED: Final = ord("s")
READY_FOR_QUERY: Final = ord("Z")
ROW_DESCRIPTION: Final = ord("T")

# The status in ReadyForQuery.
IDLE: Final = ord("I")
IN_TRANSACTION: Final = ord("T")
IN_FAILED_TRANSACTION: Final = ord("E")

# The code in an Authentication message.
AUTH_OK: Final = 0
AUTH_CLEARTEXT: Final = 3
AUTH_MD5: Final = 5
AUTH_SASL: Final = 10
AUTH_SASL_CONTINUE: Final = 11
AUTH_SASL_FINAL: Final = 12

READY_AND_IDLE: Final = message(READY_FOR_QUERY, b"I")


def authentication(code: int, payload: bytes = b"") -> bytes:
    return message(AUTHENTICATION, int32(code) + payload)


def parameter_status(name: bytes, value: bytes) -> bytes:
    return message(PARAMETER_STATUS, name + b"\0" + value + b"\0")


def read_parameter_status(body: bytes) -> tuple[bytes, bytes]:
    name, _, value = body[:-1].partition(b"\0")
    return name, value


def read_row(row: bytes) -> list[bytes | None]:
    """The values of a whole DataRow."""
    values: list[bytes | None] = []
    at = HEADER + 2
    while at < len(row):
        size = int(read_i32_be(row, at))
        at += 4
        values.append(None if size < 0 else row[at : at + size])
        at += max(size, 0)
    return values


def read_columns(description: bytes) -> bytes:
    """The name, type and modifier of each column in a whole RowDescription.

    These are what PostgreSQL compares before it says "cached plan must not change result type".
    The table that a column comes from is left out: it may be dropped and made again.
    """
    parts = [description[HEADER : HEADER + 2]]
    at = HEADER + 2
    while at < len(description):
        fixed = string_end(description, at, len(description)) + 1
        parts.append(description[at:fixed])
        parts.append(description[fixed + 6 : fixed + 16])
        at = fixed + 18
    return b"".join(parts)
