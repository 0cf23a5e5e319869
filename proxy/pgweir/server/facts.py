"""What a new connection is asked about its backend and its server, since the login alone does not show it."""

import re
from typing import Final

from pgweir.session.settings import PLAIN_TRANSACTION, Reported
from pgweir.wire.errors import FEATURE_NOT_SUPPORTED, own_error

OLDEST_VERSION: Final = 13
# A pooler's console reports a number of its own, such as 1.25.
_MAJOR_VERSION: Final = re.compile(rb"[6-9](?!\d)|\d{2,4}")

# The postmaster's start time identifies a server, whatever address it is reached by.
START_TIME: Final = b"(pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time()) * 1e6)::bigint"
# A proxy may issue its own cancel keys, and PostgreSQL 13 does not report in_hot_standby.
BACKEND_FACTS: Final = PLAIN_TRANSACTION + (
    b"SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(),"
    b" pg_catalog.current_setting('default_transaction_isolation')"
)
SERVER_FACTS: Final = BACKEND_FACTS + (
    b", pg_catalog.current_setting('max_connections')::int"
    b" - pg_catalog.current_setting('superuser_reserved_connections')::int"
    b" - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0), " + START_TIME
)


def major_version(reported: Reported) -> int:
    """0 if the server has reported none of PostgreSQL's."""
    found = _MAJOR_VERSION.match(reported.get(b"server_version", b""))
    return int(found[0]) if found else 0


def is_console(reported: Reported) -> bool:
    """Whether this is the admin console of PgBouncer or pgweir, which runs no SQL."""
    return reported.get(b"server_version", b"").endswith((b"/bouncer", b"(pgweir console)"))


def check_version(reported: Reported, address: object) -> None:
    if 0 < (version := major_version(reported)) < OLDEST_VERSION:
        text = f"{address} runs PostgreSQL {version}, and the oldest supported version is {OLDEST_VERSION}"
        raise own_error(FEATURE_NOT_SUPPORTED, text)


def started_as(application_name: str) -> str:
    """A condition that holds if the backend was started with this application_name.

    A proxy that gives each client a backend of its own passes the start-up packet on. A pooler cannot, and uses SET.
    """
    return (
        "EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name OPERATOR(pg_catalog.=) 'application_name'"
        f" AND reset_val OPERATOR(pg_catalog.=) '{application_name}')"
    )
