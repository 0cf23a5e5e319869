"""What a client believes of its session, and what is true of a server connection."""

from __future__ import annotations

import time
from collections.abc import Callable
from enum import Enum
from typing import Final

from mypy_extensions import i64

from pgweir.catalog.cache import NO_CATALOG, CatalogCache
from pgweir.config.sections import Database, PoolSettings
from pgweir.config.values import as_sql
from pgweir.net.shared_times import SharedTime, SharedTimes
from pgweir.protocol.history import History
from pgweir.protocol.pending import PendingRequests
from pgweir.protocol.statements import ClientStatement, KnownTexts, ServerStatement, StatementCache, StatementTable
from pgweir.session.dirty import DirtyState
from pgweir.session.listen import ListenState, NotificationFilter
from pgweir.session.sequence_state import BackendSequences, PoolSequences
from pgweir.session.settings import NO_SETTINGS, Reported, Settings, settings_of
from pgweir.session.signal_state import SignalPort, Signals
from pgweir.session.stats import ClientStats, PoolStats
from pgweir.session.time_limits import TimeLimits
from pgweir.sql.analyser import Analyser
from pgweir.sql.classify import StatementClassifier
from pgweir.sql.effects import EVERY
from pgweir.sql.stored import StoredEffects
from pgweir.wire.backend import IDLE, parameter_status
from pgweir.wire.startup import Pairs

IN_HOT_STANDBY: Final = b"in_hot_standby"
DISCARD_ALL: Final = b"DISCARD ALL"
LEFTOVER: Final = ClientStatement(b"", b"", {})  # stands for an unnamed statement that is nobody's
STOCK_ANALYSER: Final = Analyser(StoredEffects())
DDL_IN_FLIGHT: Final = 1.0  # seconds for which a request that may commit DDL is taken to be about to
MAX_ANALYSED_AT_ONCE: Final = 1 << 16  # bytes of a client's statements; more are each read again when they are used


class Pin(Enum):
    """Why a client keeps its connection between transactions."""

    ADVISORY_LOCK = "advisory_lock"
    TEMPORARY_OBJECT = "temporary_object"
    HELD_CURSOR = "held_cursor"
    LISTEN = "listen"
    UNTRACKED_STATE = "unseen_state"


class PoolContext:
    """What all the sessions of one pool share."""

    def __init__(self, settings: PoolSettings, times: SharedTimes | None = None, key: tuple[bytes, ...] = ()) -> None:
        self.times = times or SharedTimes()
        self.pinning: set[Session] = set()  # those that are pinned, or have sent something that may pin them
        self.hold_pins: Callable[[int, int], bool] | None = None  # where other workers share max_pins
        self.evict_idle: Callable[[bytes, PendingRequests], None] | None = (
            None  # closes unused connections to a database
        )
        self.signal_port: SignalPort | None = None
        self.known = KnownTexts()
        self.pool_stats = PoolStats()
        self.sequences = PoolSequences(self.times, key)
        self.custom_settings: set[bytes] = set()
        self.session_mode = False
        self.statement_mode = False
        self.simple_queries = True
        self.reset_query = b""  # for a session's connection
        self.always_reset = False
        self.strict = False
        self.max_pins = -1
        self.statement_classifier = StatementClassifier(settings.safe_functions)
        self.writes = self.times.of(b"write", *key)
        self.routes_reads = False
        self.routes_selects = False
        self.reads_own_writes = False
        self.reads_pools_writes = False
        self._settings = settings
        self._time_limits: dict[float, TimeLimits] = {}
        self.configure(settings)

    def configure(self, settings: PoolSettings) -> None:
        self.sequences.configure(settings.carry_sequences)
        self.custom_settings = {name.encode().lower() for name in settings.custom_settings}
        self.session_mode = settings.pool_mode == "session"
        self.statement_mode = settings.pool_mode == "statement"
        self.simple_queries = settings.allow_simple_queries
        self.reset_query = as_sql(settings.server_reset_query)
        self.always_reset = settings.server_reset_query_always
        self.strict = settings.strict_state
        self.max_pins = settings.max_pins
        if settings.safe_functions != self.statement_classifier.safe_functions:
            self.statement_classifier = StatementClassifier(settings.safe_functions)
        self.routes_reads = isinstance(settings, Database) and settings.routes_reads
        self.routes_selects = settings.read_routing == "selects"
        self.reads_own_writes = settings.read_your_writes != "off"
        noted, self.reads_pools_writes = (
            self.reads_pools_writes,
            self.routes_reads and settings.read_your_writes == "pool",
        )
        if self.reads_pools_writes and not noted:  # there may have been writes until now
            self.writes.stamp(time.monotonic())
        self._settings = settings
        self._time_limits.clear()
        self.pool_stats.max_names = settings.max_application_names

    def may_pin_another(self) -> bool:
        if self.max_pins < 0:
            return True
        count = len(self.pinning) + 1
        return count <= self.max_pins and (self.hold_pins is None or self.hold_pins(count, self.max_pins))

    def unpin(self, session: Session) -> None:
        self.pinning.discard(session)
        if self.hold_pins is not None and self.max_pins >= 0:
            self.hold_pins(len(self.pinning), self.max_pins)

    def time_limits(self, idle: float) -> TimeLimits:
        """Users who share a pool may each have an idle limit of their own."""
        if idle not in self._time_limits:
            self._time_limits[idle] = TimeLimits(self._settings, idle)
        return self._time_limits[idle]


