"""The console's results, on the wire."""

import struct
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Final

from pgweir.admin.instance import Instance
from pgweir.client.visit import Visit
from pgweir.wire import backend as be
from pgweir.wire.framing import message

Cell = str | bytes | float | None
Row = Sequence[Cell]

TYPES: Final = {"text": (25, -1), "int4": (23, 4), "int8": (20, 8), "float8": (701, 8), "numeric": (1700, -1)}
NULL: Final = b"\xff" * 4
_PACKED: Final = {"int4": "!i", "int8": "!q", "float8": "!d"}


@dataclass(frozen=True)
class Scene:
    """What a command can see."""

    instance: Instance
    name: bytes  # by which this client reached the console
    visitors: list[Visit]


class Table:
    def __init__(self, columns: str, rows: Callable[[Scene], Iterable[Row] | Awaitable[Iterable[Row]]]) -> None:
        """`columns` are like "name size:int4"; the type is text unless one is given."""
        self.columns = [(name, kind or "text") for name, _, kind in (each.partition(":") for each in columns.split())]
        self.rows = rows

    def description(self, binary: Sequence[bool]) -> bytes:
        fields = [
            name.encode() + struct.pack("!xihihih", 0, 0, *TYPES[kind], -1, packed)
            for (name, kind), packed in zip(self.columns, binary, strict=True)
        ]
        return message(be.ROW_DESCRIPTION, len(fields).to_bytes(2) + b"".join(fields))

    def data_row(self, row: Row, binary: Sequence[bool]) -> bytes:
        parts = [len(row).to_bytes(2)]
        for cell, (_, kind), packed in zip(row, self.columns, binary, strict=True):
            value = None if cell is None else _encode(cell, kind, packed)
            parts.append(NULL if value is None else len(value).to_bytes(4) + value)
        return message(be.DATA_ROW, b"".join(parts))


def _encode(cell: str | bytes | float, kind: str, binary: bool) -> bytes:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace").encode()
    if isinstance(cell, str):
        return cell.encode(errors="backslashreplace")
    number = round(cell, 6) if kind == "float8" else int(cell)
    if not binary or kind == "text":
        return str(number).encode()
    return _numeric(int(number)) if kind == "numeric" else struct.pack(_PACKED[kind], number)


def _numeric(number: int) -> bytes:
    """A count, in digits of base 10,000."""
    digits: list[int] = []
    while number:
        number, digit = divmod(number, 10_000)
        digits.insert(0, digit)
    return struct.pack(f"!4h{len(digits)}h", len(digits), max(len(digits) - 1, 0), 0, 0, *digits)
