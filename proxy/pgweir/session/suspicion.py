"""Turning the effects of what is about to run into the session's doubts, and into statements to add."""

from typing import Final

from pgweir.session.channels import MAX_CHANNELS, channel_named
from pgweir.session.settings import VALUE_SETTINGS, shapes_statements
from pgweir.session.state import Backend, Session
from pgweir.session.statements import TOO_MANY_STATEMENTS, fresh_name
from pgweir.sql import effects as fx
from pgweir.sql.analyser import Analyser
from pgweir.sql.effects import EVERY, MAX_SETTINGS, MAX_STEPS, Act, Effects, Step
from pgweir.sql.literals import is_sql, possible_names
from pgweir.sql.quoting import QUOTED_LISTS, set_exactly, set_statement
from pgweir.sql.set_forms import setting_name
from pgweir.wire.errors import CONFIGURATION_LIMIT, LIMIT_EXCEEDED, PgError, own_error
from pgweir.wire.framing import HEADER

_LEXICAL: Final = frozenset([b"client_encoding", b"standard_conforming_strings"])
_RESETS: Final = (Act.RESET, Act.RESET_LOCAL, Act.DISCARD_ALL)
_ON_STATEMENTS: Final = (Act.PREPARE, Act.DEALLOCATE, Act.DISCARD_ALL)
_SET_CONFIG_OID: Final = 2078
_LOCKER_OIDS: Final = frozenset([2880, 2881, 2882, 2883, 2886, 2887, 2888, 2889])

Arguments = list[bytes | None]


