"""From an accepted socket to a client of the relay."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Iterable
from typing import Final

from pgweir.access.files import Files
from pgweir.access.realm import Proof, Realm
from pgweir.auth.throttle import Throttle
from pgweir.client.arrival import Arrival
from pgweir.client.capacity import Capacity, Seat
from pgweir.client.challenge import Challenge
from pgweir.client.connection import Client
from pgweir.client.policy import Policy
from pgweir.cluster.admission import Admitted
from pgweir.cluster.cluster import Cluster
from pgweir.cluster.service import Service
from pgweir.config.model import Config
from pgweir.net.peer import Peer
from pgweir.net.tls_errors import TlsError
from pgweir.pool.slot import Reason
from pgweir.wire import backend as be
from pgweir.wire import errors
from pgweir.wire.errors import PgError, as_pg_error, own_error
from pgweir.wire.framing import int32, message
from pgweir.wire.startup import StartupMessage

log: Final = logging.getLogger("pgweir")

LOGGED_REFUSALS: Final = 100  # in each period; the metric counts them all
LOG_PERIOD: Final = 10.0
SHUTTING_DOWN: Final = own_error(errors.ADMIN_SHUTDOWN, "terminating connection because pgweir is shutting down")
ROLE_REPLACED: Final = own_error(errors.INVALID_AUTHORIZATION, "this user's name now belongs to another role")
CROWDED_OUT: Final = own_error(errors.TOO_MANY_CONNECTIONS, "too many logins are in progress (max_pending_logins)")
TOO_SLOW: Final = own_error(errors.QUERY_CANCELED, "canceling authentication due to login_timeout")


class Reception:
    def __init__(self, config: Config, files: Files, cluster: Cluster) -> None:
        self.refused_logins = 0
        self._cluster = cluster
        self._identity = files.identity
        self._login_timeout = config.login_timeout
        self._policy = Policy(files, config.client_tls == "required")
        self._capacity = Capacity(config)
        self._throttle = Throttle(config.max_failed_logins)
        self._clients: dict[bytes, Client] = {}  # by cancel key
        self._open = True
        self._log_period_ends = 0.0
        self._logged = 0

    async def serve(self, sock: socket.socket, peer: Peer) -> None:
        arrival = Arrival(sock, peer, self._login_timeout)
        try:
            await self._serve(arrival)
        except TimeoutError:
            self._refuse(arrival, CROWDED_OUT if arrival.crowded_out else TOO_SLOW)
        except TlsError as error:
            self._refuse(arrival, own_error(errors.PROTOCOL_VIOLATION, f"TLS failed: {error}"))
        except OSError:  # it hung up, as a port check does
            arrival.stream.link.close()
        except ValueError as error:
            self._refuse(arrival, own_error(errors.PROTOCOL_VIOLATION, str(error)))
        except Exception as error:
            self._refuse(arrival, as_pg_error(error))

    def dismiss_all(self) -> None:
        self._open = False
        self._dismiss(self._clients.values(), SHUTTING_DOWN)

    async def _serve(self, arrival: Arrival) -> None:
        async with arrival.deadline:
            self._capacity.begin_login(arrival)
            try:
                request = await arrival.read_opening(self._identity)
                if not isinstance(request, bytes):
                    realm, proof = await self._authenticate(arrival, request)
            finally:
                self._capacity.end_login(arrival)
        if isinstance(request, bytes):
            await self._cancel(request)
            arrival.stream.link.close()
        else:
            await self._admit(arrival, request, realm, proof)

    async def _authenticate(self, arrival: Arrival, request: StartupMessage) -> tuple[Realm, Proof]:
        self._capacity.check_total()
        challenge = Challenge(arrival, request, self._throttle)
        challenge.check_standing()
        realm = self._cluster.realm_of(request.database)
        rule = await self._policy.rule_for(arrival, request)
        proof = await challenge.run(realm or self._cluster.stand_in(request.user), rule.method)
        if realm is None:
            raise PgError(errors.NO_SUCH_DATABASE, b'database "%b" does not exist' % request.database)
        return realm, proof

    async def _admit(self, arrival: Arrival, request: StartupMessage, realm: Realm, proof: Proof) -> None:
        with contextlib.ExitStack() as undo:
            database = realm.pool_name(request.database)
            seat = self._capacity.seat(request.user, database, realm.settings.max_database_clients)
            undo.callback(self._capacity.unseat, seat)
            service = self._cluster.hold(realm, database, request.user)
            undo.callback(self._cluster.let_go, service)
            if realm.settings.server_user == "client":
                self._learn(service, proof)
            admitted = await service.admission.admit(service.pool, request.parameters)
            if not self._open:
                raise SHUTTING_DOWN.anew()
            undo.pop_all()
        self._welcome(arrival, seat, service, admitted)

    def _learn(self, service: Service, proof: Proof) -> None:
        """A pool goes by a name, so it must not carry clients or connections over from one role to the next."""
        other_role = service.keyring.is_other_role(proof)
        newest = service.keyring.learn(proof)
        if other_role and not newest:
            raise ROLE_REPLACED.anew()
        if other_role:
            service.pool.retire_all(Reason.ROLE_REPLACED)
            service.admission.forget()
            self._dismiss([client for client in self._clients.values() if client.service is service], ROLE_REPLACED)

    def _dismiss(self, clients: Iterable[Client], error: PgError) -> None:
        # Waiters go first, or they would be handed the connections of the others.
        for client in sorted(clients, key=lambda client: not client.waiting):
            client.dismiss(error)

    def _welcome(self, arrival: Arrival, seat: Seat, service: Service, admitted: Admitted) -> None:
        key = _cancel_key()
        while key in self._clients:
            key = _cancel_key()

        def ended() -> None:
            del self._clients[key]
            service.clients -= 1
            self._capacity.unseat(seat)
            self._cluster.let_go(service)

        stream = arrival.stream
        self._clients[key] = Client(stream.link, service, admitted, ended)
        service.clients += 1
        statuses = b"".join(be.parameter_status(name, value) for name, value in admitted.reported.items())
        stream.link.write(arrival.accepted + statuses + message(be.BACKEND_KEY_DATA, key) + be.READY_AND_IDLE)
        stream.hand_over(self._clients[key])

    async def _cancel(self, key: bytes) -> None:
        """The sender takes the close of its socket to mean that the cancel has landed."""
        client = self._clients.get(key)
        carrying = client.cancel() if client is not None else None
        if carrying is not None:
            await asyncio.shield(carrying)

    def _refuse(self, arrival: Arrival, error: PgError) -> None:
        self.refused_logins += 1
        if (now := time.monotonic()) >= self._log_period_ends:
            self._log_period_ends, self._logged = now + LOG_PERIOD, 0
        self._logged += 1
        if self._logged <= LOGGED_REFUSALS:
            log.warning("refused a login from %s: %s%s", arrival.peer, error, arrival.remark and f": {arrival.remark}")
        if self._logged == LOGGED_REFUSALS:
            log.warning("more refused logins are not logged for %.0f s", self._log_period_ends - now)
        arrival.stream.link.write(arrival.accepted + error.fatal())
        arrival.stream.link.close()


def _cancel_key() -> bytes:
    """Clients read the first half as a process id, so it is positive."""
    return int32(1 + secrets.randbelow(0x7FFFFFFF)) + secrets.token_bytes(4)