class Session:
    def __init__(self, pool_context: PoolContext, settings: Settings, reported: Reported, login_id: int = 0) -> None:
        self.pool_context = pool_context
        self.pool_stats = pool_context.pool_stats
        self.client_stats = ClientStats(pool_context.pool_stats)
        # What is known of a session rests on these, so a reload leaves them as they are.
        self.session_mode = pool_context.session_mode
        self.statement_mode = pool_context.statement_mode
        self.strict = pool_context.strict
        self.analyser = STOCK_ANALYSER
        self.has_effects = False  # some statement of this client's has had effects, or may have by a newer catalog
        self.login_id = login_id  # the process id that it was given at login
        self.identity = object()  # for a connection to remember it by, without keeping it alive
        self.startup = settings
        self.startup_reported = reported
        self.settings = settings
        self.reported = reported
        self.accounted = reported  # as far as `settings` explains it
        self.statements = StatementTable()
        self.undescribed: list[ClientStatement] = []  # made by SQL PREPARE on the present connection
        self.unnamed: ClientStatement | None = None  # as last acknowledged
        self.unnamed_too_large = False  # the unnamed statement was too large to keep, and has yet to be bound
        self.parse_settings_dirty = False  # a setting that affects parsing may differ from `settings`
        self.dirty: DirtyState | None = None
        self.pin: Pin | None = None
        self.untracked_state = False  # it has state on its connection that cannot be asked for
        self.needs_reconnect = False  # and that only closing the connection ends
        self.worked = False  # a transaction has ended since the server was last asked
        self.listen_state: ListenState | None = (
            ListenState(login_id) if pool_context.strict or pool_context.session_mode else None
        )
        self.owed_ready = False  # its ReadyForQuery is held back until its doubts are settled
        self.set_up = False  # its connection has been made ready for the request that is stalled, and must stay
        self.has_slots = False  # it may have a temporary replication slot, which DISCARD ALL leaves
        self.defines = False  # it has sent DDL that changes what the catalog shows, and that has not ended
        self.altered_defaults: set[bytes] | None = None  # likewise, the roles and databases of ALTER ... SET
        self.sequence_values: dict[bytes, bytes] | None = None  # currval by OID, and lastval under 0
        self.sequences_on: object = None  # the connection that it last ran on, other than a standby's
        self.signals: Signals | None = None

    @property
    def application(self) -> bytes:
        return self.reported.get(b"application_name", b"")

    @property
    def context(self) -> bytes:
        """What statements that are parsed now may be shared under."""
        return b"" if self.parse_settings_dirty else self.settings.context

    def use_analyser(self, analyser: Analyser) -> None:
        same, self.analyser = analyser.version == self.analyser.version, analyser
        if same:
            return
        unnamed = self.unnamed
        if self.statements.size + (0 if unnamed is None else len(unnamed.source)) > MAX_ANALYSED_AT_ONCE:
            self.has_effects = True
            return
        for statement in [*self.statements.by_name.values(), *([] if unnamed is None else [unnamed])]:
            statement.analyse(analyser)
            self.has_effects = self.has_effects or statement.effects is not None

    def statement_named(self, name: bytes) -> ClientStatement | None:
        statement = self.statements.by_name.get(name)
        if statement is not None:
            statement.analyse(self.analyser)
        return statement

    def announce_ddl(self, backend: ServerState, in_flight: bool) -> None:
        """Tell every worker, as each request is sent and answered, since any of them may commit the DDL."""
        now = time.monotonic()
        if self.defines:
            backend.catalog.ddl.stamp(now + DDL_IN_FLIGHT if in_flight or not backend.pending.one_left else now)
        if self.altered_defaults is not None and not in_flight:
            for name in self.altered_defaults:
                defaults_time(self.pool_context.times, name).stamp(now)
        if not in_flight and backend.pending.status == IDLE and backend.pending.one_left:
            self.defines, self.altered_defaults = False, None

    def mark_dirty(self) -> DirtyState:
        if self.dirty is None:
            self.dirty = DirtyState()
        return self.dirty

    def catch_up(self, reported: Reported) -> bytes:
        """The ParameterStatus messages that make `reported` the client's belief."""
        changed = [
            parameter_status(name, value) for name, value in reported.items() if self.reported.get(name) != value
        ]
        self.reported = reported
        return b"".join(changed)

    def account_for_reported(self) -> None:
        """ParameterStatus can give away a change that no text showed."""
        dirty = self.mark_dirty()
        changed = {
            name.lower()
            for name, value in self.reported.items()
            if self.accounted.get(name) != value and not (dirty.reset and self.startup_reported.get(name) == value)
        }
        self.accounted = self.reported
        if b"is_superuser" in changed:
            changed = (changed - {b"is_superuser"}) | {b"role"}
        if not changed <= dirty.names:
            dirty.names |= changed
            dirty.listed = True

    def open_channels(self) -> ListenState:
        if self.listen_state is None:
            self.listen_state = ListenState(self.login_id)
        return self.listen_state

    def discarded_all(self) -> None:
        """Nothing was sent behind DISCARD ALL but the start-up settings, so little is left in doubt."""
        emptied = {name: b"" for name, _ in self.settings.pairs if b"." in name}
        self.settings = settings_of(emptied | dict(self.startup.pairs))
        self.statements.clear()
        self.untracked_state = False
        self.pin = None
        before, after = self.mark_dirty(), DirtyState()
        after.names = {name for name in before.names if b"." in name} | emptied.keys()
        after.respelt = before.respelt
        after.reset_unaided = before.reset_unaided
        after.listed = len(after.reset_unaided) > 0
        after.reset = True
        after.holds = self.has_slots
        if self.listen_state is not None:
            after.listens = True
            after.unmarked_unlistens.add(EVERY)
        self.dirty = after


