"""Sending the requests whose text has effects on the session.

SQL names a prepared statement by the client's own name, so that statement is put on the server
under that name just before it is needed. Statements that `Suspicion` adds go into the text of a
simple query, or behind an Execute, and their replies are hidden.
"""

from __future__ import annotations

import re
from typing import Final

from mypy_extensions import i64

from pgweir.session.channels import sender_mark
from pgweir.session.notes import Described
from pgweir.session.prepared import (
    CLOSE_NOTHING,
    IN_BATCH,
    NO_PARAMETERS,
    OPENS_BATCH,
    QUERY_IN_BATCH,
    SHAPE_CHANGED,
    Translator,
)
from pgweir.session.replies import HIDDEN, Note
from pgweir.session.sequences import has_foreign_values
from pgweir.session.state import Backend, Session
from pgweir.session.statements import Prepared, Statement
from pgweir.session.suspicion import Arguments, Suspicion, edited
from pgweir.session.wrapped_calls import Insertion, WrappedCalls, reads_sequences
from pgweir.sql.effects import EVERY, NOTIFIES, READS_SEQUENCES, Act, Effects, Step
from pgweir.wire import backend as be
from pgweir.wire import frontend as fe
from pgweir.wire.errors import PgError
from pgweir.wire.framing import DROP, HEADER, PASS, message

_NAMING: Final = (Act.PREPARE, Act.EXECUTE, Act.DEALLOCATE)
_TRANSACTION_WORD: Final = re.compile(rb"begin|transaction", re.IGNORECASE)
_POSITION: Final = re.compile(rb"(?<=\0P)[0-9]+(?=\0)")


