"""Every setting. Validation, the flags, the JSON Schema and the reference in docs/ all come from here."""

from dataclasses import replace
from typing import Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pgweir.config import values
from pgweir.config.address import DEFAULT_PORT, Address

ANY_DATABASE: Final = "*"
CONSOLE_NAMES: Final = (b"pgweir", b"pgbouncer")
PASSWORDLESS: Final = ("cert", "peer", "trust")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True, hide_input_in_errors=True)

    def shown(self, key: str) -> str:
        """A setting as it could be written, unless it may hold a secret."""
        value = getattr(self, key)
        return values.as_text(value) if type(self).model_fields[key].repr or value is None else "(set)"


class PoolSettings(Section):
    """Settings of one database, and of each of its pools."""

    pool_size: values.Count = Field(
        default=5, description="Connections kept open; they are opened on demand. 0: no limit of the pool's own."
    )
    max_overflow: values.CountOrUnlimited = Field(
        default=10,
        description="Connections opened beyond pool_size when none is free, and closed after 5 s unused. "
        "-1: no limit of the pool's own. Connections that are opening or closing count.",
    )
    pool_recycle: values.Lifetime = Field(
        default=3600,
        description="Greatest age of a connection, shortened for each by a random 0-20%. "
        "Idle connections go when due, busy ones on return. -1: never.",
    )
    pool_timeout: values.Duration = Field(
        default=30,
        description="Longest wait for a connection, first come first served. The client then gets ERROR 53300 "
        "and stays connected. 0: fail at once unless a connection is free or can be opened.",
    )
    pool_pre_ping: values.Switch = Field(
        default=True,
        description="Ping a connection that has been idle for over 1 s before lending it. "
        "A failure retires every older connection, and the client gets a good one.",
    )
    pool_mode: values.Choice[Literal["transaction", "session"]] = Field(
        default="transaction",
        description="transaction: a client holds a connection for one transaction. "
        "session: from its first request until it leaves, and the connection is then reset.",
    )
    max_prepared_statements: values.PositiveCount = Field(
        default=500,
        description="Prepared statements kept on each server connection. "
        "The least recently used is closed, and prepared again when it is needed.",
    )
    max_pins: values.CountOrUnlimited = Field(
        default=-1,
        description="Connections that clients may pin at once. A statement that would pin one more "
        "gets ERROR 53400 and does not run. -1: no limit.",
    )
    suspect_functions: values.Names = Field(
        default=[],
        description="Functions and procedures that change session state. "
        "After a transaction that names one, the server is asked what changed.",
    )
    strict_state: values.Switch = Field(
        default=False, description="Ask the server what changed after every transaction. This covers triggers too."
    )
    custom_settings: values.Names = Field(
        default=[],
        description="Custom settings, such as app.tenant, that those functions or triggers set. "
        "PostgreSQL cannot list them, so only these are carried.",
    )
    client_idle_timeout: values.Duration = Field(
        default=0, description="End a client that has been idle this long outside a transaction. 0: never."
    )
    idle_transaction_timeout: values.Duration = Field(
        default=0, description="End a client that has been idle this long inside a transaction. 0: never."
    )
    transaction_timeout: values.Duration = Field(
        default=0, description="End a client whose transaction has had a connection for this long. 0: never."
    )
    query_timeout: values.Duration = Field(
        default=0, description="End a client whose request has run this long, and cancel the request. 0: never."
    )
    max_database_clients: values.Count = Field(
        default=0, description="Client connections to this database. 0: no limit of its own."
    )
    max_application_names: values.Count = Field(
        default=50,
        description="Values of application_name for which each pool counts the time held. "
        "Further ones count as (other), until a name has been unused for an hour.",
    )
    server_user: values.Choice[Literal["client", "url"]] = Field(
        default="client",
        description="Who pgweir logs in to the server as. client: each client's own user, with a pool for each. "
        "url: the URL's user, for every client.",
    )
    password_file: values.File = Field(
        default=None, description="A file with the password of the URL's user. It is read again when it changes."
    )
    password_command: values.Text = Field(
        default=None, repr=False, description="A shell command that prints the password of the URL's user."
    )
    password_command_ttl: values.Duration = Field(
        default=300, description="How long that password is used before the command is run again."
    )
    auth_query: values.Text = Field(
        default=None,
        description="A query that the URL's user runs to look up other users. "
        "$1 is the name, and the second column of the result is the secret.",
    )
    auth_database: values.Text = Field(
        default=None,
        description='Where auth_query runs. By default the URL\'s database, or postgres for a "*" that names none.',
    )
    auth_cache_ttl: values.Duration = Field(
        default=5,
        description="How long a result of auth_query, or a password that PostgreSQL accepted, is relied on. "
        "A changed or revoked password stops working within this time.",
    )
    password_passthrough: values.SwitchOrAuto = Field(
        default="auto",
        description="Ask each client for its password, and let PostgreSQL judge it. "
        "auto: if no password, user list or auth_query is configured.",
    )
    allow_server_trust: values.Switch = Field(
        default=False, description="Pass passwords through even to a server that lets the user in without one."
    )


