"""Logging in to PostgreSQL."""

import asyncio
from dataclasses import dataclass, field
from typing import Final

from pgweir.auth import scram
from pgweir.auth.md5 import md5_answer
from pgweir.config.address import Address
from pgweir.config.url import ServerUrl
from pgweir.net.sockets import dial
from pgweir.net.stream import Stream
from pgweir.wire import backend as be
from pgweir.wire import frontend as fe
from pgweir.wire.errors import INVALID_AUTHORIZATION, PgError, own_error
from pgweir.wire.framing import ProtocolError, int32, message
from pgweir.wire.startup import PROTOCOL_3_0, Pairs, packet, write_pairs

MAX_LOGIN_MESSAGE: Final = 1 << 16
UNRESERVED_SLOTS: Final = (
    b"SELECT pg_catalog.current_setting('max_connections')::int"
    b" - pg_catalog.current_setting('superuser_reserved_connections')::int"
    b" - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0)"
)


@dataclass
class Login:
    stream: Stream
    address: Address  # the one that answered, which is where a cancel must go
    cancel_key: bytes = field(default=b"", repr=False)
    reported: dict[bytes, bytes] = field(default_factory=dict)
    unreserved_slots: int = 0


async def log_in(url: ServerUrl, parameters: Pairs, count_slots: bool) -> Login:
    async with asyncio.timeout(url.connect_timeout or None):
        login = Login(*await dial(url.address))
        try:
            login.stream.link.write(packet(PROTOCOL_3_0, write_pairs(_startup_pairs(url, parameters))))
            await _authenticate(login.stream, url)
            await _until_ready(login)
            if count_slots:
                login.stream.link.write(fe.query(UNRESERVED_SLOTS))
                login.unreserved_slots = int((await _until_ready(login))[0] or 0)
        except BaseException:
            login.stream.link.abort()
            raise
    return login


def _startup_pairs(url: ServerUrl, parameters: Pairs) -> Pairs:
    pairs = {b"user": url.user, b"database": url.database, **dict(url.parameters)}
    own_options = pairs.get(b"options")
    pairs.update(parameters)
    if own_options and b"options" in dict(parameters):
        pairs[b"options"] = own_options + b" " + pairs[b"options"]
    return tuple(pairs.items())


async def _read(stream: Stream) -> tuple[int, bytes]:
    kind = (await stream.read(1))[0]
    try:
        body = await stream.read_sized(0, MAX_LOGIN_MESSAGE)
    except ValueError:
        raise ProtocolError("the server does not speak PostgreSQL's protocol") from None
    if kind == be.ERROR_RESPONSE:
        raise PgError.read(body)
    return kind, body


async def _read_request(stream: Stream, expected: int | None = None) -> tuple[int, bytes]:
    kind, body = await _read(stream)
    while kind in (be.NOTICE_RESPONSE, be.NEGOTIATE_PROTOCOL_VERSION):
        kind, body = await _read(stream)
    code = int.from_bytes(body[:4], "big")
    if kind != be.AUTHENTICATION or expected not in (None, code):
        raise ProtocolError("the server broke off the login")
    return code, body[4:]


async def _authenticate(stream: Stream, url: ServerUrl) -> None:
    code, payload = await _read_request(stream)
    if code == be.AUTH_OK:
        return
    if code == be.AUTH_CLEARTEXT:
        stream.link.write(message(fe.PASSWORD, url.password + b"\0"))
    elif code == be.AUTH_MD5:
        stream.link.write(message(fe.PASSWORD, md5_answer(url.user, url.password, payload) + b"\0"))
    elif code == be.AUTH_SASL and scram.MECHANISM in payload.split(b"\0"):
        await _scram(stream, url.password)
    else:
        raise own_error(
            INVALID_AUTHORIZATION,
            f"the server asks for an authentication method that is not supported (code {code})",
            "Use scram-sha-256, md5, password or trust in pg_hba.conf.",
        )
    await _read_request(stream, be.AUTH_OK)


async def _scram(stream: Stream, password: bytes) -> None:
    exchange = scram.ClientExchange()
    stream.link.write(message(fe.PASSWORD, scram.MECHANISM + b"\0" + int32(len(exchange.first)) + exchange.first))
    _, challenge = await _read_request(stream, be.AUTH_SASL_CONTINUE)
    stream.link.write(message(fe.PASSWORD, await asyncio.to_thread(exchange.answer, challenge, password)))
    _, final = await _read_request(stream, be.AUTH_SASL_FINAL)
    exchange.verify(final)


async def _until_ready(login: Login) -> list[bytes | None]:
    """Returns the last row, if any came."""
    row: list[bytes | None] = []
    while True:
        kind, body = await _read(login.stream)
        if kind == be.READY_FOR_QUERY:
            return row
        if kind == be.PARAMETER_STATUS:
            name, value = be.read_parameter_status(body)
            login.reported[name] = value
        elif kind == be.BACKEND_KEY_DATA:
            login.cancel_key = body
        elif kind == be.DATA_ROW:
            row = be.read_row(message(kind, body))
