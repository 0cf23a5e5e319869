"""What the doctor says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "advice", "warning", "problem"]
    text: str


def span(seconds: float) -> str:
    """A duration in a unit that suits it, as a setting could be written."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size or seconds == size:
            return f"{seconds / size:.3g}{unit}" if seconds < 1000 * size else f"{seconds / size:.0f}{unit}"
    return f"{seconds:.3g}s" if seconds >= 1 or not seconds else f"{seconds * 1000:.0f}ms"
