"""Translates the lines of [databases] and [users] into settings."""

import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import quote, urlencode

from pgweir.config.document import ConfigProblem, KeyPath
from pgweir.config.ini.keys import (
    LIMITS_OF_A_DATABASE,
    LIMITS_OF_A_USER,
    OLD_SPELLINGS,
    PARAMETERS_OF_A_DATABASE,
    SERVER_SETTINGS,
    ZERO_IS_UNSET,
)
from pgweir.config.ini.main_section import MainSection, wait_limit
from pgweir.config.ini.syntax import Entry, read_pairs, unquoted
from pgweir.config.sections import ANY_DATABASE
from pgweir.config.url import CONNECT_TIMEOUT, SSL_MODES, SYSTEM_ROOTS, TLS_VERSIONS
from pgweir.config.values import read_duration


def socket_directory(main: MainSection) -> str:
    text = main.text("unix_socket_dir")
    return text if text.startswith("@") else main.path("unix_socket_dir")


def put_databases(main: MainSection, entries: dict[str, Entry]) -> None:
    main.put(("databases",), {}, "[databases]")
    shared = _parameters_of_every_url(main)
    for name, entry, pairs in _read(main, entries, PARAMETERS_OF_A_DATABASE):
        path = ("databases", name)
        try:
            settings = _database(main, name, pairs, shared)
        except ValueError as error:
            main.document.problems.append(ConfigProblem(entry.origin, name, str(error)))
            continue
        if "password" in pairs and "user" not in pairs:
            main.document.remarks.append(
                ConfigProblem(entry.origin, name, "has a password but no user, so it is not used")
            )
        for setting, value in settings.items():
            main.put((*path, setting), value, name, entry.origin)
        _put_limits(main, path, entry, pairs, LIMITS_OF_A_DATABASE)


def put_users(main: MainSection, entries: dict[str, Entry]) -> None:
    for name, entry, pairs in _read(main, entries, LIMITS_OF_A_USER):
        main.put(("users", name), {}, name, entry.origin)
        _put_limits(main, ("users", name), entry, pairs, LIMITS_OF_A_USER)
        ignored = [key for key in pairs if key not in ("max_user_client_connections", "client_idle_timeout")]
        if ignored and (databases := _with_another_user(main, name)):
            text = f"has {', '.join(ignored)}, with no effect in {', '.join(databases)}. As in PgBouncer, only the "
            text += "limits of a database's user= apply there. Set PGWEIR_USER_LIMITS=client to apply each client's"
            main.document.remarks.append(ConfigProblem(entry.origin, name, text))


def _with_another_user(main: MainSection, user: str) -> list[str]:
    """The databases whose clients all log in to PostgreSQL as one user, other than `user`."""
    databases: Any = main.document.data["databases"]
    own = f"postgresql://{quote(user, safe='')}"
    forced = {name: each["url"] for name, each in databases.items() if each.get("server_user") == "url"}
    return [name for name, url in forced.items() if not url.startswith((own + ":", own + "@"))]


def _read(
    main: MainSection, entries: dict[str, Entry], known: Collection[str]
) -> Iterator[tuple[str, Entry, dict[str, str]]]:
    for name, entry in entries.items():
        try:
            pairs = read_pairs(unquoted(entry.text).strip(), [*known, *OLD_SPELLINGS])
        except ValueError as error:
            main.document.problems.append(ConfigProblem(entry.origin, name, str(error)))
        else:
            yield name, entry, {OLD_SPELLINGS.get(key, key): value for key, value in pairs.items() if value}


