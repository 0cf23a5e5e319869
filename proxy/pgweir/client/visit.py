"""Who a client that has logged in is, and what it is doing."""

import logging
from dataclasses import dataclass, field
from typing import Final

from pgweir.client.siblings import SeatWanted
from pgweir.net.line import Line
from pgweir.net.peer import Peer
from pgweir.session.replies import NOTHING, Replies
from pgweir.session.state import Session
from pgweir.wire.backend import IDLE, IN_FAILED_TRANSACTION

_every_one: Final = logging.getLogger("pgweir.audit")


@dataclass(slots=True)
class Visit:
    user: bytes
    database: bytes  # as it asked for it
    line: Line
    peer: Peer
    cancel_key: bytes = field(repr=False)
    seat: SeatWanted

    @property
    def login_id(self) -> int:
        """What the client takes for its backend's process id."""
        return int.from_bytes(self.cancel_key[:4])

    def log(self, event: str) -> None:
        user, database = (name.decode(errors="backslashreplace") for name in (self.user, self.database))
        text = 'client %d from %s %s: user "%s", database "%s"'
        _every_one.info(text, self.line.number, self.peer, event, user, database)


def doing(session: Session, replies: Replies) -> str:
    """With the server connection that it holds."""
    if replies.kind != NOTHING:
        return "active"
    if replies.status == IN_FAILED_TRANSACTION:
        return "idle in failed transaction"
    if replies.status != IDLE or not replies.at_rest:
        return "idle in transaction"
    if session.pin is not None:
        return f"pinned by {session.pin.value}"
    return "idle in session mode" if session.session_mode else "idle"