class Database(PoolSettings):
    """A database that clients can ask for."""

    url: values.Url = Field(description="The server. Clients may log in to pgweir with this URL's user and password.")

    @property
    def has_password(self) -> bool:
        return bool(self.url.password or self.password_file or self.password_command)

    def target(self, name: str) -> bytes:
        """The server's name for the entry `name`. Empty: whichever the client asks for."""
        if name == ANY_DATABASE:
            return b"" if self.url.database == ANY_DATABASE.encode() else self.url.database
        return self.url.database or self.url.user or values.as_name(name)


class User(Section):
    """A user who may log in to any database."""

    password: values.StoredSecret = Field(default=None, description="A password, or an MD5 or SCRAM secret.")
    password_file: values.File = Field(
        default=None, description="A file that holds one of those. It is read again when it changes."
    )
    password_command: values.Text = Field(default=None, repr=False, description="A shell command that prints one.")
    password_command_ttl: values.Duration = Field(
        default=300, description="How long its output is used before the command is run again."
    )
    max_user_clients: values.Count = Field(
        default=0, description="In place of the top-level setting, where it is given."
    )

    @property
    def has_password(self) -> bool:
        return bool(self.password or self.password_file or self.password_command)


class Config(Section):
    """pgweir's configuration file."""

    listen: values.Addresses = Field(
        default="127.0.0.1:6432",  # type: ignore[arg-type]  # defaults are read like any value
        description="Where clients connect: host:port, a Unix socket directory, or a list of these.",
    )
    metrics: values.TcpAddress = Field(
        default=None, description="The host:port that serves /metrics, /healthz and /readyz, if any."
    )
    max_server_connections: values.Cap = Field(
        default="auto",
        description="Cap on the connections to each PostgreSQL server, over all pools. "
        "auto: the server's max_connections, less its reserved slots and a margin of 3.",
    )
    log_level: values.Choice[Literal["debug", "info", "warning", "error"]] = Field(
        default="info", description="The least severe kind of line that is logged to standard error."
    )
    log_format: values.Choice[Literal["text", "json"]] = Field(
        default="text", description="Either way, an event is one line."
    )
    admin_users: values.UserNames = Field(default=[], description="Users who may run any command in the console.")
    stats_users: values.UserNames = Field(default=[], description="Users who may run its SHOW commands.")
    shutdown_timeout: values.Duration = Field(
        default=25, description="Time from SIGTERM until the last clients are ended. 0: they are ended at once."
    )
    shutdown_delay: values.Duration = Field(
        default=0, description="The first part of that time, in which new clients are still accepted."
    )
    auth_type: values.Choice[Literal["auto", "scram-sha-256", "md5", "password", "cert", "peer", "trust"]] = Field(
        default="auto",
        description="How every client logs in, where there is no auth_hba_file. "
        "auto: by SCRAM-SHA-256, by MD5 if the secret is an MD5 one, or by password if it is passed through.",
    )
    auth_file: values.File = Field(
        default=None, description="A user list in PgBouncer's format. It is read again when it changes."
    )
    auth_hba_file: values.File = Field(default=None, description="Rules in the format of pg_hba.conf.")
    auth_ident_file: values.File = Field(default=None, description="Their maps, in the format of pg_ident.conf.")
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
    max_client_connections: values.PositiveCount = Field(
        default=10_000, description="Client connections in all. One more gets FATAL 53300."
    )
    max_user_clients: values.Count = Field(
        default=0, description="Client connections of each user. 0: no limit of its own."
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
    defaults: PoolSettings = Field(default_factory=PoolSettings, description="Settings for every database.")
    databases: dict[str, Database] = Field(
        min_length=1, description='The databases, by the name that clients ask for. "*" serves any other name.'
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
