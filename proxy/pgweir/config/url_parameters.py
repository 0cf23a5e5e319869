"""Which of libpq's connection parameters a URL may have, and what to write in place of the others."""

from typing import Final

from pgweir.config.postgresql_settings import postgresql_hint

SUPPORTED: Final = """host hostaddr port user password dbname connect_timeout application_name fallback_application_name
    client_encoding options keepalives keepalives_idle keepalives_interval keepalives_count tcp_user_timeout ssl sslmode
    requiressl sslrootcert sslcrl sslcert sslkey sslpassword sslcertmode sslsni sslnegotiation channel_binding
    ssl_min_protocol_version ssl_max_protocol_version ssl_ciphers target_session_attrs""".split()

_NO_GSSAPI: Final = "pgweir does not use GSSAPI"
# The values that ask for what pgweir does anyway, and what to say of any other.
_LIMITED: Final[dict[str, tuple[tuple[str, ...], str]]] = {
    "gssencmode": (("disable", "prefer"), _NO_GSSAPI),
    "gssdelegation": (("0",), _NO_GSSAPI),
    "gsslib": (("gssapi",), _NO_GSSAPI),
    "krbsrvname": (("postgres",), _NO_GSSAPI),
    "sslcompression": (("0",), "pgweir does not compress TLS"),
    "min_protocol_version": (("3.0",), "pgweir accepts any server that speaks 3.0"),
    "max_protocol_version": (("3.2", "latest"), "pgweir agrees on the version with each server"),
    "replication": (("0", "false", "off", "no"), "Only a client's own URL can ask for replication"),
    "load_balance_hosts": (
        ("disable",),
        "Several hosts are a primary and its standbys. For equal ones, set more_hosts",
    ),
    "passfile": ((), "Set password_file, to a file that holds only the password"),
    "service": ((), "Write the service's parameters in the URL"),
    "sslcrldir": ((), "Put the revocation lists in one file, and give it as sslcrl"),
    "sslkeylogfile": ((), "pgweir never writes TLS keys"),
    "requirepeer": ((), "Keep the socket in a directory that only the server's user can write to"),
    "require_auth": ((), "To insist on SCRAM, write channel_binding=require"),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), ((), "Give the password")),
    **dict.fromkeys(
        ("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ((), "pgweir does not use OAuth")
    ),
}


def is_parameter(name: str) -> bool:
    return name in SUPPORTED or name in _LIMITED


def check_parameter(name: str, value: bytes) -> None:
    if name in _LIMITED:
        allowed, advice = _LIMITED[name]
        if value and value.decode(errors="replace").lower() not in allowed:
            problem = f"can only be {' or '.join(allowed)}" if allowed else "is not supported"
            raise ValueError(f'URL parameter "{name}" {problem}. {advice}')
    elif name not in SUPPORTED:
        unknown = f"is not supported. Remove it; these are: {', '.join(SUPPORTED)}"
        raise ValueError(f'URL parameter "{name}" {postgresql_hint(name) or unknown}')
