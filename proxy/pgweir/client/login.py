"""From an accepted socket to a client of the relay."""

import contextlib
import logging
import socket
from collections import Counter
from dataclasses import replace
from typing import Final, Protocol

from pgweir.access.files import Files
from pgweir.access.realm import Proof, Realm
from pgweir.auth.throttle import Throttle
from pgweir.client.arrival import Arrival
from pgweir.client.capacity import Capacity, Seat
from pgweir.client.challenge import Challenge
from pgweir.client.connection import Client
from pgweir.client.policy import Policy
from pgweir.client.refusal import Refusal, usual_reason
from pgweir.client.roster import Roster, cancel_key, dismiss
from pgweir.client.visit import Visit
from pgweir.cluster.admission import Admitted
from pgweir.cluster.cluster import Cluster
from pgweir.cluster.service import Service
from pgweir.config.model import CONSOLE_NAMES, Config
from pgweir.net.peer import Peer
from pgweir.net.tasks import spawn
from pgweir.net.tls_errors import TlsError
from pgweir.pool.slot import Reason
from pgweir.wire import backend as be
from pgweir.wire import errors
from pgweir.wire.errors import PgError, as_pg_error, own_error
from pgweir.wire.startup import StartupMessage

log: Final = logging.getLogger("pgweir")

NOT_ACCEPTING: Final = own_error(errors.CANNOT_CONNECT_NOW, "the database system is shutting down")
DISABLED: Final = own_error(errors.WRONG_STATE, "this database is disabled, and does not accept connections")
ROLE_REPLACED: Final = own_error(errors.INVALID_AUTHORIZATION, "this user's name now belongs to another role")
RELOADED: Final = own_error(errors.CANNOT_CONNECT_NOW, "the users or the rules changed during the login", "Try again.")
CROWDED_OUT: Final = own_error(errors.TOO_MANY_CONNECTIONS, "too many logins are in progress (max_pending_logins)")
TOO_SLOW: Final = own_error(errors.QUERY_CANCELED, "canceling authentication due to login_timeout")


class Console(Protocol):
    async def attend(self, arrival: Arrival, request: StartupMessage) -> None:
        """Serve a client that has authenticated, until it leaves. Raises PgError to refuse it."""

    def cancel(self, key: bytes) -> None: ...


