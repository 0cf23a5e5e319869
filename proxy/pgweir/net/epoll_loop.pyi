from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

class EpollLoop(Generic[T]):
    def __new__(
        cls,
        on_data: Callable[[T, bytes], None],
        on_ready: Callable[[T, int], None],
        on_unsent: Callable[[T, bytes], None],
    ) -> EpollLoop[T]:
        """`on_data` gets no bytes at a socket's end. The other two are left to read and write it themselves."""

    def add(self, fd: int, link: T, plain: bool) -> None:
        """It must be non-blocking. Only a `plain` socket is read and written by the loop."""

    def watch(self, fd: int, events: int) -> None: ...
    def remove(self, fd: int) -> None:
        """Before it is closed. What has not been flushed is dropped."""

    def send(self, fd: int, data: bytes) -> None:
        """Now, or at the end of the batch."""

    def flush(self, fd: int) -> None: ...
    def run(self) -> None:
        """Call when `fileno` is readable. It serves batch after batch, for a moment at most."""

    def leave(self) -> None:
        """Have `run` return after this batch."""

    def fileno(self) -> int: ...
    def combine_sends(self) -> bool:
        """Whether the system allows it."""
