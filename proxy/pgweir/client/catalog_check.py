"""The check between transactions that a client's requests were analysed with an up-to-date catalog.

The cached catalog says which functions and other stored objects can leave session state. If it was stale, a request may
have left state unnoticed, so the catalog is refreshed and the requests are analysed again.
"""

from __future__ import annotations

from collections.abc import Callable

from mypy_extensions import i64

from pgweir.net.clock import CLOCK
from pgweir.server.connection import ServerConnection
from pgweir.session.backend_state import BackendState
from pgweir.session.recheck import may_have_called, recheck, suspect_everything
from pgweir.session.state import Session


class CatalogCheck:
    """Delays the release of a client's connection until the cached catalog is recent enough.

    The client keeps the connection meanwhile, since it may have state there. The catalog's queries run on it.
    """

    def __init__(self, session: Session, resume: Callable[[], None]) -> None:
        self.waiting = False  # for the catalog to be refreshed
        self.holds_requests = False  # the client's next requests wait for that too
        self._session = session
        self._resume = resume
        self._position: i64 = -1  # where the transaction ended, in the connection's request history
        self._ended_at = 0.0

    def passes(self, server: ServerConnection, has_request: bool) -> bool:
        """Whether the check of the client's requests is complete. If not, `resume` will be called."""
        if server.is_console:  # which has no catalog
            return True
        backend, catalog, now = server.backend, server.backend.catalog, CLOCK.now()
        if not self.waiting or backend.history.end != self._position:
            self._position, self._ended_at = backend.history.end, now
        called = may_have_called(backend)
        unverified = called and not catalog.covers(self._ended_at)
        if called or catalog.checks == 0:
            catalog.begin_if_due(now)
        self.waiting = unverified and catalog.busy and not catalog.failure
        self.holds_requests = self.waiting and self._must_hold(server)
        if self.waiting and catalog.query and (self.holds_requests or not has_request):
            server.run_catalog_query(lambda _: self._resume())
        elif self.waiting:
            catalog.waiters[self._resume] = None
        else:
            self._conclude(server, unverified, now)
        return not self.waiting

    def end(self, backend: BackendState | None) -> bool:
        """The client has gone. Returns whether it may have left state that the catalog has yet to show."""
        if backend is None:
            return False
        catalog, now = backend.catalog, CLOCK.now()
        catalog.waiters.pop(self._resume, None)
        unverified = not catalog.covers(now) and may_have_called(backend)
        if backend.catalog_generation != catalog.generation:
            recheck(self._session, backend)
        backend.history.mark_checked(now)
        return unverified

    def _must_hold(self, server: ServerConnection) -> bool:
        """Whether the client's next requests must wait for the catalog.

        A large catalog takes long to read, so the next transaction may run on this connection meanwhile, unless it
        might belong on another one or other clients are waiting.
        """
        elsewhere = (
            server.slot.retired or self._session.pool_context.options.routes_reads or server.backend.unexpected_standby
        )
        wanted = elsewhere or server.pool.waiters.length > 0
        return not self._session.session_mode and (wanted or not server.backend.catalog.is_large)

    def _conclude(self, server: ServerConnection, unverified: bool, now: float) -> None:
        backend = server.backend
        if backend.catalog_generation != backend.catalog.generation:
            recheck(self._session, backend)
        if unverified:
            suspect_everything(self._session, backend)
        # After an INSERT on a quiet pool, keep the connection free of catalog queries, so that lastval finds it.
        inserted = backend.sequences.inserted > backend.history.checked
        server.serves_catalog = backend.catalog.busy and not (inserted and server.pool.idle)
        backend.history.mark_checked(now)
