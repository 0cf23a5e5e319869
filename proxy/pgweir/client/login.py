"""From an accepted socket to a client of the relay."""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Final, Protocol

from pgweir.access.files import Files
from pgweir.access.realm import Proof, Realm, Register
from pgweir.auth.throttle import Throttle
from pgweir.client import refusal
from pgweir.client.arrival import Arrival
from pgweir.client.capacity import Capacity
from pgweir.client.challenge import Challenge
from pgweir.client.connection import Client
from pgweir.client.policy import Policy, is_owner
from pgweir.client.refusal import Refusal, usual_reason
from pgweir.client.roster import Roster, cancel_key, dismiss
from pgweir.client.siblings import SeatWanted, Siblings
from pgweir.client.signals import ClientSignals
from pgweir.client.vacating import Vacator
from pgweir.client.visit import Visit
from pgweir.cluster.admission import APPLICATION_NAME, Admitted
from pgweir.cluster.cluster import Cluster
from pgweir.cluster.service import Service
from pgweir.config.address import Address
from pgweir.config.model import Config
from pgweir.config.values import MAX_NAME, as_name
from pgweir.net.line import Line
from pgweir.net.peer import Peer
from pgweir.net.tasks import spawn
from pgweir.net.tls_errors import TlsError
from pgweir.pool.slot import Reason
from pgweir.wire import backend as be
from pgweir.wire import errors
from pgweir.wire.errors import PgError, as_pg_error, own_error
from pgweir.wire.startup import Pairs, StartupMessage

log: Final = logging.getLogger("pgweir")


class Console(Protocol):
    async def attend(self, arrival: Arrival, request: StartupMessage) -> None:
        """Serve a client that has authenticated, until it leaves. Raises PgError to refuse it."""

    def cancel(self, key: bytes) -> None: ...


@dataclass
class Authenticated:
    """A login that has passed authentication, and what it was judged by."""

    challenge: Challenge
    console: bool
    method: str
    judge: Register
    proof: Proof


