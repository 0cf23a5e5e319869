"""Making a borrowed connection ready for its client. Nothing of the client's has been sent, so it can start again."""

from typing import Final, cast

from mypy_extensions import trait

from pgweir.client.custody import Ward
from pgweir.cluster.admission import INTERRUPTED, Admission
from pgweir.pool.slot import Reason
from pgweir.server.connection import ServerConnection
from pgweir.session.requests import RequestScanner
from pgweir.session.router import Router
from pgweir.session.settings import Reported
from pgweir.wire.errors import PgError

ATTEMPTS: Final = 3
DATE_SETTINGS: Final = (b"TimeZone", b"DateStyle", b"IntervalStyle")
MAX_USED_BUFFERS: Final = 100  # connections passed over because temporary tables have fixed their temp_buffers


@trait
class Customer(Ward):
    """What a fitting needs of the client, beside what custody does."""

    def fitted(self, server: ServerConnection) -> None:
        raise NotImplementedError

    def try_again(self, last_words: bytes | None) -> None:
        """With another connection, unless it is to end with `last_words`."""
        raise NotImplementedError

    def reject(self, error: PgError) -> None:
        raise NotImplementedError


class Fitting:
    def __init__(self, requests: RequestScanner, admission: Admission, customer: Customer) -> None:
        self._requests = requests
        self._admission = admission
        self._customer = customer
        self._failures = 0

    def begin(self, server: ServerConnection) -> None:
        session, router = self._requests.session, self._requests.router
        if server.backend.settings is not session.settings:
            session.tally.switches += 1
            backend = server.backend
            output, backend.output_context = backend.output_context, session.settings.output_context
            differs = output != backend.output_context or _reads_dates_otherwise(backend.reported, session.reported)
            if differs and backend.analyser.stored.caches_dates:
                backend.plans_of = backend.plans_of or session.identity
            server.switch(session.settings, lambda errand: self._switched(server, errand.failure))
        elif router is not None and router.opening:  # a read is being run again, inside its transaction
            server.run(router.opening, lambda errand: self._reopened(server, errand.failure))
        else:
            self._customer.fitted(server)

    def failed(self, last_words: bytes, more_attempts: int = 0) -> None:
        self._failures += 1
        self._customer.try_again(None if self._failures < ATTEMPTS + more_attempts else last_words)

    def _switched(self, server: ServerConnection, failure: PgError | None) -> None:
        router = self._requests.router
        if failure is None:
            self.begin(server)
            return
        on_standby = router is not None and router.on_standby
        self._customer.surrender()
        if router is not None and on_standby:  # which may lack a role that the settings name
            router.rerunning = True
            server.release()
            self.failed(failure.fatal())
        elif failure.code.startswith(INTERRUPTED) or b"temp_buffers" in failure.text:
            # The fault lies with this connection's past: a statement_timeout, or temporary tables.
            server.discard(Reason.UNUSABLE)
            self.failed(failure.fatal(), MAX_USED_BUFFERS if b"temp_buffers" in failure.text else 0)
        else:
            server.release()
            self._admission.forget()
            text = b"pgweir: this session's settings can no longer be applied: " + failure.text
            self._customer.reject(PgError(failure.code, text))

    def _reopened(self, server: ServerConnection, failure: PgError | None) -> None:
        if failure is not None:  # what follows must not run outside the transaction
            self._customer.reject(failure)
            return
        cast(Router, self._requests.router).opening = b""
        self.begin(server)


def _reads_dates_otherwise(one: Reported, other: Reported) -> bool:
    """A function's cached plans hold its dates as they were first read."""
    return any(one.get(name) != other.get(name) for name in DATE_SETTINGS)
