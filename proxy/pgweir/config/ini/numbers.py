"""Numbers as PgBouncer reads them, which is as C does, and the nearest that a setting of pgweir's can hold."""

import re
from collections.abc import Callable
from typing import Final

from pgweir.config.values import LONGEST, MAX_COUNT, read_switch

Parser = Callable[[object], object]

_INTEGER: Final = re.compile(r"[+-]?(?:(?P<hex>0[xX][0-9a-fA-F]{1,16})|(?P<octal>0[0-7]{0,22})|[1-9][0-9]{0,19})")
_REAL: Final = re.compile(r"\+?(?:[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")
_BOUNDS: Final = (0, 1, 127, 32767, MAX_COUNT, LONGEST, (1 << 31) - 1)  # of the types in `values`


def read_integer(text: str) -> int | None:
    """As strtol(3): 0x begins a hexadecimal number, and 0 an octal one."""
    found = _INTEGER.fullmatch(text)
    return None if found is None else int(text, 16 if found["hex"] else 8 if found["octal"] else 10)


def read_real(text: str) -> float | None:
    return float(text) if _REAL.fullmatch(text) else None


def leading_integer(text: str) -> int:
    """As atoi(3): whatever follows the digits is ignored, and no digits mean 0."""
    found = re.match(r"\s*[+-]?[0-9]{1,20}", text)
    return int(found[0]) if found else 0


def accepts(parse: Parser, text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def nearest(number: float, parse: Parser) -> str:
    """`number`, or else the closest to it that `parse` accepts."""
    if parse is read_switch:
        return "1" if number else "0"
    candidates = sorted([number, *_BOUNDS], key=lambda each: abs(each - number))
    return next(text for each in candidates if accepts(parse, text := f"{each:f}".rstrip("0").rstrip(".")))