def _put_limits(main: MainSection, path: KeyPath, entry: Entry, pairs: dict[str, str], limits: dict[str, str]) -> None:
    for key, setting in limits.items():
        value: object = pairs.get(key, "-1")
        unset = value == "-1" or (key in ZERO_IS_UNSET and re.fullmatch(r"0+(\.0*)?", pairs[key]))
        if unset or (setting == "max_overflow" and not main.read("reserve_pool_timeout", read_duration)):
            continue
        try:
            value = wait_limit(pairs[key]) if setting == "pool_timeout" else value
        except ValueError as error:
            main.document.problems.append(ConfigProblem(entry.origin, f"{path[-1]}: {key}", str(error)))
        else:
            main.put((*path, setting), value, f"{path[-1]}: {key}", entry.origin)


def _database(main: MainSection, name: str, pairs: dict[str, str], shared: dict[str, str]) -> dict[str, object]:
    if "pgbouncer" in (name, pairs.get("auth_dbname")):
        raise ValueError('cannot use the reserved "pgbouncer" database. Name another')
    host, *more = [each.strip() for each in pairs["host"].split(",")] if "host" in pairs else [socket_directory(main)]
    if not host:
        raise ValueError("has no host, and unix_socket_dir is empty. Add host=")
    port = pairs.get("port", "5432")
    if not port.isascii() or not port.isdigit():
        raise ValueError("has a port that is not one number. Write it like port=5432")
    options = [f"-c {key}={_escaped(pairs[key])}" for key in SERVER_SETTINGS if key in pairs]
    query = {**shared, "application_name": pairs.get("application_name", ""), "options": " ".join(options)}
    who = ":".join(quote(pairs[key], safe="") for key in ("user", "password") if key in pairs and "user" in pairs)
    netloc = f"[{quote(host, safe=':')}]" if ":" in host and host[0] not in "/@" else quote(host, safe="")
    database = quote(pairs.get("dbname", "" if name == ANY_DATABASE else name), safe="")
    parameters = urlencode({key: value for key, value in query.items() if value}, safe="/", quote_via=quote)
    settings: dict[str, object] = {
        "url": f"postgresql://{who and who + '@'}{netloc}:{port}/{database}{parameters and '?' + parameters}",
        "more_hosts": more,
        "server_user": "url" if who else "",
    }
    if "auth_user" in pairs or main.text("auth_user"):
        entry = pairs.get("auth_dbname", main.text("auth_dbname"))
        settings |= {
            "auth_user": pairs.get("auth_user"),
            "auth_query": pairs.get("auth_query", "" if main.text("auth_user") else main.text("auth_query")),
            "auth_entry": entry,
            "auth_database": "" if entry or database else ANY_DATABASE,
        }
    return {setting: value for setting, value in settings.items() if value}


def _escaped(value: str) -> str:
    return re.sub(r"[\s\\]", r"\\\g<0>", value)


def _parameters_of_every_url(main: MainSection) -> dict[str, str]:
    """The URL parameters that [pgbouncer] sets for all databases. A value is empty if it is the URL's default."""
    mode, versions = main.choice("server_tls_sslmode", SSL_MODES), main.protocols("server_tls_protocols")
    timeout = main.read("server_connect_timeout", read_duration)
    parameters = {
        "connect_timeout": "" if timeout == CONNECT_TIMEOUT else f"{timeout:.3f}".rstrip("0").rstrip("."),
        "sslmode": "" if mode == "prefer" else mode,
    }
    if mode == "verify-ca" and not main.text("server_tls_ca_file"):
        main.refuse("server_tls_sslmode", "needs to know who signs the server's certificate. Add server_tls_ca_file")
    return parameters | {
        key: "" if mode == "disable" else value
        for key, value in {
            "sslrootcert": (main.path("server_tls_ca_file") or SYSTEM_ROOTS) if mode.startswith("verify") else "",
            "sslcert": main.path("server_tls_cert_file"),
            "sslkey": main.path("server_tls_key_file"),
            "ssl_min_protocol_version": "" if versions[0] == TLS_VERSIONS[0] else versions[0],
            "ssl_max_protocol_version": "" if versions[-1] == TLS_VERSIONS[-1] else versions[-1],
            "ssl_ciphers": main.ciphers("server_tls_ciphers"),
        }.items()
    }
