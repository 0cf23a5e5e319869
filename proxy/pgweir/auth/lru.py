"""Tables whose keys come from strangers, and so must be bounded."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(table: OrderedDict[Key, Value], key: Key, value: Value, max_size: int) -> None:
    """Past `most` entries, the one that was stored longest ago goes."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > max_size:
        table.popitem(last=False)
