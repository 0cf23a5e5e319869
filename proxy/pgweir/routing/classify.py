"""Deciding from a transaction's first batch whether a standby may run it."""

from typing import Final

from mypy_extensions import i64

from pgweir.protocol.statements import MAX_NAME, ClientStatement
from pgweir.rewrite.prepared import MAX_WHOLE, StatementMapper
from pgweir.session.settings import Settings
from pgweir.session.state import Session
from pgweir.sql.analyser import MAX_ANALYSED_AT_ONCE
from pgweir.sql.call_sites import SIGNALLERS
from pgweir.sql.classify import BEGIN, END, MODES, NO, PASSIVE, READ, UNSPECIFIED, YES, StatementClass
from pgweir.sql.effects import LISTENS, PINS, SLOTS, UNTRACKED, Action, Effects
from pgweir.wire import frontend as fe
from pgweir.wire.framing import HEADER, message_end, string_end

# Where a transaction should go.
PRIMARY: Final = 0
STANDBY: Final = 1
ANY_STANDBY: Final = 2  # even one that has yet to replay the client's writes

MAX_LOOKAHEAD: Final = 64  # messages
_TRUE: Final = frozenset(b"on t tr tru true y ye yes 1".split())


class BatchClassifier:
    """Reads ahead in one client's messages, and chooses the primary or a standby for the next transaction."""

    def __init__(self, session: Session, mapper: StatementMapper) -> None:
        self.read_only = False  # PostgreSQL will refuse its writes, wherever it runs
        self.runs_nothing = False  # so far it only prepares a statement
        self._session = session
        self._mapper = mapper
        self._settings: Settings | None = None
        self._read_only_by_default = False
        self._default_isolation = b""  # empty if it is the server's

    def route_for(self, data: bytes, start: i64) -> i64:
        self.read_only = self.runs_nothing = False
        run: list[StatementClass] = []
        parsed: dict[bytes, StatementClass] = {}
        size: i64 = len(data)
        at, whole, work = start, False, self._mapper.out.work
        for _ in range(MAX_LOOKAHEAD):
            end = message_end(data, at) if size - at >= HEADER else size + 1
            if end > size or end < at + HEADER:
                break
            kind: i64 = data[at]
            if kind == fe.QUERY or kind == fe.PARSE:
                if at > start and end - start > MAX_ANALYSED_AT_ONCE:
                    return PRIMARY
                text = at + HEADER if kind == fe.QUERY else string_end(data, at + HEADER, end) + 1
                statement_class = self.class_of_text(data, text, end)
                if self.needs_primary(statement_class, self.effects_in(data, text, end)):
                    return PRIMARY
                if kind == fe.QUERY:
                    run.append(statement_class)
                else:
                    parsed[data[at + HEADER : min(text - 1, at + HEADER + MAX_NAME)]] = statement_class
            elif kind == fe.BIND:
                bound = self._bound(data, string_end(data, at + HEADER, end) + 1, end, parsed)
                if bound is None or (run and self._mapper.out.work - work > MAX_ANALYSED_AT_ONCE):
                    return PRIMARY
                run.append(bound)
            elif kind == fe.FUNCTION_CALL:
                return PRIMARY
            at = end
            if kind == fe.QUERY or kind == fe.SYNC:
                whole = True
                break
        if not run and not whole:
            self.runs_nothing = True
            return self._route_statements(list(parsed.values()), True)
        # A standby gets one transaction at a time, so a pipeline is faster on the primary.
        return self._route_statements(run, whole and (at == size or data[at] == fe.TERMINATE))

    def class_of_text(self, data: bytes, text: i64, end: i64) -> StatementClass:
        return self._session.pool_context.statement_classifier.of(
            data[text:end] if end <= len(data) else b"", self._session.reported
        )

    def class_of_statement(self, statement: ClientStatement) -> StatementClass:
        self._mapper.out.work += len(statement.definition) // 8
        return self._session.pool_context.statement_classifier.of(statement.definition, statement.reported)

    def effects_in(self, data: bytes, text: i64, end: i64) -> Effects | None:
        return self._session.effects_of(data, text, min(end, len(data)))

    def needs_primary(self, statement_class: StatementClass, effects: Effects | None) -> bool:
        """Whether the statement would pin the client, or makes sense only on the primary."""
        if statement_class.needs_primary or effects is None:
            return statement_class.needs_primary
        if len(effects.steps) > MAX_LOOKAHEAD:
            return True
        names, size = list({step.name for step in effects.steps if step.action is Action.EXECUTE}), 0
        self._session.analyse_named(names)
        for name in names:
            if (executed := self._session.statement_named(name)) is not None:
                size += len(executed.definition)
                if size > MAX_WHOLE or self.class_of_statement(executed).needs_primary:
                    return True
        return effects.has(PINS | LISTENS | UNTRACKED | SLOTS) or any(
            site.function in SIGNALLERS for site in effects.sites
        )

    def _bound(self, data: bytes, name: i64, end: i64, parsed: dict[bytes, StatementClass]) -> StatementClass | None:
        statement_class = parsed.get(data[name : min(string_end(data, name, end), name + MAX_NAME)])
        statement = self._mapper.named_at(data, name, end) if statement_class is None else None
        if statement is None:
            return statement_class
        statement_class = self.class_of_statement(statement)
        return None if self.needs_primary(statement_class, statement.effects) else statement_class

    def _route_statements(self, statement_classes: list[StatementClass], alone: bool) -> i64:
        self._load_defaults()
        read_only, serializable = self._read_only_by_default, self._session.pool_context.serializable_by_default
        if self._default_isolation:
            serializable = self._default_isolation == b"serializable"
        forced: i64 = UNSPECIFIED
        statements = reads = 0
        works = ended = False
        for statement_class in statement_classes:
            if forced != NO and statement_class.on_standby != UNSPECIFIED:
                forced = statement_class.on_standby
            for clause in statement_class.clauses:
                if ended:
                    return PRIMARY
                if clause.kind == BEGIN or clause.kind == MODES:
                    if clause.read_only == NO or (clause.read_only == YES and statements == 0):
                        read_only = clause.read_only == YES
                    if clause.serializable != UNSPECIFIED:
                        serializable = clause.serializable == YES
                else:
                    statements += 1
                ended = clause.kind == END
                reads += clause.kind == READ
                works = works or not (ended or clause.kind == PASSIVE or clause.kind == MODES)
        self.read_only = read_only and not self.runs_nothing
        if forced == NO or serializable:
            return PRIMARY
        if forced == YES:
            return ANY_STANDBY
        single = alone and reads == 1 and len(statement_classes) == 1 and len(statement_classes[0].clauses) == 1
        if (read_only and works) or (single and self._session.pool_context.options.routes_selects):
            return STANDBY
        return PRIMARY

    def _load_defaults(self) -> None:
        """Ignores the latest ParameterStatus, since a standby may have transaction defaults of its own."""
        session = self._session
        if session.settings is not self._settings:
            self._settings, values = session.settings, dict(session.settings.pairs)
            name = b"default_transaction_read_only"
            self._read_only_by_default = values.get(name, session.startup_reported.get(name, b"")).lower() in _TRUE
            self._default_isolation = values.get(b"default_transaction_isolation", b"").lower()
