"""Logins that repeat a recent one: the same start-up packet from the same address, by SCRAM or trust, without TLS.

They run on the socket's callbacks, with no task, and take the HBA rule, the keys and the replies from the earlier login
for as long as none of those can have changed. This path only ever admits. On anything else, from a wrong password to a
slow client, it gives the bytes so far to `LoginHandler`, which runs the login again from its start.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Final

from librt.strings import read_i32_be

from pgweir.auth import scram
from pgweir.auth.throttle import Throttle
from pgweir.client.info import ClientSlot
from pgweir.config.secrets import ScramSecret, Secret
from pgweir.credentials.database_auth import AuthResult, DatabaseAuth
from pgweir.databases.group import PoolGroup
from pgweir.databases.registry import PoolRegistry
from pgweir.databases.startup import StartupResult
from pgweir.login.limits import ClientLimits
from pgweir.login.sessions import ClientSessions
from pgweir.login.sockets import ClientSockets
from pgweir.login.startup import Exchanged
from pgweir.net.clock import CLOCK
from pgweir.net.connection_info import ConnectionInfo
from pgweir.net.descriptors import in_reserve
from pgweir.net.link import Receiver
from pgweir.net.peer import Peer
from pgweir.net.poller import poller_of, stop_watching, watch_readable
from pgweir.net.socket_link import SocketLink
from pgweir.wire import backend as be
from pgweir.wire.errors import PgError
from pgweir.wire.framing import HEADER, ProtocolError, int32
from pgweir.wire.frontend import PASSWORD
from pgweir.wire.startup import PROTOCOL_3_0, PROTOCOL_3_2, SSL_REQUEST, StartupMessage, packet, read_sasl_opening

MAX_KNOWN: Final = 1024
MAX_RUNNING: Final = 64
FORGET_AFTER: Final = 60.0  # seconds
HAND_OVER_AFTER: Final = 0.25  # seconds; `LoginHandler` then applies login_timeout
MIN_LOGIN_TIMEOUT: Final = 1.0  # a shorter one could pass before that
SSL_REQUEST_PACKET: Final = packet(SSL_REQUEST, b"")
VERSIONS: Final = int32(PROTOCOL_3_0), int32(PROTOCOL_3_2)
OFFER_SCRAM: Final = be.authentication(be.AUTH_SASL, scram.MECHANISM + b"\0\0")
AUTH_OK: Final = be.authentication(be.AUTH_OK)


class Admission:
    """What a login was given once it had authenticated."""

    def __init__(self, auth: DatabaseAuth, slot: ClientSlot, startup: StartupResult, startup_epoch: object) -> None:
        self.auth = auth
        self.slot = slot
        self.startup = startup
        self.startup_epoch = startup_epoch


class KnownLogin:
    """What a successful login has found, which the next one with its packet and address need not look up."""

    def __init__(
        self,
        peer: Peer,
        request: StartupMessage,
        secret: Secret,
        keys: ScramSecret | None,
        auth_result: AuthResult,
        admission: Admission,
    ) -> None:
        self.peer = peer
        self.request = request
        self.secret = secret  # the user's, as its source gave it
        self.keys = keys  # None if the rule asks for no password
        self.auth_result = auth_result
        self.admission = admission


class RepeatLogins:
    """One process's recent logins, and the running logins that repeat them."""

    def __init__(
        self,
        pool_registry: PoolRegistry,
        sessions: ClientSessions,
        sockets: ClientSockets,
        client_limits: ClientLimits,
        throttle: Throttle,
        serve: Callable[[socket.socket, Peer, Exchanged | None], None],
    ) -> None:
        """`serve` runs a login in full."""
        self.running: dict[RepeatLogin, None] = {}
        self.sessions = sessions
        self.serve = serve
        self.loop = asyncio.get_running_loop()
        self.poller = poller_of(self.loop)
        self._pool_registry = pool_registry
        self._sockets = sockets
        self._client_limits = client_limits
        self._throttle = throttle
        self._known: dict[tuple[str, bytes], KnownLogin] = {}
        self._origins: set[str] = set()
        self._forgot_at = CLOCK.now()

    def remember(self, startup_packet: bytes, known: KnownLogin) -> None:
        if len(self._known) >= MAX_KNOWN:
            self.forget()
        self._known[known.peer.origin, startup_packet] = known
        self._origins.add(known.peer.origin)

    def forget(self) -> None:
        self._known.clear()
        self._origins.clear()
        self._forgot_at = CLOCK.now()

    def begin(self, sock: socket.socket, peer: Peer, offers_tls: bool, clients: int) -> None:
        sockets = self._sockets
        # Near a limit, every login has to be among those that the oldest is evicted from.
        crowded = len(self.running) >= MAX_RUNNING or sockets.is_half_full(len(self.running), clients)
        if crowded or in_reserve(sock.fileno()):
            self.hand_over(0.0)
        elif peer.origin in self._origins and clients < sockets.max_clients.limit:
            self.running[RepeatLogin(self, sock, peer, offers_tls)] = None
            return
        self.serve(sock, peer, None)

    def maintain(self) -> None:
        """Called a few times a second."""
        self.hand_over(HAND_OVER_AFTER)
        if CLOCK.now() - self._forgot_at > FORGET_AFTER:
            self.forget()

    def hand_over(self, older_than: float) -> None:
        now = CLOCK.now()
        for login in list(self.running):
            if now - login.began_at >= older_than:
                login.hand_over()

    def find(self, peer: Peer, startup_packet: bytes) -> KnownLogin | None:
        known = self._known.get((peer.origin, startup_packet))
        return known if known is not None and (known.peer is peer or known.peer == peer) else None

    def may_try(self, known: KnownLogin) -> bool:
        """Whether the user's secret is the same, and nothing would delay or refuse the check of its password."""
        request, pause_control = known.request, self._pool_registry.pause_control
        if pause_control.all_paused or pause_control.paused or pause_control.disabled:
            return False
        if self._throttle.delay(known.peer.origin, request.user, CLOCK.now()) > 0:
            return False
        return known.admission.auth.cached_secret_of(request.user, request.database) is known.secret

    def admit(self, known: KnownLogin) -> PoolGroup | None:
        """Take a client slot and the pool group for a login that has authenticated, if that needs no wait."""
        pool_registry, auth, slot = self._pool_registry, known.admission.auth, known.admission.slot
        group = None if slot.pool is None else pool_registry.groups.get(slot.pool)
        if group is None or group.startup_epoch() is not known.admission.startup_epoch:
            return None
        if auth.settings.server_user == "client" and group.credentials.has_changes(known.auth_result):
            return None
        now = CLOCK.now()
        try:
            self._client_limits.acquire(0, slot, now)
        except PgError:
            return None
        self._throttle.record(known.peer.origin, known.request.user, True, now)
        return pool_registry.acquire(auth, slot.database, slot.user)


