"""The text of a statement so large that it streams through, kept in the pieces in which it arrived.

Joining or hashing many megabytes at once would hold up the other clients.
"""

from pgweir.memory.budget import Account
from pgweir.memory.charge import Charge
from pgweir.wire import frontend as fe
from pgweir.wire.framing import append_piece, int32


class LongText:
    """All of a Parse that follows the statement's name."""

    def __init__(self, size: int, account: Account) -> None:
        self.size = size
        self.plain = True  # ASCII without backslashes, so no setting changes how it is read
        self._charge = Charge(size, account)
        self._text: list[bytes] = []
        self._types: list[bytes] | None = None  # what follows the text's terminator

    def add(self, piece: bytes) -> None:
        if self._types is not None:
            append_piece(self._types, piece)
            return
        text, terminator, types = piece.partition(b"\0")
        self.plain = self.plain and text.isascii() and b"\\" not in text
        append_piece(self._text, text)
        if terminator:
            self._types = [types]

    def parse_message(self, name: bytes, types: bytes) -> list[bytes]:
        """In pieces. `types`, unless empty, replaces the client's count and list of parameter types."""
        body = [name + b"\0", *self._text, b"\0", *([types] if types else self._types or [])]
        return [bytes([fe.PARSE]) + int32(4 + sum([len(each) for each in body])), *body]
