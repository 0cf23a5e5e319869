"""Splitting a byte stream into protocol messages, and forwarding unedited runs of them together."""

from typing import Final

from librt.strings import read_i32_be
from mypy_extensions import i64

HEADER: Final = 5  # a type byte and a length
MAX_LENGTH: Final = 0x3FFFFFFF  # PostgreSQL's own limit: one allocation

# What `Scanner.handle` may decide about a message.
PASS: Final = 0  # forward it, streaming whatever part has not arrived
DROP: Final = 1  # discard it, including whatever part has not arrived
MORE: Final = 2  # come back when more of it has arrived; say so with `Scanner.need`
STALL: Final = 3  # come back at the next scan, and touch nothing behind it until then


class ProtocolError(Exception):
    """The peer broke the protocol, so its connection cannot go on."""


def int32(value: int) -> bytes:
    return value.to_bytes(4, "big")


def message(kind: i64, body: bytes) -> bytes:
    return bytes([kind]) + int32(len(body) + 4) + body


def string_end(data: bytes, start: i64, limit: i64) -> i64:
    """The position of the terminator of the string at `start`."""
    at = start
    while at < limit:
        if data[at] == 0:
            return at
        at += 1
    raise ProtocolError("invalid string in message")


class Scanner:
    """The base of both data paths: it calls `handle` at each message's start, and returns the bytes to forward.

    Unedited input comes back as the same object. A length field never causes an allocation: only bytes that have
    arrived are held.
    """

    def __init__(self) -> None:
        self.stalled = False
        self.backlog: i64 = 0  # bytes held for a later scan
        self.plain_kind: i64 = -1  # for `handle`: messages of this kind that come right behind this one pass too
        self._longest: i64 = MAX_LENGTH
        self._held: list[bytes] = []
        self._needed: i64 = 0  # the backlog at which another scan is worth it
        self._rest: i64 = 0  # bytes still to come of a message that is streaming
        self._dropping = False
        self.tapping = False  # pass the rest of the streaming message to `tapped` too
        self._data = b""
        self._at: i64 = 0  # the start of the message being handled
        self._run: i64 = 0  # the start of the input that is neither in `_parts` nor left out
        self._parts: list[bytes] = []

    def handle(self, kind: i64, data: bytes, start: i64, end: i64) -> i64:
        """Decide about the message at data[start:end]. `end` may lie past the end of `data`."""
        raise NotImplementedError

    def tapped(self, piece: bytes, last: bool) -> None:
        raise NotImplementedError

    @property
    def half_sent(self) -> bool:
        """Part of a message has been forwarded, so nothing else may be written after it."""
        return self._rest > 0 and not self._dropping

    @property
    def mid_message(self) -> bool:
        return self._rest > 0 or self.backlog > 0

    def limit_size(self, size: int) -> None:
        """Set the largest message size. 0 means PostgreSQL's own limit."""
        self._longest = min(size - 1, MAX_LENGTH) if size else MAX_LENGTH

    def need(self, size: i64) -> i64:
        """For `handle`: wait until `size` bytes of this message are here."""
        self._needed = size
        return MORE

    def insert(self, data: bytes) -> None:
        """For `handle`: forward `data` ahead of this message."""
        self._cut(self._at, self._at)
        self._parts.append(data)

    def replace_start(self, upto: i64, data: bytes) -> None:
        """For `handle`: forward `data` in place of this message's bytes before position `upto`."""
        self._cut(self._at, upto)
        self._parts.append(data)

    def held(self) -> bytes:
        return b"".join(self._held)

    def put_back(self, messages: bytes) -> None:
        """Between messages: have the next scan begin with these."""
        self._held.insert(0, messages)
        self.backlog += len(messages)
        self._needed = 0

    def drop_backlog(self) -> None:
        self._held.clear()
        self.backlog = 0

    def scan(self, data: bytes) -> bytes:
        if self.backlog:
            if len(data) > 0:
                self._held.append(data)
                self.backlog += len(data)
            if self.backlog < self._needed:
                return b""
            data = self._held.pop() if len(self._held) == 1 else b"".join(self._held)
            self._held.clear()
            self.backlog = 0
        size: i64 = len(data)
        self.stalled = False
        self._needed = 0
        self._data = data
        at = self._rest
        if self.tapping:
            self.tapping = at > size
            self.tapped(data[:at], at <= size)
        self._run = at if self._dropping else 0
        plain_kind: i64 = -1
        while size - at >= HEADER:
            length = i64(read_i32_be(data, at + 1))
            if length < 4 or length > self._longest:
                valid = 4 <= length <= MAX_LENGTH
                raise ProtocolError("a message is larger than max_message_size" if valid else "invalid message length")
            end = at + 1 + length
            kind: i64 = data[at]
            if kind == plain_kind:
                at = end
                continue
            self._at = at
            self.plain_kind = -1
            decision = self.handle(kind, data, at, end)
            plain_kind = self.plain_kind
            if decision == DROP:
                self._cut(at, end)
            elif decision != PASS:
                self.stalled = decision == STALL
                break
            self._dropping = decision == DROP
            at = end
        self._data = b""
        self._rest = at - size if at > size else 0
        if at < size:
            self._held.append(data[at:])
            self.backlog = size - at
        if len(self._parts) == 0:
            return data if self._run == 0 and at >= size else data[self._run : at]
        self._parts.append(data[self._run : at])
        output = b"".join(self._parts)
        self._parts.clear()
        return output

    def _cut(self, start: i64, end: i64) -> None:
        if self._run < start:
            self._parts.append(self._data[self._run : start])
        self._run = end