class Commands:
    def __init__(self, session: Session, translator: Translator) -> None:
        self.session = session
        self.translator = translator
        self.setup_failed = False  # what was sent ahead of a simple query failed, and the client has the error
        self._wrapped: WrappedCalls | None = None
        self._marked_in: i64 = -1  # the latest batch that had a sender mark put ahead of it

    @property
    def wrapped(self) -> WrappedCalls:
        if self._wrapped is None:
            self._wrapped = WrappedCalls(self.session, self.translator)
        return self._wrapped

    def set_up(self, backend: Backend, effects: Effects, simple: bool, between_batches: bool) -> i64:
        """PASS if the server has what the request needs."""
        session, translator, where = self.session, self.translator, _where(simple, between_batches)
        names = _names_used(effects)
        if names:
            backend.by_name_owner = session.identity
        misplaced = [name for name, executed in names.items() if not self._in_place(backend, name, executed)]
        if (names and translator.unsure()) or (misplaced and not backend.replies.quiet):
            return translator.wait(backend)
        if self._reaches(effects, names, READS_SEQUENCES):
            verdict = self.wrapped.sequences.prepare(backend, reads_sequences(session, effects), where)
            if verdict != PASS:
                return verdict
        if session.channels is not None and self._reaches(effects, names, NOTIFIES):
            self._mark_sender(backend, where)
        if not misplaced:
            return PASS
        for name in misplaced:
            self._put_in_place(backend, name, names[name])
        if simple:
            translator.send(backend, CLOSE_NOTHING, SetUp(self))
            if between_batches:  # or the query's BEGIN would find a snapshot taken
                translator.send(backend, fe.SYNC_MESSAGE, HIDDEN)
        return translator.wait_for_set_up(backend)

    def query(self, backend: Backend, effects: Effects, request: bytes, end: i64, between_batches: bool) -> i64:
        """`end` is where the request ends in the scanner's input."""
        text = request[HEADER:-1]
        if effects.sites:
            verdict = self.wrapped.prepare(backend, effects, text, [], _where(True, between_batches))
            if verdict != PASS:
                return verdict
        suspicion = Suspicion(self.session, effects, None)
        objection = self._objection(backend, suspicion)
        discards = effects.statements == 1 and len(effects.steps) == 1 and effects.steps[0].act is Act.DISCARD_ALL
        # A Sync may stand in for a query only once it is sure that the query would not be skipped.
        if (objection is not None or discards) and not backend.replies.quiet:
            return self.translator.wait(backend)
        if objection is not None:
            self.translator.refuse(backend, objection)
            return self.end_query(backend)
        suspicion.record(backend)
        # Alone and outside a transaction, SET LOCAL only draws a warning.
        futile = effects.statements == 1 and backend.replies.at_rest and backend.replies.status == be.IDLE
        wrappers = self.wrapped.for_query(backend, effects, text) if effects.sites else []
        if not wrappers and all(futile and step.act is Act.RESET_LOCAL and step.index == 0 for step in effects.steps):
            backend.replies.push(fe.QUERY)
            return PASS
        may_select = backend.replies.outside_transaction() and _TRANSACTION_WORD.search(text) is None
        added = [(step, suspicion.additions(step, may_select)) for step in effects.steps]
        if discards and added[0][1]:
            # It may not share a query with other statements, but it may share a batch.
            self.translator.close_unnamed(backend)
            self.translator.run(backend, text, None)
            for statement in added[0][1]:
                self.translator.run(backend, statement, HIDDEN)
            return self.end_query(backend)
        note = Followed(self.session, backend, text, effects.steps)
        text = note.edit([(step, extra) for step, extra in added if extra], wrappers)
        backend.replies.push(fe.QUERY, note)
        self.translator.out.replace_start(end, fe.query(text))
        return PASS

    def end_query(self, backend: Backend) -> i64:
        """In place of a simple query, have the server send only its last reply."""
        self.setup_failed = False
        backend.replies.skipping = False
        self.translator.send(backend, fe.SYNC_MESSAGE, None)
        return DROP

    def execute(self, backend: Backend, statement: Statement, arguments: Arguments, request: bytes, last: bool) -> i64:
        """`last`: Sync comes next."""
        effects = statement.effects or Effects()  # a newer catalog may have taken them away since the Bind
        text = statement.source.partition(b"\0")[0]
        if effects.sites and (verdict := self.wrapped.prepare(backend, effects, text, arguments, IN_BATCH)) != PASS:
            return verdict
        suspicion = Suspicion(self.session, effects, arguments)
        objection = self._objection(backend, suspicion)
        if objection is not None:
            return self.translator.refuse(backend, objection)
        suspicion.record(backend)
        if effects.sites:
            self.wrapped.before_execute(backend, effects, text, arguments)
        may_select = last and backend.replies.outside_transaction()
        self.translator.send(backend, request, Followed(self.session, backend, text, effects.steps))
        for step in effects.steps:
            if step.act is Act.DISCARD_ALL and not last:  # it commits at once, but what is added can be rolled back
                suspicion.unaided(step)
            if step.index >= 0:
                for extra in suspicion.additions(step, may_select):
                    self.translator.run(backend, extra, HIDDEN)
            elif step.act is Act.UNLISTEN:  # inside a block it cannot be marked
                suspicion.unaided(step)
            else:  # a RESET there was edited at Parse
                suspicion.additions(step)
        return DROP

    def streamed(self, backend: Backend, effects: Effects) -> None:
        """A query has gone to the server before its effects could be known."""
        suspicion = Suspicion(self.session, effects, None)
        suspicion.record(backend)
        for step in effects.steps:
            suspicion.additions(step)

    def clean(self, backend: Backend) -> None:
        """Ahead of the first request on a connection, remove what this client could see of the last one's."""
        session, sequences = self.session, backend.sequences
        discards = session.commons.sequences.discards or session.session_mode
        if discards and sequences.own_since == backend.history.end and has_foreign_values(session, backend):
            self.translator.run_ahead(backend, [b"DISCARD SEQUENCES"], None, OPENS_BATCH)
            sequences.discarded = sequences.own_since
        if backend.by_name_owner is not session.identity:
            for name in backend.by_name:
                self.translator.send(backend, fe.close_statement(name), HIDDEN)
            backend.by_name.clear()

    def _reaches(self, effects: Effects, names: dict[bytes, bool], flag: int) -> bool:
        """Whether the text has it, or one of the prepared statements that it names."""
        statements = [self.session.statement_named(name) for name in names]
        reached = [effects, *(statement.effects for statement in statements if statement is not None)]
        return any(each is not None and each.has(flag) for each in reached)

    def _mark_sender(self, backend: Backend, where: i64) -> None:
        """In each batch, since the last mark may have been rolled back."""
        channels = self.session.channels
        if (
            channels is not None
            and channels.shared
            and not backend.standby
            and self._marked_in != self.translator.batch
        ):
            self._marked_in = self.translator.batch
            channels.marked = True
            self.translator.run_ahead(backend, [sender_mark(self.session.login_id)], None, where)

    def _objection(self, backend: Backend, suspicion: Suspicion) -> PgError | None:
        first = suspicion.effects.steps[:1]
        entry = backend.by_name.get(first[0].name) if first and first[0].act is Act.EXECUTE else None
        statement = None if entry is None else entry.parsed_for
        if entry is not None and statement is not None and entry.rows and not statement.matches(entry):
            if backend.replies.quiet:
                entry.parsed_for = None  # the next try looks again
            return SHAPE_CHANGED
        return suspicion.objection()

    def _in_place(self, backend: Backend, name: bytes, executed: bool) -> bool:
        wanted, entry = self.session.statements.by_name.get(name), backend.by_name.get(name)
        if entry is None or wanted is None:
            return entry is None and wanted is None
        return entry.parsed_for is wanted and (entry.size > 0 or not executed)

    def _put_in_place(self, backend: Backend, name: bytes, executed: bool) -> None:
        """Unless it is `executed`, an empty statement will do to be deallocated or to be in the way."""
        translator = self.translator
        wanted, entry = self.session.statements.by_name.get(name), backend.by_name.get(name)
        if entry is not None:
            translator.send(backend, fe.close_statement(name), Removed(backend, name))
        if wanted is not None:
            entry = _entry(wanted)
            if executed:
                translator.load(backend, name, wanted, Placed(backend, entry))
                translator.send(backend, fe.describe_statement(name), Described(wanted, entry, True))
            else:
                entry.size = 0
                translator.send(backend, fe.parse(name, NO_PARAMETERS), Placed(backend, entry))


