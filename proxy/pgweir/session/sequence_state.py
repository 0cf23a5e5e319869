"""Whose values currval and lastval would show on a server connection, and what a pool does about that."""

from typing import Final, Literal

from mypy_extensions import i64

from pgweir.net.shared_times import SharedTimes, number_of

MAX_ASKED: Final = 64


class PoolSequences:
    """A pool does nothing about sequences until one of its clients has called currval or lastval."""

    def __init__(self, times: SharedTimes, key: tuple[bytes, ...]) -> None:
        self.discards = False  # a connection's values are discarded when it passes to another client
        self.carries = False  # a client's values are read after each transaction that may have changed them
        self.asked: dict[bytes, None] = {}  # sequences and tables that calls of currval have named, latest last
        self._automatic = True
        self._called = False
        # The cell may be another pool's too, so it holds a number of this pool's, and not a time.
        self._shared = times.of(b"sequences", *key)
        self._number = float(number_of(*key) + 1)

    def configure(self, setting: bool | Literal["auto"]) -> None:
        self._automatic = setting == "auto"
        self.carries = self._called if self._automatic else setting is True
        self.discards = self.discards or self.carries

    def note_call(self, rewritten: bool) -> None:
        """Carried values are of use only to a call that is `rewritten` to look at them."""
        self.discards = True
        if rewritten and not self._called:
            self._shared.stamp(self._number)
            self._called, self.carries = True, self.carries or self._automatic

    def follow_workers(self) -> None:
        if not self._called and self._shared.holds(self._number):
            self.note_call(True)

    def note_asked(self, name: bytes) -> None:
        self.asked.pop(name, None)
        self.asked[name] = None
        if len(self.asked) > MAX_ASKED:
            del self.asked[next(iter(self.asked))]


class BackendSequences:
    """Each number is a position in the connection's `History`."""

    def __init__(self) -> None:
        self.identity = object()  # for a session to remember it by, without keeping it alive
        self.user: object = None  # the client that has it, or had it last
        self.discarded: i64 = 0  # its values all come from later requests
        self.own_since: i64 = 0  # requests between these two were another client's, or have been overtaken elsewhere
        self.succeeded_since: i64 = 0  # no later request has failed, or has inserted no row
        self.saved: i64 = 0  # the client's carried values are as of here
        self.last_idle: i64 = 0  # a transaction has ended, and none of the later requests was part of it
        self.inserted: i64 = 0  # the latest INSERT came before here
        self.defined: set[bytes] = set()  # the client's carried values that the backend has too
        self.examined: i64 = -1  # the server was last asked which of its values are the client's own

    def pass_to(self, user: object, position: i64) -> None:
        self.user = user
        self.own_since = self.succeeded_since = self.saved = self.last_idle = position
        self.examined = -1
        if len(self.defined) > 0:
            self.defined.clear()