class Suspicion:
    """A text's effects, together with those of the statements that it executes and the values bound to it."""

    def __init__(self, session: Session, effects: Effects, arguments: Arguments | None) -> None:
        self.effects = effects
        self._session = session
        self._direct: set[Effects] = set()  # of the client's own texts
        self._indirect: set[Effects] = set()  # of the stored objects that those name
        self._names: set[bytes] = set()
        self._add(effects, arguments)
        prepared_here = {step.name for step in effects.steps if step.act is Act.PREPARE}
        for step in effects.steps:
            if step.act is Act.EXECUTE:
                statement = session.statement_named(step.name)
                inner = effects if step.name in prepared_here else None if statement is None else statement.effects
                if inner is not None:
                    self._add(inner, step.arguments)

    def objection(self) -> PgError | None:
        """The limit, if any, that running it would pass."""
        session, commons, steps = self._session, self._session.commons, self.effects.steps
        if len(steps) > MAX_STEPS:
            return _past_limit(
                f"one query may hold {MAX_STEPS} RESET, UNLISTEN, PREPARE, EXECUTE and DEALLOCATE commands"
            )
        if any(step.act is Act.PREPARE and not session.statements.has_room(step.end - step.start) for step in steps):
            return TOO_MANY_STATEMENTS
        if session.session_mode:
            return None
        doubted = session.doubts.names if session.doubts is not None else set()
        if self._names and len(self._names.union(doubted, dict(session.settings.pairs))) > MAX_SETTINGS:
            return _past_limit(f"a client may change {MAX_SETTINGS} settings")
        heard = 0 if session.channels is None else len(session.channels.shared) + len(session.channels.own)
        heard += 0 if session.doubts is None else session.doubts.channels
        if self.effects.channels and heard + self.effects.channels > MAX_CHANNELS:
            return _past_limit(f"a client may listen on {MAX_CHANNELS} channels")
        if self._may_pin() and session not in commons.pinning and not commons.may_pin_another():
            return own_error(
                CONFIGURATION_LIMIT,
                f"this statement would pin a server connection, and max_pins ({commons.max_pins}) is reached",
                "Try again, raise max_pins, or use transaction-level locks and ON COMMIT DROP.",
            )
        return None

    def record(self, backend: Backend) -> None:
        """Call as it is sent."""
        session = self._session
        if self._may_pin():
            session.commons.pinning.add(session)
        self._record(backend, self._direct | self._indirect)
        if (vacate := session.commons.vacate) is not None:
            for database in self.effects.vacates:
                vacate(channel_named(database, session.reported), backend.replies)
        # The next request must be read, or looked up, by what this one leaves.
        if any(step.act in _ON_STATEMENTS for step in self.effects.steps):
            backend.replies.barrier = True

    def record_bind(self, backend: Backend, named: bool) -> None:
        """Planning can call a function, and FETCH can run a named portal, with no Execute at all."""
        self._record(backend, self._direct | self._indirect if named else self._indirect)

    def record_indirect(self, backend: Backend) -> None:
        """For a request that has run already, once a newer reading of the catalog has shown what it reached."""
        self._record(backend, self._indirect)
        if any(each.flags & fx.FOLDS for each in self._indirect):  # its statement may be a shared one
            backend.plans_of = self._session.identity

    def additions(self, step: Step, may_select: bool = False) -> list[bytes]:
        """The statements to run right after `step`. `may_select`: no SET TRANSACTION can follow in its transaction."""
        if step.act is Act.UNLISTEN:
            return self._mark_unlisten(step)
        if step.act not in _RESETS:
            return []
        # The server goes back to what its connection started with, so what the client started with is set again.
        session = self._session
        doubts = session.doubt()
        doubts.reset = doubts.reset or step.act is not Act.RESET_LOCAL
        session.tainted = True
        pairs = [(name, value) for name, value in session.startup.pairs if step.name in (name, EVERY)]
        if pairs and step.end < 0:
            doubts.reset_unaided.add(step.name)
            doubts.listed = True
            return []
        if not any(name in QUOTED_LISTS and not value.isalnum() for name, value in pairs):
            return _restoring(session, step)
        if may_select and step.index >= 0:
            return [set_exactly(name, value, step.act is Act.RESET_LOCAL) for name, value in pairs]
        doubts.respelt = True
        return _restoring(session, step)

    def unaided(self, step: Step) -> None:
        """`step` runs with nothing added that can be relied on."""
        self.additions(Step(step.act, step.name, -1, -1))

    def _mark_unlisten(self, step: Step) -> list[bytes]:
        """The channel is on the shared listener. A LISTEN of a marker shares the UNLISTEN's fate, and shows it."""
        session = self._session
        channels, name = session.channels, channel_named(step.name, session.reported)
        if channels is None or not (channels.own or channels.shares(name)):
            return []
        doubts = session.doubt()
        doubts.listens = True
        if not channels.shares(name):
            return []
        if step.end < 0 or len(doubts.unlistens) >= MAX_CHANNELS:
            doubts.unmarked_unlistens.add(name)
            return []
        marker = fresh_name()
        doubts.unlistens[marker] = name
        return [b"LISTEN " + marker]

    def _record(self, backend: Backend, reached: set[Effects]) -> None:
        session, changed = self._session, self._names.copy()
        if self._names:
            session.doubt().names |= self._names
        for effects in reached:
            self._record_flags(effects, backend)
            changed |= effects.local_names
            for step in effects.steps if effects is not self.effects else []:
                self.unaided(step)
                session.unseen = session.unseen or step.act in _ON_STATEMENTS
        if session.unseen or any(shapes_statements(name) for name in changed):  # as EVERY does
            session.tainted = True
        if not changed.isdisjoint(VALUE_SETTINGS) and (backend.statements.size or session.analyser.stored.caches_dates):
            backend.plans_of = session.identity
        if not changed.isdisjoint(_LEXICAL):
            backend.replies.barrier = True
        if session.defines:
            session.announce_ddl(backend, True)

    def _record_flags(self, effects: Effects, backend: Backend) -> None:
        session, flags = self._session, effects.flags
        if flags & fx.COMPUTED:  # with custom_settings, the operator has said what the name can be
            flags |= fx.UNREADABLE if session.commons.custom_settings else fx.UNSEEN
        if flags & (fx.UNREADABLE | fx.DEFINES):
            session.doubt().suspect_everything()
            flags |= fx.LISTED | fx.LISTENS | (session.analyser.stored.everything.flags & fx.CACHES_FOLDED)
        if effects.possible_names and len(session.doubt().possible_names) < MAX_SETTINGS:
            session.doubt().possible_names |= effects.possible_names
        if flags & (fx.PINS | fx.CREATES | fx.SLOTS | fx.UNSEEN):
            session.doubt().holds = True
        if flags & fx.CATCHES_ERRORS and session.doubts is not None:
            session.doubts.failed = True
        if flags & fx.LISTED:
            session.doubt().listed = session.tainted = True
        if flags & fx.LISTENS:
            session.doubt().listens = True
            session.doubt().channels += effects.channels
            backend.ear = session.open_channels()
        if flags & fx.DEALLOCATES_UNSEEN:
            backend.statements.evict_all()
        if flags & fx.CACHES_FOLDED:
            backend.plans_of = session.identity
        if effects.defaults:
            session.altered_defaults = (session.altered_defaults or set()) | effects.defaults
        if flags & fx.DEFINES and (effects in self._direct or backend.catalog.takes_possible_ddl()):
            session.defines = True
        session.has_slots = session.has_slots or flags & fx.SLOTS != 0
        session.unseen = session.unseen or flags & fx.UNSEEN != 0
        session.lasting = session.lasting or flags & fx.LASTING != 0

    def _add(self, effects: Effects, arguments: Arguments | None) -> None:
        self._include(self._direct, effects)
        self._bind(self._direct, effects, arguments, fx.UNSEEN)
        indirect = effects.indirect
        if indirect is not None:
            self._include(self._indirect, indirect)
            self._bind(self._indirect, indirect, arguments, fx.COMPUTED)
            if indirect.flags & fx.RUNS_ARGUMENTS and arguments is not None:
                self._include(self._indirect, self._effects_as_sql(arguments))
            elif indirect.flags & fx.UNREADABLE and arguments:  # which may splice a value into some SQL
                spliced = Effects()
                values = b" ".join([each for each in arguments if each is not None and b"set" in each.lower()])
                spliced.possible_names.update(filter(bytes.isascii, possible_names(values)))
                self._include(self._indirect, spliced)

    def _include(self, reached: set[Effects], effects: Effects) -> None:
        if effects not in reached:
            reached.add(effects)
            self._names |= effects.names

    def _bind(self, reached: set[Effects], effects: Effects, arguments: Arguments | None, if_unknown: int) -> None:
        for number, prefix in effects.bound_names if arguments is not None else ():
            value = arguments[number - 1] if arguments and 0 < number <= len(arguments) else None
            if value is None:
                reached.add(Effects(if_unknown))
            elif setting_name(prefix + value) == b"seed":
                reached.add(Effects(fx.UNSEEN | fx.LASTING))
            else:
                self._names.add(setting_name(prefix + value))

    def _effects_as_sql(self, arguments: Arguments) -> Effects:
        """Of values that are bound for a function that runs what it is given."""
        texts = [each for each in arguments if each is not None and is_sql(each)]
        effects = Effects(0 if texts else fx.COMPUTED)
        for text in texts:
            reader = self._session.analyser.reader(self._session.reported, False)
            reader.read_as_body({})
            found = reader.finish(text)
            effects.include(found)
            effects.flags |= fx.COMPUTED if found.flags & fx.RUNS_ARGUMENTS else 0
        return effects

    def _may_pin(self) -> bool:
        """By the client's own text. A stored function may well drop what it creates, so it is never refused."""
        return any(each.flags & (fx.PINS | fx.UNSEEN) for each in self._direct)


