"""Why logins are refused."""

from enum import Enum
from typing import Final

from pgweir.wire import errors
from pgweir.wire.errors import PgError


class Refusal(Enum):
    PASSWORD = "password"
    NOT_ALLOWED = "not_allowed"
    UNKNOWN_DATABASE = "unknown_database"
    DISABLED = "disabled"
    LIMIT = "limit"
    TOO_MANY_FAILURES = "too_many_failures"
    TIMEOUT = "timeout"
    TLS = "tls"
    PROTOCOL = "protocol"
    SHUTTING_DOWN = "shutting_down"
    SERVER = "server"


_BY_CODE: Final = {
    errors.INVALID_PASSWORD: Refusal.PASSWORD,
    errors.INVALID_AUTHORIZATION: Refusal.NOT_ALLOWED,
    errors.NO_SUCH_DATABASE: Refusal.UNKNOWN_DATABASE,
    errors.TOO_MANY_CONNECTIONS: Refusal.LIMIT,
    errors.QUERY_CANCELED: Refusal.TIMEOUT,
    errors.PROTOCOL_VIOLATION: Refusal.PROTOCOL,
    errors.FEATURE_NOT_SUPPORTED: Refusal.PROTOCOL,
}


def usual_reason(error: PgError) -> Refusal:
    return _BY_CODE.get(error.code, Refusal.SERVER)
