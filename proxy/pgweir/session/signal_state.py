"""What is known of the clients that a statement is about to cancel or terminate."""

from collections.abc import Callable
from typing import Final

from mypy_extensions import mypyc_attr

TERMINATE_OFFSET: Final = 1  # added to a login id, it stands for terminating that client


@mypyc_attr(allow_interpreted_subclasses=True)
class SignalPort:
    """Reaches the clients of all the instance's workers. Afterwards, it has the caller's connection go on."""

    def look_up(self, caller: int, login_ids: list[int], then: Callable[[dict[int, bytes]], None]) -> None:
        """`then` is given the server's user for each of them that is a client of the same server."""
        raise NotImplementedError

    def signal(self, caller: int, login_id: int, terminate: bool, then: Callable[[], None]) -> None:
        raise NotImplementedError

    def cancel_early(self, caller: int, login_id: int) -> None:
        """For a request that is queued, if the caller is sure to be allowed."""
        raise NotImplementedError


class Signals:
    """Of one client."""

    def __init__(self) -> None:
        self.wanted: list[int] = []  # the login ids in the request that is waiting
        self.users: dict[int, bytes] | None = None  # of those, once they have been looked up
        self.permitted: set[bytes] | None = None  # the users that this client may signal, once the server has said
        self.asking = False
        self.allowed: set[int] = set()  # the numbers that this client's requests may bring up in a warning
        self.sent_early = 0  # the login id that was cancelled while the request waited for a connection
        self.already_cancelled = 0  # the same, once the request has been sent
