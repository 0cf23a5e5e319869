"""Reading a new connection's first packets: SSLRequest, StartupMessage or CancelRequest."""

import asyncio
import socket
import time
from typing import Final, NamedTuple

from pgweir.login.failures import RELOADED, LoginFailure
from pgweir.net.peer import Peer, peer_of
from pgweir.net.socket_link import SocketLink
from pgweir.net.stream import Stream
from pgweir.net.tls import ALPN, HANDSHAKE, ListenerTls
from pgweir.net.watched_files import WatchedFiles
from pgweir.wire import errors, proxy_header, startup
from pgweir.wire.errors import PgError, own_error
from pgweir.wire.framing import ProtocolError
from pgweir.wire.frontend import PASSWORD
from pgweir.wire.startup import StartupMessage

MAX_CANCEL_KEY: Final = 4 + 256  # a process id, and the longest key that protocol 3.2 allows


class Exchanged(NamedTuple):
    """How far a login had got in `login/repeat.py`."""

    link: SocketLink | None  # None if nothing has been read
    began_at: float
    declined_tls: bool  # an SSLRequest has had its answer, and neither is in the next two
    received: bytes
    sent: bytes
    nonce: bytes  # the server's part, in a SCRAM challenge that was sent


class PendingLogin:
    """A client connection that has not finished logging in."""

    def __init__(self, sock: socket.socket, peer: Peer, timeout: float, exchanged: Exchanged | None) -> None:
        before = self._before = exchanged or Exchanged(None, time.monotonic(), False, b"", b"", b"")
        self.stream = Stream(sock, True, before.link)
        self.stream.received(before.received)
        self.peer = peer
        self.deadline = asyncio.timeout(before.began_at + timeout - time.monotonic() if timeout else None)
        self.packet = b""  # the StartupMessage as it was sent, unless it needed NegotiateProtocolVersion
        self.request: StartupMessage | None = None
        self.nonce = before.nonce  # for SCRAM, if one has been chosen
        self._sent = before.sent  # what the client already has of the messages that are yet to be made
        self.evicted = False  # by a newer login, at max_pending_logins
        self.binding = b""  # SCRAM channel binding data; empty without TLS
        self.auth_ok_messages = b""  # the final authentication messages, held back to share the next write
        self.log_detail = ""  # why it was refused; logged, but never sent to the client
        self.reason: LoginFailure | None = None  # overrides the category that the error's SQLSTATE implies

    def refusal(self, reason: LoginFailure, error: PgError) -> PgError:
        """Note `reason` for the metrics, and return a copy of `error` to raise."""
        self.reason = reason
        return error.copy()

    def send(self, message: bytes) -> None:
        if not self._sent:
            self.stream.link.write(message)
        elif self._sent.startswith(message):
            self._sent = self._sent[len(message) :]
        else:
            raise self.refusal(LoginFailure.NOT_ALLOWED, RELOADED)

    def check_all_sent_again(self) -> None:
        """Once the client has authenticated: it must not have been asked for more than its rule now asks."""
        if self._sent:
            raise self.refusal(LoginFailure.NOT_ALLOWED, RELOADED)

    async def read_proxy_header(self) -> bool:
        """Take the client's address from the load balancer's header. False if the connection begins with none."""
        stream, header = self.stream, b""
        if await stream.peek() not in (proxy_header.V1_START[:1], proxy_header.V2_START[:1]):
            return False
        while missing := proxy_header.missing_bytes(header):
            header += await stream.take(missing)
        if (source := proxy_header.read_source(header)) is not None:
            self.peer = peer_of(stream.socket, source)
            stream.connection_info.forwarded_for = str(self.peer), source[1]
        return True

    async def read_startup_packet(self, listener_tls: WatchedFiles[ListenerTls] | None) -> StartupMessage | bytes:
        """Negotiate TLS if asked to. Returns the StartupMessage, or the key of a CancelRequest."""
        stream = self.stream
        # As in PostgreSQL, a Unix socket has no TLS. `login/repeat.py` reads a socket only if it will not begin TLS.
        if self.peer.address is None or self._before.link is not None:
            listener_tls = None
        open_requests = {startup.GSSENC_REQUEST, *([] if self._before.declined_tls else [startup.SSL_REQUEST])}
        if listener_tls is not None and await stream.peek() == HANDSHAKE:
            stream.link.set_reading(False)
            await self._start_tls(await listener_tls.current())
            if stream.tls is None or stream.tls.selected_alpn_protocol() != ALPN:
                raise ProtocolError(f'a direct TLS connection must ask for the ALPN protocol "{ALPN}"')
        while True:
            size = await stream.read_size(4, startup.MAX_PACKET) - 4
            code = int.from_bytes(await stream.read(4))
            if code == startup.CANCEL_REQUEST and size <= MAX_CANCEL_KEY:
                return await stream.read(size)
            if code not in open_requests or size or stream.tls is not None:
                return await self._read_request(code, size)
            open_requests.remove(code)
            offer = await listener_tls.current() if listener_tls is not None and code == startup.SSL_REQUEST else None
            if stream.has_read_ahead or stream.link.has_unread():
                raise ProtocolError("received unencrypted data after a request for encryption")
            stream.link.write(b"N" if offer is None else b"S")
            if offer is not None:
                await self._start_tls(offer)

    async def read_password_message(self, max_size: int) -> bytes:
        if (await self.stream.read(1))[0] != PASSWORD:
            raise ProtocolError("expected an answer to the request for authentication")
        return await self.stream.read_sized(0, max_size)

    async def _start_tls(self, listener_tls: ListenerTls) -> None:
        await self.stream.start_tls(listener_tls.context, True)
        self.binding = listener_tls.binding

    async def _read_request(self, version: int, size: int) -> StartupMessage:
        major, minor = divmod(version, 1 << 16)
        if major != 3:
            raise own_error(errors.FEATURE_NOT_SUPPORTED, f"unsupported frontend protocol {major}.{minor}: use 3")
        body, agreed = await self.stream.read(size), min(version, startup.PROTOCOL_3_2)
        request = self.request = startup.read_startup(body, agreed)
        if agreed != version or request.extensions:
            self.stream.link.write(startup.negotiate_version(agreed, request.extensions))
        else:
            self.packet = startup.packet(version, body)
        if not request.user:
            raise PgError(errors.INVALID_AUTHORIZATION, b"no PostgreSQL user name specified in startup packet")
        return request
