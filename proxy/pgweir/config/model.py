"""The settings model. Validation, the flags, the JSON Schema and the reference in docs/ all come from it."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Final, Literal, Self

from pydantic import Field, model_validator

from pgweir.config import values
from pgweir.config.address import DEFAULT_PORT, Address
from pgweir.config.sections import Database, PoolSettings, Section, User
from pgweir.config.url import ServerUrl

CONSOLE_NAMES: Final = (b"pgweir", b"pgbouncer")
PASSWORDLESS: Final = ("cert", "peer", "trust", "any")

AuthType = Literal["auto", "scram-sha-256", "md5", "password", "cert", "peer", "trust", "any"]
Transport = Literal["auto", "epoll", "uvloop"]
TlsVersion = Literal["tlsv1.2", "tlsv1.3"]


_NOBODY: Final = User()


class FleetSettings(Section):
    """One cap on the connections of many instances."""

    name: values.RequiredText = Field(description="Instances that have the same name share the cap.")
    max_server_connections: values.PositiveCount = Field(
        description="For each PostgreSQL server, with the control connections. At least 2 x instances + 1."
    )
    url: values.Url | None = Field(
        default=None,
        repr=False,
        description="The database, on a primary, in which they all meet. By default the URL of the only database. "
        "With several hosts, they meet on whichever is the primary.",
    )


class Config(Section):
    """pgweir's configuration file."""

    listen: values.Addresses = Field(
        default="127.0.0.1:6432",  # type: ignore[arg-type]  # defaults are read like any value
        description="Where clients connect: host:port, a Unix socket directory, or a list of these.",
    )
    metrics: values.TcpAddress = Field(
        default=None, description="The host:port that serves /metrics, /healthz and /readyz, if any."
    )
    workers: values.Workers = Field(
        default=1, description="Processes that serve clients. auto: one for each core that pgweir may use."
    )
    transport: values.Choice[Transport] = Field(
        default="auto",
        description="auto: on Linux the native one, with io_submit where the system allows it. "
        "epoll: without io_submit. uvloop: the one that other systems get.",
    )
    max_server_connections: values.Cap = Field(
        default="auto",
        description="Cap on the connections to each PostgreSQL server, over all pools and workers. "
        "auto: the server's max_connections, less its reserved slots and a margin of 3. 0: no cap.",
    )
    log_level: values.Choice[Literal["debug", "info", "warning", "error"]] = Field(
        default="info", description="The least severe kind of line that is logged to standard error."
    )
    log_format: values.Choice[Literal["text", "json"]] = Field(
        default="text", description="Either way, an event is one line."
    )
    log_file: values.File = Field(default=None, description="A file that gets the log too. A reload opens it again.")
    syslog_facility: values.Facility = Field(default=None, description="If given, the log goes to syslog too.")
    syslog_ident: values.Text = Field(default="pgweir", description="The name that syslog shows.")
    log_connections: values.Switch = Field(default=False, description="Log each client's login.")
    log_disconnections: values.Switch = Field(default=False, description="Log each client's end.")
    log_stats: values.Switch = Field(default=False, description="Log the averages once in each stats_period.")
    stats_period: values.PositiveDuration = Field(
        default=60, description="SHOW STATS takes its averages over one to two of these."
    )
    pid_file: values.File = Field(default=None, description="A file that holds pgweir's process id while it runs.")
    run_as: values.Text = Field(default=None, description="The system user to become, once the files have been read.")
    error_style: values.Choice[Literal["postgresql", "pgbouncer"]] = Field(
        default="postgresql", description="Whose SQLSTATEs and words the errors of pgweir's own have."
    )
    console_names: values.UserNames = Field(
        default=["pgweir", "pgbouncer"], description="The databases that lead to the console, unless they are entries."
    )
    console_logins: values.Text = Field(
        default="auto",
        description="Who vouches for the console's users. auto: the first database whose URL names the user, "
        "or else the first. listed: only users and auth_file. Or the name of a database.",
    )
    admin_users: values.UserNames = Field(default=[], description="Users who may run any command in the console.")
    stats_users: values.UserNames = Field(default=[], description="Users who may run its SHOW commands.")
    shutdown_timeout: values.Lifetime = Field(
        default=25, description="Time from SIGTERM until the last clients are ended. 0: at once. -1: never."
    )
    shutdown_delay: values.Duration = Field(
        default=0, description="The first part of that time, in which new clients are still accepted."
    )
    shutdown_closes_ports: values.Switch = Field(
        default=False, description="Then close the TCP ports for a successor, though cancels come that way too."
    )
    auth_type: values.Choice[AuthType] = Field(
        default="auto",
        description="How every client logs in, where there is no auth_hba_file. "
        "auto: by SCRAM-SHA-256, by MD5 if the secret is an MD5 one, or by password if it is passed through. "
        "any: every name is let in where server_user is url, and may read in the console.",
    )
    known_users_only: values.Switch = Field(
        default=False, description="trust, peer and cert let in only users whom a list or auth_query knows."
    )
    auth_file: values.File = Field(
        default=None, description="A user list in PgBouncer's format. It is read again when it changes."
    )
    auth_hba_file: values.File = Field(default=None, description="Rules in the format of pg_hba.conf.")
    hba_syntax: values.Choice[Literal["postgresql", "pgbouncer"]] = Field(
        default="postgresql", description="pgbouncer: refuse rules and maps that would never match in PgBouncer."
    )
    auth_ident_file: values.File = Field(default=None, description="Their maps, in the format of pg_ident.conf.")
    server_tls_directory: values.File = Field(
        default=Path("~/.postgresql"),
        description="Where the TLS files that a URL does not name are looked for, under libpq's names. Empty: nowhere.",
    )
    client_tls: values.Choice[Literal["disable", "optional", "required"]] = Field(
        default="optional", description="TLS for clients that come over TCP."
    )
    client_tls_cert_file: values.File = Field(
        default=None, description="pgweir's certificate and its chain, in PEM. It is read again when it changes."
    )
    client_tls_key_file: values.File = Field(
        default=None, description="Its private key, unless that is in the same file."
    )
    client_tls_ca_file: values.File = Field(
        default=None, description="The authorities that sign clients' certificates."
    )
    client_tls_needs_certificate: values.Switch = Field(
        default=False, description="Refuse TLS to a client that has no certificate from them."
    )
    client_tls_min_version: values.Choice[TlsVersion] = Field(default="tlsv1.2", description="The oldest allowed.")
    client_tls_max_version: values.Choice[TlsVersion] = Field(default="tlsv1.3", description="The newest allowed.")
    client_tls_ciphers: values.Ciphers = Field(default=None, description="For TLS 1.2, in OpenSSL's syntax.")
    client_tls_curve: values.Curve = Field(default=None, description="The one curve for key exchange.")
    max_client_connections: values.PositiveCount = Field(
        default=10_000, description="Client connections in all. One more gets FATAL 53300."
    )
    max_user_clients: values.Count = Field(
        default=0, description="Client connections of each user. 0: no limit of its own."
    )
    max_user_connections: values.Count = Field(
        default=0, description="Server connections of each user, over all databases. 0: no limit."
    )
    max_pending_logins: values.PositiveCount = Field(
        default=10_000, description="Connections that have yet to authenticate. One more ends the oldest of them."
    )
    login_timeout: values.Duration = Field(default=60, description="Time allowed to authenticate. 0: no limit.")
    max_failed_logins: values.Count = Field(
        default=600, description="Failed logins a minute from one address, past which it is refused. 0: no limit."
    )
    max_pools: values.PositiveCount = Field(default=1000, description="Pools, each of one database and one user.")
    unused_pool_timeout: values.Duration = Field(
        default=300,
        description="A pool that was made on demand is closed after this long with no client. 0: never.",
    )
    tcp_user_timeout: values.Duration = Field(
        default=120,
        description="A client or server that acknowledges nothing for this long is given up. 0: the system's limit.",
    )
    tcp_keepalive: values.Switch = Field(default=True, description="Probe idle clients and servers.")
    tcp_keepidle: values.KeepaliveTime = Field(
        default=60, description="Seconds until the first probe. 0: the system's."
    )
    tcp_keepintvl: values.KeepaliveTime = Field(default=10, description="Seconds between probes. 0: the system's.")
    tcp_keepcnt: values.KeepaliveCount = Field(default=6, description="Probes that may fail. 0: the system's.")
    tcp_socket_buffer: values.Size = Field(default=0, description="Bytes of each kernel buffer. 0: the system's.")
    listen_backlog: values.PositiveCount = Field(default=4096, description="Connections that may wait to be accepted.")
    so_reuseport: values.Switch = Field(default=False, description="Let other processes listen on the same TCP ports.")
    unix_socket_mode: values.Mode = Field(default="0777", description="The Unix socket's permissions, in octal.")
    unix_socket_group: values.Text = Field(default=None, description="The Unix socket's group.")
    fleet: FleetSettings | None = Field(default=None, description="Share a cap with other instances.")
    defaults: PoolSettings = Field(default_factory=PoolSettings, description="Settings for every database.")
    databases: dict[str, Database] = Field(
        description='The databases, by the name that clients ask for. "*" serves any other name.'
    )
    users: dict[str, User] = Field(default_factory=dict, description="Users, by name.")

    @model_validator(mode="after")
    def _apply_defaults(self) -> Self:
        for database in self.databases.values():
            for name in self.defaults.model_fields_set - database.model_fields_set:
                setattr(database, name, getattr(self.defaults, name))
        return self

    @property
    def lists_passwords(self) -> bool:
        return self.auth_file is not None or any(user.has_password for user in self.users.values())

    @property
    def server_cap(self) -> int | None:
        """None if the server is to be asked."""
        return None if self.max_server_connections == "auto" else self.max_server_connections or values.LARGEST

    @cached_property
    def probed_servers(self) -> set[Address]:
        return {server for each in self.databases.values() if each.url.is_multi_host for server in each.url.servers}

    @property
    def meeting_place(self) -> ServerUrl | None:
        """Of its fleet."""
        urls = [database.url for database in self.databases.values()]
        return None if self.fleet is None else self.fleet.url or (urls[0] if len(urls) == 1 else None)

    @property
    def console_databases(self) -> list[bytes]:
        return [values.as_name(name) for name in self.console_names if name not in self.databases]

    def limit_of(self, user: bytes, key: Literal["max_user_clients", "max_user_connections"]) -> int:
        own: int | None = getattr(self.user_named(user), key)
        return getattr(self, key) if own is None else own

    def user_named(self, name: bytes) -> User:
        return self._users_by_name.get(name, _NOBODY)

    @cached_property
    def _users_by_name(self) -> dict[bytes, User]:
        return {values.as_name(name): user for name, user in self.users.items()}

    def passes_through(self, database: Database) -> bool:
        if database.password_passthrough != "auto":
            return database.password_passthrough
        own_means = self.lists_passwords or database.has_password or database.auth_query is not None
        return not own_means and database.server_user == "client" and self.auth_type not in PASSWORDLESS

    def asks_server(self, database: Database) -> bool:
        """Whether logins need a server connection of their own."""
        return database.auth_query is not None or self.passes_through(database)

    def listen_addresses(self) -> list[Address]:
        """A Unix socket is named after the first TCP port, as PostgreSQL's is."""
        port = next((address.port for address in self.listen if not address.is_unix and address.port), DEFAULT_PORT)
        return [replace(each, port=port) if each.is_unix and not each.port else each for each in self.listen]