def function_call_effects(analyser: Analyser, message: bytes) -> Effects | None:
    """A FunctionCall names its function by OID. Those of built-in functions never change."""
    oid = int.from_bytes(message[HEADER : HEADER + 4], "big")
    if oid in _LOCKER_OIDS or oid == _SET_CONFIG_OID:
        return Effects(fx.UNSEEN if oid == _SET_CONFIG_OID else fx.PINS)
    called = analyser.stored.by_oid.get(oid)
    if called is None:
        return None
    effects, indirect = Effects(), Effects(fx.COMPUTED if called.takes_arguments else 0)
    indirect.include(called, fx.RUNS_ARGUMENTS)
    effects.indirect = indirect
    return effects


def edited(text: bytes, insertions: list[tuple[int, bytes]]) -> bytes:
    parts, at = [], 0
    for position, inserted in sorted(insertions, key=lambda each: each[0]):
        parts += [text[at:position], inserted]
        at = position
    return b"".join(parts) + text[at:]


def restorations_in_blocks(session: Session, effects: Effects) -> list[tuple[int, bytes]]:
    """For a Parse: the start-up value is set again after each RESET inside a DO block."""
    steps = [step for step in effects.steps if step.act in _RESETS and step.index < 0 <= step.end]
    return [(step.end, b";" + statement) for step in steps for statement in _restoring(session, step)]


def _restoring(session: Session, step: Step) -> list[bytes]:
    pairs = [pair for pair in session.startup.pairs if step.name in (pair[0], EVERY)]
    return [set_statement(name, value, step.act is Act.RESET_LOCAL) for name, value in pairs]


def _past_limit(limit: str) -> PgError:
    return own_error(LIMIT_EXCEEDED, limit)