class Reception:
    console: Console

    def __init__(self, config: Config, files: Files, cluster: Cluster, siblings: Siblings) -> None:
        self.siblings = siblings
        self.refusals: Counter[Refusal] = Counter()
        self.roster = Roster()
        self.capacity = Capacity(config, siblings.count)
        self.accepting = True  # cancels and the console are served regardless
        self._cluster = cluster
        self._vacator = Vacator(cluster)
        self.throttle = Throttle(config.max_failed_logins, siblings.share_verdict)
        self._take_rules(config, files)

    def configure(self, config: Config, files: Files) -> None:
        self.capacity.configure(config)
        self.throttle.allow(config.max_failed_logins)
        self._take_rules(config, files)

    async def serve(self, sock: socket.socket, peer: Peer) -> None:
        arrival = Arrival(sock, peer, self._login_timeout)
        try:
            await self._serve(arrival)
        except TimeoutError:
            self._refuse(arrival, refusal.CROWDED_OUT if arrival.crowded_out else refusal.TOO_SLOW)
        except TlsError as error:
            arrival.reason = Refusal.TLS
            self._refuse(arrival, own_error(errors.PROTOCOL_VIOLATION, f"TLS failed: {error}"))
        except OSError:  # it hung up, as a port check does
            arrival.stream.link.close()
        except ValueError as error:
            self._refuse(arrival, own_error(errors.PROTOCOL_VIOLATION, str(error)))
        except Exception as error:
            self._refuse(arrival, as_pg_error(error))

    async def cancel(self, key: bytes) -> None:
        self.console.cancel(key)
        await self.roster.cancel(key)

    async def _cancel_anywhere(self, key: bytes) -> None:
        self.console.cancel(key)
        await self.siblings.cancel(key)

    def _take_rules(self, config: Config, files: Files) -> None:
        self._identity = files.identity
        self._login_timeout = config.login_timeout
        self._policy = Policy(files, config.client_tls == "required")
        self._console_names = config.console_databases

    async def _serve(self, arrival: Arrival) -> None:
        login = None
        async with arrival.deadline:
            self.capacity.begin_login(arrival)
            try:
                request = await arrival.read_opening(self._identity)
                if isinstance(request, StartupMessage) and request.database in self._console_names:
                    await self._authenticate_for_console(arrival, request)
                elif isinstance(request, StartupMessage):
                    login = await self._authenticate(arrival, request)
            finally:
                self.capacity.end_login(arrival)
        if isinstance(request, bytes):
            await (self.cancel if request in self.roster.by_key else self._cancel_anywhere)(request)
            arrival.stream.link.close()
        elif login is None:
            await self.console.attend(arrival, request)
        else:
            while not await self._admit(arrival, request, login):
                pass

    async def _authenticate_for_console(self, arrival: Arrival, request: StartupMessage) -> None:
        if is_owner(request.user, arrival.peer):
            arrival.accepted = be.authentication(be.AUTH_OK)
            return
        await self._challenge(arrival, request, True)
        if self._cluster.switches.all_paused or self._cluster.switches.paused:
            spawn(self._cluster.close_desks())

    async def _authenticate(self, arrival: Arrival, request: StartupMessage) -> Authenticated:
        if not self.accepting:
            raise arrival.refusal(Refusal.SHUTTING_DOWN, refusal.NOT_ACCEPTING)
        self.capacity.check_total()
        realm = self._cluster.realm_of(request.database)
        if realm is not None and realm.asked_servers:
            asked = as_name(realm.settings.auth_entry or "")
            if asked in self._cluster.switches.disabled and not self._cluster.directory.lists(request.user):
                raise arrival.refusal(Refusal.DISABLED, refusal.AUTH_ENTRY_DISABLED)
            await self._cluster.switches.until_resumed(asked or realm.pool_name(request.database))
        return await self._challenge(arrival, request, False)

    async def _challenge(self, arrival: Arrival, request: StartupMessage, console: bool) -> Authenticated:
        """The client has passed the rules and the secret that are in force when this returns."""
        challenge = Challenge(arrival, request, self.throttle, console)
        challenge.check_standing()
        judge = self._judge(request, console)
        method = await self._method(arrival, request, console)
        login = Authenticated(challenge, console, method, judge, await challenge.run(judge, method))
        await self._authenticate_again(arrival, request, login)
        return login

    async def _authenticate_again(self, arrival: Arrival, request: StartupMessage, login: Authenticated) -> None:
        """After any wait: if a reload has come between, the login must pass the new rules and secret too."""
        while (latest := self._judge(request, login.console)) is not login.judge:
            same_servers = latest.asked_servers == login.judge.asked_servers
            same_method = await self._method(arrival, request, login.console) == login.method
            # A password that one server accepted proves nothing to another.
            unproved = latest.passthrough is not None and not same_servers
            if unproved or not same_method or not await login.challenge.holds_in(latest):
                raise arrival.refusal(Refusal.NOT_ALLOWED, refusal.RELOADED)
            login.judge, login.proof = latest, login.proof if same_servers else replace(login.proof, role=None)

    def _judge(self, request: StartupMessage, console: bool) -> Register:
        return (None if console else self._cluster.realm_of(request.database)) or self._cluster.stand_in(request.user)

    async def _method(self, arrival: Arrival, request: StartupMessage, console: bool) -> str:
        names = self._console_names if console else [request.database]
        return (await self._policy.rule_for(arrival, request, names)).method

    def _open_realm(self, arrival: Arrival, request: StartupMessage) -> Realm:
        """The entry that the client asks for. Raises if it takes no client."""
        if (realm := self._cluster.realm_of(request.database)) is None:
            raise refusal.no_such_database(request.database)
        if self._cluster.config.auth_type == "any" and realm.settings.server_user != "url":
            raise refusal.NO_FIXED_USER.anew()
        if realm.pool_name(request.database) in self._cluster.switches.disabled:
            raise arrival.refusal(Refusal.DISABLED, refusal.disabled(request.database))
        return realm

    async def _admit(self, arrival: Arrival, request: StartupMessage, login: Authenticated) -> bool:
        """False if a reload came while the login waited for a server, so that its pool must be chosen again."""
        await self._authenticate_again(arrival, request, login)
        realm, proof = self._open_realm(arrival, request), login.proof
        database = realm.pool_name(request.database)
        with contextlib.ExitStack() as undo:
            seat = self.capacity.seat(request.user, database, realm.settings.max_database_clients)
            undo.callback(self.capacity.unseat, seat)
            service = self._cluster.hold(realm, database, request.user)
            undo.callback(self._cluster.let_go, service)
            as_client = realm.settings.server_user == "client"
            if as_client:
                if service.keyring.is_news(proof):
                    self.siblings.share_proof(service.key, proof)
                self.learn(service, proof)
            wanted = SeatWanted(*seat, realm.settings.max_database_clients, service.key, self._cluster.most_pools)
            await self.siblings.seat(wanted)
            undo.callback(self.siblings.unseat, wanted)
            arrival.reason = Refusal.SERVER
            admitted = await self._check_parameters(arrival, request, service)
            arrival.reason = None
            # A reload and a replaced role end only the clients that have logged in, so the login checks for itself.
            if as_client and service.keyring.is_other_role(proof):
                raise refusal.ROLE_REPLACED.anew()
            if self._open_realm(arrival, request) is not realm:
                return False
            undo.pop_all()
        self._welcome(arrival, request, wanted, service, admitted)
        return True

    async def _check_parameters(self, arrival: Arrival, request: StartupMessage, service: Service) -> Admitted:
        settings, parameters = service.settings, request.parameters
        ask_around = functools.partial(self.siblings.admissions, service.key)
        if settings.application_name_add_host:
            parameters = _with_host(parameters, arrival.stream.line)
        if not settings.pool_timeout_ends_client and settings.pool_timeout >= 0:
            return await service.admit(parameters, ask_around)
        async with asyncio.timeout_at(arrival.deadline.when()):
            return await service.admit(parameters, ask_around)

    def learn(self, service: Service, proof: Proof) -> None:
        """A pool goes by a name, so it must not carry clients or connections over from one role to the next."""
        other_role = service.keyring.is_other_role(proof)
        newest = service.keyring.learn(proof)
        if other_role and not newest:
            raise refusal.ROLE_REPLACED.anew()
        if other_role:
            for pool in service.client_pools:
                pool.retire_all(Reason.ROLE_REPLACED)
            service.admission.forget()
            dismiss([client for client in self.roster.everyone() if client.service is service], refusal.ROLE_REPLACED)

    def _welcome(
        self, arrival: Arrival, request: StartupMessage, seat: SeatWanted, service: Service, admitted: Admitted
    ) -> None:
        stream, key = arrival.stream, cancel_key(self.roster.by_login_id, self.siblings.place, self.siblings.count)
        visit = Visit(request.user, request.database, stream.line, arrival.peer, key, seat)
        if self._cluster.config.log_connections:
            visit.log("has logged in")
        if service.commons.vacate is None:
            service.commons.vacate = functools.partial(self._vacator.vacate, service)
            service.commons.signal_port = ClientSignals(self.roster, self.siblings)
        client = Client(stream.link, visit, service, admitted, self._see_out)
        self.roster.add(client)
        service.clients += 1
        stream.link.write(arrival.accepted + be.greeting(admitted.statuses, key))
        stream.hand_over(client)

    def _see_out(self, client: Client) -> None:
        visit = client.visit
        if self._cluster.config.log_disconnections:
            visit.log(f"has gone after {time.monotonic() - visit.line.opened_at:.1f} s")
        self.roster.remove(client)
        client.service.clients -= 1
        self.capacity.unseat((visit.seat.user, visit.seat.database))
        self.siblings.unseat(visit.seat)
        self._cluster.let_go(client.service)

    def _refuse(self, arrival: Arrival, error: PgError) -> None:
        self.refusals[arrival.reason or usual_reason(error)] += 1
        log.warning("refused a login from %s: %s%s", arrival.peer, error, arrival.remark and f": {arrival.remark}")
        arrival.stream.link.write(arrival.accepted + error.fatal())
        arrival.stream.link.close()


def _with_host(parameters: Pairs, line: Line) -> Pairs:
    place = str(Address(*line.ends()[0]))
    name = b"%b - %b" % (dict(parameters).get(APPLICATION_NAME, b"app"), place.encode())
    return tuple((dict(parameters) | {APPLICATION_NAME: name[:MAX_NAME] if name.isascii() else name}).items())
