"""Reanalysing requests that have already run, once a newer reading of the catalog is available."""

from pgweir.protocol.history import Request, distinct
from pgweir.session.backend_state import BackendState
from pgweir.session.effect_recorder import EffectRecorder, function_call_effects
from pgweir.session.state import Session
from pgweir.sql.analyser import Analyser
from pgweir.sql.effects import CACHES_FOLDED, DEFINES, FOLDS, Effects
from pgweir.wire import frontend as fe


def may_have_called(backend: BackendState) -> bool:
    """Whether any request not yet checked against the catalog could have reached a stored object."""
    requests = backend.history.since(backend.history.checked)
    return requests is None or not all(each.calls_nothing for each in requests)


def recheck(session: Session, backend: BackendState) -> None:
    """Between transactions: mark dirty what the client's latest requests may have changed, by the current catalog."""
    catalog = backend.catalog
    backend.must_close = backend.must_close or has_missed_state(backend, session.reported)
    session.use_analyser(catalog.analyser)
    if may_have_called(backend):
        requests = distinct(backend.history.since(backend.history.checked))
        for request in requests or []:
            _recheck_request(session, backend, request)
        if requests is None:  # too many to keep or to read, so they may have reached anything
            unknown = Effects()
            unknown.indirect = catalog.changed_since(backend.catalog_generation)
            EffectRecorder(session, unknown, None).record_indirect(backend)
        if backend.catalog_generation > 0:  # an object may have had other effects between two readings
            suspect_everything(session, backend)
    if session.has_open_ddl or session.altered_defaults is not None:
        session.announce_ddl(backend, False)
    backend.catalog_generation, backend.analyser = catalog.generation, catalog.analyser


def suspect_everything(session: Session, backend: BackendState) -> None:
    """Mark all session state dirty, for requests whose effects the catalog cannot be relied on to show."""
    dirty = session.mark_dirty()
    dirty.suspect_everything()
    dirty.possible_names.update(backend.catalog.former_settings)  # DDL may have brought one back for a moment
    if backend.catalog.failure or backend.catalog.analyser.stored.everything.has(FOLDS | CACHES_FOLDED):
        backend.plans_of = session.identity


def has_missed_state(backend: BackendState, reported: dict[bytes, bytes]) -> bool:
    """Whether an earlier transaction may have reached an object changed by DDL that bypassed pgweir."""
    catalog, history = backend.catalog, backend.history
    if (
        backend.catalog_generation >= catalog.external_ddl_generation
        or history.checked_at <= catalog.external_ddl_since
    ):
        return False
    if history.dropped_at > catalog.external_ddl_since or history.first > history.checked:
        return True
    requests = distinct(history.since(history.first, history.checked))
    if requests is None:
        return True
    for request in requests:
        if request.text and not request.whole:
            return True
        now = _indirect(catalog.analyser, request, reported)
        if now and now.key() != _indirect(backend.analyser, request, reported).key():
            return True
    return False


def _recheck_request(session: Session, backend: BackendState, request: Request) -> None:
    effects = _effects(backend.catalog.analyser, request, session.reported)
    if effects is None:
        return
    arguments = fe.read_arguments(request.message) if request.message[0] == fe.BIND else None
    EffectRecorder(session, effects, arguments).record_indirect(backend)
    if effects.flags & DEFINES:  # its DDL may use an object that was unknown when it was sent
        before = _effects(backend.analyser, request, session.reported)
        if before is None or not before.flags & DEFINES:
            session.note_ddl()


def _indirect(analyser: Analyser, request: Request, reported: dict[bytes, bytes]) -> Effects:
    effects = _effects(analyser, request, reported)
    return Effects() if effects is None or effects.indirect is None else effects.indirect


def _effects(analyser: Analyser, request: Request, reported: dict[bytes, bytes]) -> Effects | None:
    if request.message[0] == fe.FUNCTION_CALL:
        return function_call_effects(analyser, request.message)
    return analyser.effects(request.text, 0, len(request.text), reported)
