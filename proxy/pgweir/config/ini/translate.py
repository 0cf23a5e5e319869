"""Translates PgBouncer's keys, with PgBouncer's defaults, into the settings model."""

import re
from pathlib import Path
from typing import Final

from pgweir.config.document import Document, Origin
from pgweir.config.ini.entries import put_databases, put_users, socket_directory
from pgweir.config.ini.keys import KEYS
from pgweir.config.ini.main_section import MainSection, wait_limit
from pgweir.config.ini.peers import put_peers
from pgweir.config.ini.syntax import Sections
from pgweir.config.model import Config
from pgweir.config.url import SSL_MODES
from pgweir.config.values import MAX_COUNT, read_duration, read_size, read_switch

# Settings that have no ini key, with the values that give PgBouncer's behaviour.
ALWAYS: Final = {
    "error_style": "pgbouncer",
    "console_names": ["pgbouncer"],
    "server_tls_directory": "",
    "max_server_connections": 0,
    "max_pools": MAX_COUNT,
    "max_failed_logins": 0,
    "known_users_only": True,
    "shutdown_timeout": -1,
    "shutdown_closes_ports": True,
    "pool_timeout_ends_client": True,
    "password_passthrough": False,
    "url_admits_clients": False,
    "auth_cache_ttl": 0,
    "queue_order": "arrival",
    "user_limits": "url",
}
AUTH_TYPES: Final = ("md5", "scram-sha-256", "plain", "cert", "hba", "trust", "any")


def translate(sections: Sections, path: Path) -> Document:
    main = MainSection(sections["pgbouncer"], Origin(str(path), 1))
    _listening(main)
    for key, known in KEYS.items():
        if known.setting:
            _set(main, known.setting, main.path(key) if known.setting.endswith("_file") else main.text(key), key)
    for part in (_logins, _tls_to_clients, _pools, _process):
        part(main)
    for setting, value in ALWAYS.items():
        _set(main, setting, value, "")
    put_databases(main, sections["databases"])
    put_users(main, sections["users"])
    put_peers(main, sections["peers"])
    return main.document


def _set(main: MainSection, setting: str, value: object, key: str) -> None:
    main.put((setting,) if setting in Config.fields else ("defaults", setting), value, key)


def _listening(main: MainSection) -> None:
    port = main.read("listen_port", _port)
    hosts = [host.strip("[]") for host in re.split(r"[\s,]+", main.text("listen_addr")) if host]
    if "*" in hosts:
        hosts = ["0.0.0.0", "::"]
    addresses = [
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        for host in dict.fromkeys(sorted(hosts, key=lambda host: host not in ("0.0.0.0", "::")))
    ]
    if directory := socket_directory(main):
        addresses.append(f"{directory}/.s.PGSQL.{port}")
    if not addresses:
        main.refuse("unix_socket_dir", "is empty, and so is listen_addr, so there is nowhere to listen. Set one")
    _set(main, "listen", addresses or port, "listen_addr")
    # PgBouncer reads a number as C does, so only a leading 0 makes it octal.
    mode = main.text("unix_socket_mode")
    if re.fullmatch("[1-9][0-9]*", mode):
        if int(mode) > 0o777:
            main.refuse("unix_socket_mode", f"is read as a decimal number. For octal, write 0{mode[:4]}")
        mode = f"{int(mode) & 0o777:04o}"
    _set(main, "unix_socket_mode", mode, "unix_socket_mode")


def _port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError("not a port. Write a number up to 65535")
    return int(text)


def _logins(main: MainSection) -> None:
    if (method := main.text("auth_type").lower()) in ("pam", "ldap"):
        main.refuse("auth_type", f"{method} is not supported. PostgreSQL can judge passwords that are passed through")
    else:
        method = main.choice("auth_type", AUTH_TYPES)
    if method == "any" and not Path(main.path("auth_file")).is_file():  # Docker images name one but never create it
        _set(main, "auth_file", "", "auth_file")
    if method == "hba":
        if not main.text("auth_hba_file"):
            main.refuse("auth_type", "is hba, but there is no auth_hba_file. Add it")
        _set(main, "hba_syntax", "pgbouncer", "")
        for key in ("auth_hba_file", "auth_ident_file"):
            _set(main, key, main.path(key), key)
    elif method in AUTH_TYPES:
        _set(main, "auth_type", "password" if method == "plain" else method, "auth_type")
    for key in ("auth_user", "auth_query") if main.text("auth_user") else ():
        _set(main, key, main.text(key), key)
    for key in ("admin_users", "stats_users"):
        _set(main, key, main.text(key).replace(",", " ").split(), key)
    if main.text("auth_dbname") == "pgbouncer":
        main.refuse("auth_dbname", 'cannot use the reserved "pgbouncer" database as an auth_dbname. Name another')
    _set(main, "console_logins", (main.text("auth_user") and main.text("auth_dbname")) or "listed", "auth_dbname")


def _tls_to_clients(main: MainSection) -> None:
    mode = main.choice("client_tls_sslmode", SSL_MODES)
    need = "disable" if mode == "disable" else "optional" if mode in ("allow", "prefer") else "required"
    _set(main, "client_tls", need, "client_tls_sslmode")
    main.choice("client_tls_dheparams", ("none", "auto", "legacy"))
    versions, curve = main.protocols("client_tls_protocols"), main.text("client_tls_ecdhcurve")
    if mode == "disable":
        return
    if not main.text("client_tls_cert_file"):
        main.refuse("client_tls_sslmode", "needs a certificate. Add client_tls_cert_file and client_tls_key_file")
    for key in ("client_tls_cert_file", "client_tls_key_file", "client_tls_ca_file"):
        _set(main, key, main.path(key), key)
    _set(main, "client_tls_needs_certificate", mode.startswith("verify"), "client_tls_sslmode")
    _set(main, "client_tls_min_version", versions[0], "client_tls_protocols")
    _set(main, "client_tls_max_version", versions[-1], "client_tls_protocols")
    _set(main, "client_tls_ciphers", main.ciphers("client_tls_ciphers"), "client_tls_ciphers")
    _set(main, "client_tls_curve", "" if curve.lower() == "auto" else curve, "client_tls_ecdhcurve")


def _pools(main: MainSection) -> None:
    delay, ping = main.read("reserve_pool_timeout", read_duration), main.text("server_check_query")
    longest = main.read("max_packet_size", read_size)
    for setting, value, key in [
        ("max_overflow", main.read("reserve_pool_size", read_size) if delay else 0, "reserve_pool_size"),
        ("overflow_delay", delay, "reserve_pool_timeout"),
        ("pool_timeout", main.read("query_wait_timeout", wait_limit), "query_wait_timeout"),
        ("pool_pre_ping", ping != "", "server_check_query"),
        ("pre_ping_query", "" if ping == "<empty>" else ping, "server_check_query"),
        ("max_prepared_statements", main.read("max_prepared_statements", read_size) or 200, "max_prepared_statements"),
        ("allow_simple_queries", not main.read("disable_pqexec", read_switch), "disable_pqexec"),
        ("max_message_size", 0 if longest >= 1 << 30 else longest, "max_packet_size"),
    ]:
        _set(main, setting, value, key)


def _process(main: MainSection) -> None:
    _set(main, "tcp_user_timeout", main.read("tcp_user_timeout", read_size) / 1000, "tcp_user_timeout")
    _set(main, "log_level", "debug" if main.read("verbose", read_size) else "info", "verbose")
    if main.read("syslog", read_switch):
        for key in ("syslog_facility", "syslog_ident"):
            _set(main, key, main.text(key), key)
