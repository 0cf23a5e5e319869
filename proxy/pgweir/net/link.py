"""The relay's interface to a socket."""

from typing import Final

from mypy_extensions import trait


@trait
class Receiver:
    """The callbacks of a `Link`, like an asyncio protocol."""

    def received(self, data: bytes) -> None:
        raise NotImplementedError

    def writable_changed(self) -> None:
        """`Link.writable` has changed: stop or restart whatever feeds this link."""
        raise NotImplementedError

    def input_ended(self) -> bool:
        """The peer has closed at least its sending side. Returns whether the link stays open for writing."""
        return False

    def disconnected(self) -> None:
        """Nothing more will be received. Called once, and never from inside a call to the link."""
        raise NotImplementedError


class _NoReceiver(Receiver):
    def writable_changed(self) -> None:
        pass

    def disconnected(self) -> None:
        pass


NO_RECEIVER: Final = _NoReceiver()


class Link:
    """A connected socket with buffered writes and flow control, like an asyncio transport."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self.writable = True  # False while the peer is behind with reading
        self.unsent_bytes = 0
        self.max_charge = 1 << 40  # the most of those that counts against the memory budget

    def write(self, data: bytes) -> None:
        """Never blocks, and does nothing on a link that has ended."""
        raise NotImplementedError

    def set_reading(self, reading: bool) -> None:
        raise NotImplementedError

    def has_unread(self) -> bool:
        """Whether bytes have reached this machine that the receiver has not been given."""
        raise NotImplementedError

    def peer_gone(self) -> bool:
        """Whether it is known that nothing written can reach the peer."""
        raise NotImplementedError

    def write_eof(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Send what has been written, then close."""
        raise NotImplementedError

    def abort(self) -> None:
        raise NotImplementedError
