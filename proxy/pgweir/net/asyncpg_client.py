"""Connecting through asyncpg, where pgweir is an ordinary client: of a console, or of its fleet's server."""

import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final, TypeVar

import asyncpg

from pgweir.config.url import ServerUrl
from pgweir.net.sockets import describe_failure
from pgweir.net.tls import context_for_server

# The last is what asyncpg raises once a FATAL has come between two requests.
FAILURES: Final = (OSError, ValueError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

T = TypeVar("T")


def arguments_for(url: ServerUrl) -> dict[str, Any]:
    """asyncpg's connect arguments but the database and `ssl`. It would parse the URL itself unlike libpq."""
    return {
        "dsn": "postgresql://?sslmode=disable",  # for ssl=None, with which asyncpg would look for TLS files itself
        "host": url.address.host,
        "port": url.address.port,
        "user": url.user.decode(errors="replace") or None,
        "password": url.password.decode(errors="replace") or None,
        "direct_tls": url.tls.direct and url.tls.required,
    }


async def by_sslmode(
    url: ServerUrl, directory: Path | None, connect: Callable[[ssl.SSLContext | None], Awaitable[T]]
) -> T:
    """Call `connect` with pgweir's own TLS context, or with None for no TLS. Raises ConfigError for an unusable file.

    Given a context asyncpg insists on TLS, so the second attempt of `prefer` and `allow` is made here.
    """
    mode = url.tls.mode
    if mode == "disable":
        return await connect(None)
    context = context_for_server(url.tls, directory).value
    context.check_hostname = mode == "verify-full"
    if url.tls.required:
        return await connect(context)
    first, second = (context, None) if mode == "prefer" else (None, context)
    try:
        return await connect(first)
    except (ConnectionError, ssl.SSLError, asyncpg.InvalidAuthorizationSpecificationError) as error:
        if isinstance(error, ConnectionRefusedError | asyncpg.InvalidPasswordError):
            raise
        refusal = error
    try:
        return await connect(second)
    except OSError as error:
        raise (refusal if isinstance(refusal, asyncpg.PostgresError) else error) from None


def explain(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):  # its errno is OpenSSL's, and not the system's
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason or error}"
    if isinstance(error, ValueError):  # its text could quote a password
        return "the user, the password, a TLS option or a PG* variable cannot be used"
    return describe_failure(error).partition("\n")[0].removeprefix("pgweir: ") or "no answer"
