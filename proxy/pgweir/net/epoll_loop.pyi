"""The interface of the C extension in epoll_loop.c."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

class EpollLoop(Generic[T]):
    """An epoll set that reads and writes sockets in batches. `T` is the link that each callback is given."""

    def __new__(
        cls,
        on_data: Callable[[T, bytes, float], None],
        on_ready: Callable[[T, int, float], None],
        on_unsent: Callable[[T, bytes, float], None],
    ) -> EpollLoop[T]:
        """`on_data` gets empty bytes at end of file. `on_ready` and `on_unsent` must do their own socket I/O.

        The last argument of each is the monotonic time.
        """

    def add(self, fd: int, link: T, plain: bool) -> None:
        """The socket must be non-blocking. Only a `plain` one, without TLS, is read and written by the loop."""

    def watch(self, fd: int, events: int) -> None: ...
    def remove(self, fd: int) -> None:
        """Call before closing the socket. What has not been flushed is dropped."""

    def send(self, fd: int, data: bytes) -> None:
        """Send `data` now, or at the end of the current batch."""

    def flush(self, fd: int) -> None: ...
    def run(self) -> None:
        """Call when `fileno` is readable. It serves one batch or, after `embed`, all until the event loop has work."""

    def embed(self, uv_loop: object, library: bytes) -> bool:
        """Wait on behalf of this libuv loop. Call before `fileno`. Returns whether `library` has libuv's functions."""

    def set_read_size(self, size: int) -> None:
        """The most bytes to read from a socket at once, up to the size of the buffer."""

    def fileno(self) -> int: ...
    def combine_sends(self) -> bool:
        """Send each batch's writes with io_submit from now on. Returns whether the system allows it."""