def defaults_time(times: SharedTimes, name: bytes) -> SharedTime:
    """When the default settings of this role or database, or of EVERY one, were last altered through pgweir."""
    return times.of(b"defaults", name)


class ServerState:
    def __init__(
        self, reported: Reported, max_statements: int, catalog: CatalogCache = NO_CATALOG, pid: bytes = b""
    ) -> None:
        self.pending = PendingRequests()
        self.pid = pid  # as it is on the wire
        self.standby = False
        self.history = History()
        self.sequences = BackendSequences()
        self.catalog = catalog
        self.analyser = catalog.analyser  # by which its history was judged
        self.edition = catalog.edition  # likewise
        self.signals_in_flight: i64 = 0  # cancels and terminations that its client's last request has set off
        self.output_context: Pairs = ()  # of the settings that it was last given
        self.plans_of: object = None  # the client whose values may be folded into its cached plans
        self.settings: Settings | None = NO_SETTINGS  # None: unknown
        self.reported = reported
        self.statements = StatementCache(max_statements)
        self.by_name: dict[bytes, ServerStatement] = {}  # statements under the names that a client gave them
        self.must_close = False  # it is closed, not lent again
        self.by_name_owner: object = None
        self.notification_filter: NotificationFilter | None = None  # with none, notifications are dropped
        self.unexpected_standby = False  # it is on a standby, and no probe follows its host
        self.may_retry = False  # its replies may never be shown, and the next two are kept
        self.first_error = b""
        self.noticed = False
        self.unnamed: ClientStatement | None = None