class SetUp(Note):
    """Rides last, so it is undone if anything before it fails."""

    def __init__(self, commands: Commands) -> None:
        super().__init__(hidden=True)
        self._commands = commands

    def undo(self, skipped: bool) -> None:
        self._commands.setup_failed = True


class Placed(Note):
    def __init__(self, backend: Backend, entry: Prepared) -> None:
        super().__init__(hidden=True)
        self._backend = backend
        self._entry = entry

    def done(self) -> None:
        self._backend.by_name[self._entry.alias] = self._entry


class Removed(Note):
    def __init__(self, backend: Backend, name: bytes) -> None:
        super().__init__(hidden=True)
        self._backend = backend
        self._name = name

    def done(self) -> None:
        self._backend.by_name.pop(self._name, None)


class Followed(Note):
    """Counts a text's statements as they complete, to learn which of its steps have run."""

    def __init__(self, session: Session, backend: Backend, text: bytes, steps: list[Step]) -> None:
        super().__init__()
        self._session = session
        self._backend = backend
        self._text = text
        self._steps = {step.index: step for step in steps if step.act is Act.PREPARE or step.act is Act.DEALLOCATE}
        self._added: dict[int, int] = {}  # how many statements were put in after each of the client's
        self._insertions: list[tuple[int, int]] = []  # where, and how long
        self._completed = 0
        self._to_hide = 0

    def edit(self, additions: list[tuple[Step, list[bytes]]], wrappers: list[Insertion]) -> bytes:
        insertions = wrappers.copy()
        for step, statements in additions:
            if step.act is Act.DISCARD_ALL:
                continue  # beside other statements it fails anyway
            insertions.append((step.end, b"".join(b";" + statement for statement in statements)))
            self._added[step.index] = self._added.get(step.index, 0) + len(statements)
        self._insertions = sorted((at, len(inserted)) for at, inserted in insertions)
        return edited(self._text, insertions)

    def reply(self, kind: i64, message: bytes) -> bytes:
        if kind != be.COMMAND_COMPLETE:
            return b"" if self._to_hide and kind == be.ROW_DESCRIPTION else message
        if self._to_hide:
            self._to_hide -= 1
            return b""
        step = self._steps.get(self._completed)
        self._to_hide = self._added.get(self._completed, 0)
        self._completed += 1
        tag = message[HEADER:-1]
        if step is not None and tag == b"PREPARE":
            self._prepared(step)
        elif step is not None and tag == b"DEALLOCATE":
            self._session.statements.remove(step.name)
            self._backend.by_name.pop(step.name, None)
        return message

    def error(self, error: bytes) -> bytes:
        if not self._insertions:
            return error
        return message(be.ERROR_RESPONSE, _POSITION.sub(self._original_position, error[HEADER:]))

    def _original_position(self, found: re.Match[bytes]) -> bytes:
        position = int(found[0])
        for at, size in self._insertions:
            if position > at:
                position = max(position - size, at + 1)
        return b"%d" % position

    def _prepared(self, step: Step) -> None:
        session = self._session
        definition = self._text[step.start : step.end] + NO_PARAMETERS
        statement = Statement(step.name, definition, session.reported)
        statement.analyse(session.analyser)
        statement.from_sql = True
        statement.share(b"")
        session.statements.add(statement)
        self._backend.by_name[step.name] = _entry(statement)
        if not session.session_mode:
            session.undescribed = [each for each in session.undescribed[-1000:] if each.name != step.name]
            session.undescribed.append(statement)
            session.doubt()


def _where(simple: bool, between_batches: bool) -> i64:
    return OPENS_BATCH if between_batches else QUERY_IN_BATCH if simple else IN_BATCH


def _entry(statement: Statement) -> Prepared:
    entry = Prepared(statement)
    entry.name = statement.name
    return entry


def _names_used(effects: Effects) -> dict[bytes, bool]:
    """Each with whether the statement that has that name beforehand is executed."""
    names: dict[bytes, bool] = {}
    replaced = set()
    for step in effects.steps:
        if step.act in _NAMING and step.name != EVERY:
            executed = step.act is Act.EXECUTE and step.name not in replaced and EVERY not in replaced
            names[step.name] = names.get(step.name, False) or executed
        if step.act is Act.DEALLOCATE:
            replaced.add(step.name)
    return names
