"""From an accepted socket to a client of the relay."""

import asyncio
import logging
import secrets
from typing import Final

from pgweir.auth import scram
from pgweir.client.connection import Client
from pgweir.cluster.admission import Admitted
from pgweir.cluster.cluster import Cluster, Service
from pgweir.net.stream import Stream
from pgweir.wire import backend as be
from pgweir.wire import errors, startup
from pgweir.wire.errors import PgError, own_error
from pgweir.wire.framing import ProtocolError, int32, message
from pgweir.wire.frontend import PASSWORD
from pgweir.wire.startup import StartupMessage

log: Final = logging.getLogger("pgweir")

LOGIN_DEADLINE: Final = 60.0  # PostgreSQL's default authentication_timeout
MAX_SASL_MESSAGE: Final = 1024  # PostgreSQL's PG_MAX_SASL_MESSAGE_LENGTH
SHUTTING_DOWN: Final = own_error(errors.ADMIN_SHUTDOWN, "terminating connection because pgweir is shutting down")


class Reception:
    def __init__(self, cluster: Cluster) -> None:
        self.refused_logins = 0
        self._cluster = cluster
        self._clients: dict[bytes, Client] = {}  # by cancel key
        self._open = True

    async def serve(self, stream: Stream) -> None:
        try:
            await self._serve(stream)
        except (ProtocolError, ValueError) as error:
            self._refuse(stream, own_error(errors.PROTOCOL_VIOLATION, str(error)))
        except PgError as error:
            self._refuse(stream, error)
        except OSError:  # it hung up or fell silent, as a port check does
            stream.link.close()

    def dismiss_all(self) -> None:
        self._open = False
        # Waiters go first, or they would be handed the connections of the others.
        for client in sorted(self._clients.values(), key=lambda client: not client.waiting):
            client.dismiss(SHUTTING_DOWN)

    async def _serve(self, stream: Stream) -> None:
        async with asyncio.timeout(LOGIN_DEADLINE):
            code, body = await _read_opening(stream)
            if code == startup.CANCEL_REQUEST:
                await self._cancel(body)
                stream.link.close()
                return
            request = _read_request(stream, code, body)
            await _authenticate(stream, request.user, self._cluster.verifier(request.database, request.user))
        service = self._cluster.services.get(request.database)
        if service is None:
            raise PgError(errors.NO_SUCH_DATABASE, b'database "%b" does not exist' % request.database)
        admitted = await service.admission.admit(service.pool, request.parameters)
        if not self._open:
            raise SHUTTING_DOWN
        self._welcome(stream, service, admitted)

    def _welcome(self, stream: Stream, service: Service, admitted: Admitted) -> None:
        key = _cancel_key()
        while key in self._clients:
            key = _cancel_key()

        def ended() -> None:
            del self._clients[key]
            service.clients -= 1

        self._clients[key] = Client(stream.link, service, admitted, ended)
        service.clients += 1
        statuses = b"".join(be.parameter_status(name, value) for name, value in admitted.reported.items())
        stream.link.write(statuses + message(be.BACKEND_KEY_DATA, key) + be.READY_AND_IDLE)
        stream.hand_over(self._clients[key])

    async def _cancel(self, key: bytes) -> None:
        """The sender takes the close of its socket to mean that the cancel has landed."""
        client = self._clients.get(key)
        carrying = client.cancel() if client is not None else None
        if carrying is not None:
            await asyncio.shield(carrying)

    def _refuse(self, stream: Stream, error: PgError) -> None:
        self.refused_logins += 1
        log.warning("refused a login: %s", error)
        stream.link.write(error.fatal())
        stream.link.close()


def _cancel_key() -> bytes:
    """Clients read the first half as a process id, so it is positive."""
    return int32(1 + secrets.randbelow(0x7FFFFFFF)) + secrets.token_bytes(4)


async def _read_opening(stream: Stream) -> tuple[int, bytes]:
    undeclined = {startup.SSL_REQUEST, startup.GSSENC_REQUEST}
    while True:
        body = await stream.read_sized(4, startup.MAX_PACKET)
        code = int.from_bytes(body[:4], "big")
        if code not in undeclined:
            return code, body[4:]
        undeclined.remove(code)
        stream.link.write(b"N")


def _read_request(stream: Stream, version: int, body: bytes) -> StartupMessage:
    major, minor = divmod(version, 1 << 16)
    if major != 3:
        raise own_error(errors.FEATURE_NOT_SUPPORTED, f"unsupported frontend protocol {major}.{minor}: use 3.0")
    request = startup.read_startup(body)
    if minor or request.extensions:
        stream.link.write(startup.negotiate_version(request.extensions))
    if not request.user:
        raise PgError(errors.INVALID_AUTHORIZATION, b"no PostgreSQL user name specified in startup packet")
    if request.replication:
        raise own_error(
            errors.FEATURE_NOT_SUPPORTED, "replication connections cannot be pooled", "Connect to PostgreSQL directly."
        )
    return request


async def _authenticate(stream: Stream, user: bytes, verifier: scram.Verifier) -> None:
    stream.link.write(be.authentication(be.AUTH_SASL, scram.MECHANISM + b"\0\0"))
    mechanism, _, rest = (await _read_answer(stream)).partition(b"\0")
    if mechanism != scram.MECHANISM:
        raise ProtocolError("client selected an invalid SASL authentication mechanism")
    exchange = scram.ServerExchange(verifier, rest[4:])
    stream.link.write(be.authentication(be.AUTH_SASL_CONTINUE, exchange.challenge))
    final = exchange.verify(await _read_answer(stream))
    if final is None:
        raise PgError(errors.INVALID_PASSWORD, b'password authentication failed for user "%b"' % user)
    stream.link.write(be.authentication(be.AUTH_SASL_FINAL, final) + be.authentication(be.AUTH_OK))


async def _read_answer(stream: Stream) -> bytes:
    if (await stream.read(1))[0] != PASSWORD:
        raise ProtocolError("expected a SASL response")
    return await stream.read_sized(0, MAX_SASL_MESSAGE)
