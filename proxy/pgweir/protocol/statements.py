"""Prepared statements: as a client knows them, and as a server connection holds them."""

import itertools
import secrets
from typing import Final

from mypy_extensions import i64

from pgweir.sql.analyser import Analyser
from pgweir.sql.effects import FOLDS, Effects
from pgweir.sql.lexer import dialect_of
from pgweir.sql.literals import has_time_literal
from pgweir.wire.backend import read_columns
from pgweir.wire.errors import LIMIT_EXCEEDED, own_error

MAX_NAME: Final = 63  # PostgreSQL compares no more of a name than this
MAX_STATEMENTS: Final = 100_000  # per client
MAX_STATEMENT_BYTES: Final = 128 << 20  # per client
MAX_CACHED_BYTES: Final = 16 << 20  # per server connection
MAX_KNOWN: Final = 4096  # per pool

TOO_MANY_STATEMENTS: Final = own_error(
    LIMIT_EXCEEDED,
    f"a client may keep {MAX_STATEMENTS} prepared statements, of {MAX_STATEMENT_BYTES >> 20} MiB in all",
    "Close the statements that are no longer needed.",
)

# Random, so that no name of a client's can be mistaken for one of these.
PREFIX: Final = b"pgweir_" + secrets.token_hex(4).encode() + b"_"
NEVER_PREPARED: Final = PREFIX + b"none"
_serials: Final = itertools.count(1)


def fresh_name() -> bytes:
    return PREFIX + f"{next(_serials):08}".encode()


class Description:
    """What Describe said of a statement. Either part is empty until it is known."""

    def __init__(self) -> None:
        self.parameters = b""  # the whole ParameterDescription
        self.rows = b""  # the whole RowDescription or NoData

    def matches(self, other: "Description") -> bool:
        if self.parameters and self.parameters != other.parameters:
            return False
        return self.rows == other.rows or read_columns(self.rows) == read_columns(other.rows)


class ClientStatement(Description):
    """A prepared statement as its client knows it, whichever server connections have it."""

    def __init__(self, name: bytes, source: bytes, reported: dict[bytes, bytes]) -> None:
        super().__init__()
        self.name = name
        self.source = source  # as in the client's Parse; empty if it was too large to keep
        self.definition = source  # as the server is given it
        self.effects: Effects | None = None
        self.analysed: i64 = -1  # the version of the analyser that gave `effects`
        self.reported = reported  # ParameterStatus values when it was parsed, which say how to lex it
        self.from_sql = False  # made by PREPARE, so its text is all that followed the name
        self.context = b""  # digest of the settings that it was parsed under; empty if it must not be shared
        self.key = b""  # in a `StatementCache`; equal for statements that may be shared
        self.value_context = b""  # digest of the settings that decide what its literals mean

    def analyse(self, analyser: Analyser) -> None:
        """Bring `effects` up to date. They depend on the catalog, which can change while the statement exists."""
        if self.analysed != analyser.version and len(self.source) > 0:
            self.effects = analyser.effects(self.source, 0, len(self.source), self.reported)
            self.analysed = analyser.version
            if self.effects is not None and self.context and self._folds():
                self.share(b"")

    def reads_the_same(self, reported: dict[bytes, bytes]) -> bool:
        text = self.definition.partition(b"\0")[0]
        encoding, strings = b"client_encoding", b"standard_conforming_strings"
        same_characters = text.isascii() or reported.get(encoding) == self.reported.get(encoding)
        return same_characters and (b"\\" not in text or reported.get(strings) == self.reported.get(strings))

    def share(self, context: bytes) -> None:
        """Set `key`, so that clients with the same settings `context` share the statement on a server.

        It stays private if its plan may hold a value of this client's, or the time at which a literal like 'now' was
        read.
        """
        text = self.definition.partition(b"\0")[0]
        private = not context or self._folds() or has_time_literal(text, dialect_of(self.reported))
        self.context = b"" if private else context
        self.key = context + self.definition if self.context else fresh_name()

    def _folds(self) -> bool:
        return self.effects is not None and self.effects.has(FOLDS)


class StatementTable:
    """One client's named statements."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, ClientStatement] = {}
        self._bytes = 0

    @property
    def size(self) -> int:
        """In bytes, with an allowance for each statement."""
        return self._bytes + 100 * len(self.by_name)

    def can_add(self, size: int) -> bool:
        return len(self.by_name) < MAX_STATEMENTS and self._bytes + size <= MAX_STATEMENT_BYTES

    def add(self, statement: ClientStatement) -> None:
        self.by_name[statement.name] = statement
        self._bytes += len(statement.definition)

    def remove(self, name: bytes) -> ClientStatement | None:
        statement = self.by_name.pop(name, None)
        if statement is not None:
            self._bytes -= len(statement.definition)
        return statement

    def clear(self) -> None:
        self.by_name.clear()
        self._bytes = 0


class ServerStatement(Description):
    """A prepared statement as it exists on one server connection."""

    def __init__(self, statement: ClientStatement) -> None:
        super().__init__()
        self.name = fresh_name()
        self.key = statement.key
        self.size = len(statement.definition)
        self.parsed_for: ClientStatement | None = statement
        self.alias = statement.name  # its latest client's name for it, which errors are rewritten to show


class StatementCache:
    """The statements on one server connection, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.pending_close: list[bytes] = []  # still on the server, and to be closed with the next Parse
        self._capacity = capacity
        self._by_key: dict[bytes, ServerStatement] = {}
        self._latest: ServerStatement | None = None
        self._bytes = 0

    @property
    def size(self) -> int:
        return len(self._by_key)

    def use(self, key: bytes) -> ServerStatement | None:
        entry = self._by_key.get(key)
        if entry is not None and entry is not self._latest:
            del self._by_key[key]
            self._by_key[key] = self._latest = entry
        return entry

    def add(self, entry: ServerStatement) -> None:
        outdated = self._by_key.get(entry.key)
        if outdated is not None:
            self.evict(outdated)
        while self._by_key and (len(self._by_key) >= self._capacity or self._bytes + entry.size > MAX_CACHED_BYTES):
            self.evict(next(iter(self._by_key.values())))
        self._by_key[entry.key] = self._latest = entry
        self._bytes += entry.size

    def evict(self, entry: ServerStatement) -> None:
        if self.forget(entry):
            self.pending_close.append(entry.name)

    def forget(self, entry: ServerStatement) -> bool:
        if self._by_key.get(entry.key) is not entry:
            return False
        del self._by_key[entry.key]
        self._bytes -= entry.size
        return True

    def evict_all(self) -> None:
        for entry in list(self._by_key.values()):
            self.evict(entry)

    def clear(self) -> None:
        self._by_key.clear()
        self.pending_close.clear()
        self._bytes = 0

    def alias_of(self, name: bytes) -> bytes:
        for entry in self._by_key.values():
            if entry.name == name:
                return entry.alias
        return name


class KnownTexts:
    """The statements that a pool's server recently parsed without error, so that pgweir can answer a Parse itself."""

    def __init__(self) -> None:
        self._hashes: dict[int, None] = {}

    def add(self, statement: ClientStatement) -> None:
        self._hashes.pop(hash(statement.key), None)
        self._hashes[hash(statement.key)] = None
        if len(self._hashes) > MAX_KNOWN:
            del self._hashes[next(iter(self._hashes))]

    def has(self, statement: ClientStatement) -> bool:
        return hash(statement.key) in self._hashes
