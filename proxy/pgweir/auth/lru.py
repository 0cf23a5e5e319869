"""Bounded tables, for keys that unauthenticated clients can choose."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(table: OrderedDict[Key, Value], key: Key, value: Value, max_size: int) -> None:
    """Store `value`. Past `max_size` entries, the one that was stored longest ago is evicted."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > max_size:
        table.popitem(last=False)