class RepeatLogin(Receiver):
    """One running login. Each read must hold exactly the message that comes next."""

    def __init__(self, logins: RepeatLogins, sock: socket.socket, peer: Peer, offers_tls: bool) -> None:
        self.began_at = CLOCK.now()
        self._logins = logins
        self._socket = sock
        self._peer = peer
        self._packet = b""
        self._exchange: scram.ServerExchange | None = None
        self._known: KnownLogin | None = None
        self._received = b""
        self._sent = b""
        self._nonce = b""
        self._declined_tls = False
        self._link: SocketLink | None = None
        if offers_tls:  # a handshake's bytes have to stay in the socket
            watch_readable(logins.loop, sock.fileno(), self._peek)
        else:
            self._link = SocketLink(sock, logins.poller, self)

    def received(self, data: bytes) -> None:
        link = self._link
        assert link is not None
        if data == SSL_REQUEST_PACKET and len(self._received) == 0 and not self._declined_tls:
            self._declined_tls = True
            link.write(b"N")
            return
        self._received += data
        try:
            continues = self._step(link, data)
        except ProtocolError:
            continues = False
        if not continues:
            self.hand_over()
            if self._exchange is not None:  # a wrong proof has to be counted before the next is judged
                self._logins.hand_over(0.0)

    def writable_changed(self) -> None:
        pass

    def disconnected(self) -> None:
        self._logins.running.pop(self, None)

    def hand_over(self) -> None:
        logins, link = self._logins, self._link
        del logins.running[self]
        if link is None:
            stop_watching(logins.loop, self._socket.fileno())
        exchanged = Exchanged(link, self.began_at, self._declined_tls, self._received, self._sent, self._nonce)
        logins.serve(self._socket, self._peer, exchanged)

    def _peek(self) -> None:
        try:
            start = self._socket.recv(8, socket.MSG_PEEK)
        except OSError:
            start = b""
        if start[:1] != b"\0" or start[4:] not in VERSIONS:
            self.hand_over()
            return
        stop_watching(self._logins.loop, self._socket.fileno())
        self._link = SocketLink(self._socket, self._logins.poller, self)

    def _step(self, link: SocketLink, data: bytes) -> bool:
        """Returns False if `LoginHandler` has to take over."""
        logins, known, exchange = self._logins, self._known, self._exchange
        if known is None:
            known = self._known = logins.find(self._peer, data)
            self._packet = data
            if known is not None and known.keys is None:
                return self._finish(link, known, b"")
            if known is None or not logins.may_try(known):
                return False
            self._ask(link, OFFER_SCRAM)
            return True
        keys = known.keys
        if keys is None or not HEADER < len(data) <= scram.MAX_MESSAGE or data[0] != PASSWORD:
            return False
        if int(read_i32_be(data, 1)) != len(data) - 1:
            return False
        if exchange is not None:
            verified = exchange.verify(data[HEADER:], keys)
            return verified is not None and self._finish(link, known, verified[0])
        mechanism, first = read_sasl_opening(data[HEADER:])
        if first is None:
            return False
        exchange = self._exchange = scram.ServerExchange(mechanism, first, b"")
        self._nonce = scram.new_nonce()
        challenge = exchange.challenge(keys.salt, keys.iterations, self._nonce)
        self._ask(link, be.authentication(be.AUTH_SASL_CONTINUE, challenge))
        return True

    def _ask(self, link: SocketLink, request: bytes) -> None:
        self._sent += request
        link.write(request)

    def _finish(self, link: SocketLink, known: KnownLogin, server_final: bytes) -> bool:
        logins, peer, admission = self._logins, self._peer, known.admission
        current = logins.find(peer, self._packet) is known and logins.may_try(known)
        group = logins.admit(known) if current else None
        if group is None:
            return False
        del logins.running[self]
        messages = be.authentication(be.AUTH_SASL_FINAL, server_final) + AUTH_OK if server_final else AUTH_OK
        link.receiver = logins.sessions.start(
            link, ConnectionInfo(self._socket), peer, known.request, admission.slot, group, admission.startup, messages
        )
        return True
