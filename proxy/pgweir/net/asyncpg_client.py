"""Connecting through asyncpg, where pgweir is an ordinary client: of a console, or of its fleet's server."""

from typing import Any, Final
from urllib.parse import urlencode

import asyncpg

from pgweir.config.url import ServerUrl
from pgweir.net.sockets import describe_failure

# The last is what asyncpg raises once a FATAL has come between two requests.
FAILURES: Final = (OSError, ValueError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)


def arguments_for(url: ServerUrl) -> dict[str, Any]:
    """asyncpg's connect arguments but the database. The URL is split up, as asyncpg parses passwords unlike libpq."""
    tls = url.tls
    options = {
        "sslmode": tls.mode,
        "sslrootcert": tls.root,
        "sslcrl": tls.crl,
        "sslcert": tls.certificate,
        "sslkey": tls.key,
        "sslpassword": tls.key_password,
        "ssl_min_protocol_version": tls.min_version.replace("tls", "TLS"),
        "ssl_max_protocol_version": tls.max_version.replace("tls", "TLS"),
    }
    return {
        "dsn": "postgresql://?" + urlencode({key: value for key, value in options.items() if value}),
        "host": url.address.host,
        "port": url.address.port,
        "user": url.user.decode(errors="replace") or None,
        "password": url.password.decode(errors="replace") or None,
        "direct_tls": tls.direct,
    }


def explain(error: Exception) -> str:
    if isinstance(error, ValueError):  # its text could quote a password
        return "the user, the password, a TLS option or a PG* variable cannot be used"
    return describe_failure(error).partition("\n")[0].removeprefix("pgweir: ") or "no answer"