class Reception:
    console: Console

    def __init__(self, config: Config, files: Files, cluster: Cluster) -> None:
        self.refusals: Counter[Refusal] = Counter()
        self.roster = Roster()
        self.capacity = Capacity(config)
        self.accepting = True  # cancels and the console are served regardless
        self._cluster = cluster
        self._throttle = Throttle(config.max_failed_logins)
        self._take_rules(config, files)

    def configure(self, config: Config, files: Files) -> None:
        self.capacity.configure(config)
        self._throttle.allow(config.max_failed_logins)
        self._take_rules(config, files)

    async def serve(self, sock: socket.socket, peer: Peer) -> None:
        arrival = Arrival(sock, peer, self._login_timeout)
        try:
            await self._serve(arrival)
        except TimeoutError:
            self._refuse(arrival, CROWDED_OUT if arrival.crowded_out else TOO_SLOW)
        except TlsError as error:
            arrival.reason = Refusal.TLS
            self._refuse(arrival, own_error(errors.PROTOCOL_VIOLATION, f"TLS failed: {error}"))
        except OSError:  # it hung up, as a port check does
            arrival.stream.link.close()
        except ValueError as error:
            self._refuse(arrival, own_error(errors.PROTOCOL_VIOLATION, str(error)))
        except Exception as error:
            self._refuse(arrival, as_pg_error(error))

    def _take_rules(self, config: Config, files: Files) -> None:
        self._identity = files.identity
        self._login_timeout = config.login_timeout
        self._policy = Policy(files, config.client_tls == "required")
        self._console_names = [name for name in CONSOLE_NAMES if name.decode() not in config.databases]

    async def _serve(self, arrival: Arrival) -> None:
        realm = None
        async with arrival.deadline:
            self.capacity.begin_login(arrival)
            try:
                request = await arrival.read_opening(self._identity)
                if isinstance(request, StartupMessage) and request.database in self._console_names:
                    await self._authenticate_for_console(arrival, request)
                elif isinstance(request, StartupMessage):
                    realm, proof = await self._authenticate(arrival, request)
            finally:
                self.capacity.end_login(arrival)
        if isinstance(request, bytes):
            self.console.cancel(request)
            await self.roster.cancel(request)
            arrival.stream.link.close()
        elif realm is None:
            await self.console.attend(arrival, request)
        else:
            await self._admit(arrival, request, realm, proof)

    async def _authenticate_for_console(self, arrival: Arrival, request: StartupMessage) -> None:
        await self._challenge(arrival, request, True)
        if self._cluster.switches.all_paused or self._cluster.switches.paused:
            spawn(self._cluster.close_desks())

    async def _authenticate(self, arrival: Arrival, request: StartupMessage) -> tuple[Realm, Proof]:
        if not self.accepting:
            raise arrival.refusal(Refusal.SHUTTING_DOWN, NOT_ACCEPTING)
        self.capacity.check_total()
        realm = self._cluster.realm_of(request.database)
        if realm is not None and realm.asks_server:
            await self._cluster.switches.until_resumed(realm.pool_name(request.database))
        proof = await self._challenge(arrival, request, False)
        if (realm := self._cluster.realm_of(request.database)) is None:
            raise PgError(errors.NO_SUCH_DATABASE, b'database "%b" does not exist' % request.database)
        return realm, proof

    async def _challenge(self, arrival: Arrival, request: StartupMessage, console: bool) -> Proof:
        """The client has passed the rules and the secret that are in force when this returns."""

        def judge() -> Realm:
            return (None if console else self._cluster.realm_of(request.database)) or self._cluster.stand_in(
                request.user
            )

        challenge, names = (
            Challenge(arrival, request, self._throttle, console),
            self._console_names if console else [request.database],
        )
        challenge.check_standing()
        realm = judge()
        rule = await self._policy.rule_for(arrival, request, names)
        proof = await challenge.run(realm, rule.method)
        while (latest := judge()) is not realm:
            same_method = (await self._policy.rule_for(arrival, request, names)).method == rule.method
            if not same_method or not await challenge.holds_in(latest):
                raise arrival.refusal(Refusal.NOT_ALLOWED, RELOADED)
            realm, proof = latest, proof if latest.server == realm.server else replace(proof, role=None)
        return proof

    async def _admit(self, arrival: Arrival, request: StartupMessage, realm: Realm, proof: Proof) -> None:
        database = realm.pool_name(request.database)
        if database in self._cluster.switches.disabled:
            raise arrival.refusal(Refusal.DISABLED, DISABLED)
        with contextlib.ExitStack() as undo:
            seat = self.capacity.seat(request.user, database, realm.settings.max_database_clients)
            undo.callback(self.capacity.unseat, seat)
            service = self._cluster.hold(realm, database, request.user)
            undo.callback(self._cluster.let_go, service)
            if realm.settings.server_user == "client":
                self._learn(service, proof)
            arrival.reason = Refusal.SERVER
            admitted = await service.admission.admit(service.pool, request.parameters)
            undo.pop_all()
        self._welcome(arrival, request, seat, service, admitted)

    def _learn(self, service: Service, proof: Proof) -> None:
        """A pool goes by a name, so it must not carry clients or connections over from one role to the next."""
        other_role = service.keyring.is_other_role(proof)
        newest = service.keyring.learn(proof)
        if other_role and not newest:
            raise ROLE_REPLACED.anew()
        if other_role:
            service.pool.retire_all(Reason.ROLE_REPLACED)
            service.admission.forget()
            dismiss([client for client in self.roster.everyone() if client.service is service], ROLE_REPLACED)

    def _welcome(
        self, arrival: Arrival, request: StartupMessage, seat: Seat, service: Service, admitted: Admitted
    ) -> None:
        clients, stream = self.roster.by_key, arrival.stream
        key = cancel_key(clients)

        def ended() -> None:
            del clients[key]
            service.clients -= 1
            self.capacity.unseat(seat)
            self._cluster.let_go(service)

        clients[key] = Client(stream.link, Visit(request.user, request.database, stream.line), service, admitted, ended)
        service.clients += 1
        stream.link.write(arrival.accepted + be.greeting(admitted.reported, key))
        stream.hand_over(clients[key])

    def _refuse(self, arrival: Arrival, error: PgError) -> None:
        self.refusals[arrival.reason or usual_reason(error)] += 1
        log.warning("refused a login from %s: %s%s", arrival.peer, error, arrival.remark and f": {arrival.remark}")
        arrival.stream.link.write(arrival.accepted + error.fatal())
        arrival.stream.link.close()
