"""What a client believes of its session, and what is true of a server connection."""

from typing import Final

from pgweir.session.replies import Replies
from pgweir.session.settings import NO_SETTINGS, Reported, Settings
from pgweir.session.statements import KnownTexts, Statement, StatementCache, StatementTable
from pgweir.sql.sieve import WORDS, Sieve
from pgweir.wire.backend import parameter_status

LEFTOVER: Final = Statement(b"", b"", False)  # stands for an unnamed statement that is nobody's


class Commons:
    """What all the sessions of one pool share."""

    def __init__(self) -> None:
        self.sieve = Sieve(WORDS)
        self.known = KnownTexts()
        self.transactions = 0


class Session:
    def __init__(self, commons: Commons, settings: Settings, reported: Reported) -> None:
        self.commons = commons
        self.settings = settings
        self.reported = reported
        self.statements = StatementTable()
        self.unnamed: Statement | None = None  # as last acknowledged
        self.unkept = False  # the unnamed statement was too large to keep, and has yet to be bound
        self.tainted = False  # since it took its connection, it may have changed a setting

    @property
    def context(self) -> bytes:
        """What statements that are parsed now may be shared under."""
        return b"" if self.tainted else self.settings.context

    def catch_up(self, reported: Reported) -> bytes:
        """The ParameterStatus messages that make `reported` the client's belief."""
        changed = [
            parameter_status(name, value) for name, value in reported.items() if self.reported.get(name) != value
        ]
        self.reported = reported
        return b"".join(changed)


class Backend:
    def __init__(self, reported: Reported, max_statements: int) -> None:
        self.replies = Replies()
        self.settings: Settings | None = NO_SETTINGS  # None: unknown
        self.reported = reported
        self.statements = StatementCache(max_statements)
        self.unnamed: Statement | None = None
