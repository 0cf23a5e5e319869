"""The settings that each database and each user has."""

from typing import Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from pgweir.config import values
from pgweir.config.address import Address

ANY_DATABASE: Final = "*"
OF_ITS_POOLS: Final = "For the pools that log in to the server as this user."

PoolMode = Literal["transaction", "session", "statement"]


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
    min_pool_size: values.Count = Field(
        default=0,
        description="Connections opened ahead of demand, up to pool_size, while the pool has a client "
        "or server_user is url.",
    )
    overflow_delay: values.Duration = Field(
        default=0, description="How long a client waits before a connection beyond pool_size is opened for it."
    )
    server_idle_timeout: values.Duration = Field(
        default=0, description="Close a connection that has been unused this long, down to min_pool_size. 0: never."
    )
    pool_recycle: values.Lifetime = Field(
        default=3600,
        description="Greatest age of a connection, shortened for each by a random 0-20%. "
        "Idle connections go when due, busy ones on return. -1: never.",
    )
    pool_timeout: values.Lifetime = Field(
        default=30,
        description="Longest wait for a connection, first come first served. The client then gets ERROR 53300 "
        "and stays connected. 0: fail at once unless a connection is free or can be opened. -1: no limit.",
    )
    pool_timeout_ends_client: values.Switch = Field(
        default=False, description="End the client at pool_timeout, or at query_timeout if that is shorter."
    )
    wait_notice_after: values.Duration = Field(
        default=0, description="Send a notice to a client that has waited this long. 0: never."
    )
    pool_pre_ping: values.Switch = Field(
        default=True,
        description="Ping a connection that has been idle for over pre_ping_delay before lending it. "
        "A failure retires every older connection, and the client gets a good one.",
    )
    pre_ping_delay: values.Duration = Field(default=1, description="Idle time after which a connection is pinged.")
    pre_ping_query: values.Text = Field(default=None, description="The ping, in place of an empty query.")
    connect_query: values.Text = Field(
        default=None,
        description="Run on each new connection; a failure is only logged. What it sets is every client's default. "
        "A custom setting whose name it computes must be in custom_settings.",
    )
    server_round_robin: values.Switch = Field(
        default=False, description="Lend the connection that has been idle longest, instead of the latest."
    )
    load_balance_hosts: values.Choice[Literal["round-robin", "disable"]] = Field(
        default="round-robin",
        description="With more_hosts. round-robin: each connection goes to the next. disable: only after a failure.",
    )
    read_routing: values.Choice[Literal["none", "read_only", "selects"]] = Field(
        default="none",
        description="What goes to a standby, where the URL has several hosts. read_only: transactions that are "
        "declared read-only. selects: also single SELECTs outside a transaction.",
    )
    standby_only: values.Switch = Field(
        default=False, description="Serve everything from standbys, and never fall back."
    )
    max_replica_delay: values.Duration = Field(
        default=10, description="A standby that is further behind gets no reads. 0: no limit."
    )
    read_your_writes: values.Scope = Field(
        default="client",
        description="client: a client reads only from a standby that has its writes. "
        "pool: that has the writes of all the pool's clients. off: from any.",
    )
    safe_functions: values.Names = Field(
        default=[],
        description="Functions that only read, beside the built-in ones. A SELECT that calls them is routed, "
        "and code in them that pgweir cannot read is taken to leave no session state.",
    )
    probe_interval: values.Interval = Field(
        default=0.25, description="How often each of several hosts is asked for its role and position."
    )
    probe_timeout: values.Interval = Field(default=2, description="A host that does not answer in this time is down.")
    pool_mode: values.Choice[PoolMode] = Field(
        default="transaction",
        description="transaction: a client holds a connection for one transaction. "
        "session: from its first request until it leaves, and the connection is then reset. "
        "statement: as transaction, but a client that leaves a transaction open is ended.",
    )
    server_reset_query: values.Text = Field(
        default="DISCARD ALL",
        description="That reset. Settings are cleared anyway; whatever else it leaves goes to the next client.",
    )
    server_reset_query_always: values.Switch = Field(
        default=False, description="Run it in the other modes too, whenever a connection is given back."
    )
    server_fast_close: values.Switch = Field(
        default=False,
        description="After RECONNECT or a changed URL, end a client that keeps an old connection "
        "as soon as it is between transactions.",
    )
    application_name_add_host: values.Switch = Field(
        default=False, description="Add the client's address and port to the application_name that it starts with."
    )
    allow_simple_queries: values.Switch = Field(
        default=True, description="If false, a client that does not keep to the extended protocol is ended."
    )
    max_message_size: values.Size = Field(
        default=0, description="End a client at a request or a row of more bytes than this. 0: PostgreSQL's 1 GiB."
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
        description="Functions and procedures that change session state in a way that the catalog does not show. "
        "After a transaction that reaches one, the server is asked what changed.",
    )
    strict_state: values.Switch = Field(
        default=False, description="Ask the server what changed after every transaction, whatever the catalog shows."
    )
    custom_settings: values.Names = Field(
        default=[],
        description="Custom settings, such as app.tenant, that stored code sets by a name that it computes. "
        "Without this list such code pins its client. With it, a computed name that is not listed is lost.",
    )
    carry_sequences: values.SwitchOrAuto = Field(
        default="auto",
        description="Keep each client's currval and lastval from one transaction to the next, at a round trip after "
        "each transaction that writes. auto: from the pool's first call of either.",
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
    max_database_connections: values.Count = Field(
        default=0, description="Server connections of this database, over all of its users' pools. 0: no limit."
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
    url_admits_clients: values.Switch = Field(
        default=True, description="Whether clients may log in to pgweir with the password of the URL's user."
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
    auth_user: values.Text = Field(default=None, description="A listed user who runs auth_query in place of the URL's.")
    auth_database: values.Text = Field(
        default=None,
        description='Where auth_query runs. By default the URL\'s database, or postgres for a "*" that names none. '
        '"*": whichever the client asks for, whose owner can then answer as they like.',
    )
    auth_entry: values.Text = Field(
        default=None, description="Run auth_query on the server and in the database that this name leads to."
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

    @property
    def waits_for_query_timeout(self) -> bool:
        """Whether that, and not pool_timeout, is what ends a wait."""
        return (
            self.pool_timeout_ends_client
            and self.query_timeout > 0
            and not 0 <= self.pool_timeout <= self.query_timeout
        )


class HostSettings(Section):
    """One of the hosts in a database's URL."""

    name: values.Text = Field(default=None, description="What the console, the log and the metrics call it.")
    weight: values.Weight = Field(default=1, description="Its share of the reads, while it is a standby. 0: none.")


class Database(PoolSettings):
    """A database that clients can ask for."""

    url: values.Url = Field(
        description="The server, or a primary and its standbys. Clients may log in with its user and password."
    )
    hosts: dict[str, HostSettings] = Field(
        default_factory=dict, description="Names and weights, by the URL's host or host:port."
    )
    probe_user: values.Text = Field(default=None, description="Who the probes log in as, in place of the URL's user.")
    probe_password: values.StoredSecret = Field(
        default=None, repr=False, description="That user's password, unless users or auth_file has it."
    )
    more_hosts: values.Hosts = Field(
        default=[], description="Hosts that serve the same data as the URL's, on its port. They share its cap."
    )

    @property
    def has_password(self) -> bool:
        return bool(self.url.password or self.password_file or self.password_command)

    @property
    def routes_reads(self) -> bool:
        """Whether each transaction's host has to be chosen by what it does."""
        return self.url.is_multi_host and self.read_routing != "none" and not self.standby_only

    def host(self, address: Address) -> HostSettings:
        return next((each for key, each in self.hosts.items() if address.is_spelt(key)), HostSettings())

    def host_name(self, address: Address) -> str:
        return self.host(address).name or str(address)

    def target(self, name: str) -> bytes:
        """The server's name for the entry `name`. Empty: whichever the client asks for."""
        if name == ANY_DATABASE:
            return b"" if self.url.database == ANY_DATABASE.encode() else self.url.database
        return self.url.database or self.url.user or values.as_name(name)


class User(Section):
    """A user who may log in to any database. Each limit that is given here beats the database's and the top level's."""

    password: values.StoredSecret = Field(default=None, description="A password, or an MD5 or SCRAM secret.")
    password_file: values.File = Field(
        default=None, description="A file that holds one of those. It is read again when it changes."
    )
    password_command: values.Text = Field(default=None, repr=False, description="A shell command that prints one.")
    password_command_ttl: values.Duration = Field(
        default=300, description="How long its output is used before the command is run again."
    )
    max_user_clients: values.Count | None = Field(default=None, description="Its client connections.")
    max_user_connections: values.Count | None = Field(default=None, description="Its server connections.")
    pool_size: values.Count | None = Field(default=None, description=OF_ITS_POOLS)
    max_overflow: values.CountOrUnlimited | None = Field(default=None, description=OF_ITS_POOLS)
    pool_mode: values.Choice[PoolMode] | None = Field(default=None, description=OF_ITS_POOLS)
    pool_timeout: values.Lifetime | None = Field(default=None, description=OF_ITS_POOLS)
    client_idle_timeout: values.Duration | None = Field(default=None, description="For its clients.")
    idle_transaction_timeout: values.Duration | None = Field(default=None, description=OF_ITS_POOLS)
    transaction_timeout: values.Duration | None = Field(default=None, description=OF_ITS_POOLS)
    query_timeout: values.Duration | None = Field(default=None, description=OF_ITS_POOLS)

    def applied_to(self, database: Database) -> Database:
        own = {key: value for key, value in self if value is not None and key in PoolSettings.model_fields}
        own = {key: value for key, value in own.items() if not key.startswith("password")}
        return database.model_copy(update=own) if own else database

    @property
    def has_password(self) -> bool:
        return bool(self.password or self.password_file or self.password_command)
