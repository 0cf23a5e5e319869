"""Every setting. Validation, the flags, the JSON Schema and the reference in docs/ all come from here."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pgweir.config import values
from pgweir.config.address import DEFAULT_PORT, Address


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True, hide_input_in_errors=True)


class PoolSettings(Section):
    """Settings of one pool."""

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


class Database(PoolSettings):
    """A database that clients can ask for, and its pool."""

    url: values.Url = Field(description="The server. Clients log in to pgweir with this URL's user and password.")


class Config(Section):
    """pgweir's configuration file."""

    listen: values.Addresses = Field(
        default="127.0.0.1:6432",  # type: ignore[arg-type]  # defaults are read like any value
        description="Where clients connect: host:port, a Unix socket directory, or a list of these.",
    )
    metrics: values.TcpAddress = Field(default=None, description="The host:port that serves /metrics, if any.")
    max_server_connections: values.Cap = Field(
        default="auto",
        description="Cap on the connections to each PostgreSQL server, over all pools. "
        "auto: the server's max_connections, less its reserved slots and a margin of 3.",
    )
    log_level: values.Choice[Literal["debug", "info", "warning", "error"]] = Field(
        default="info", description="The least severe kind of line that is logged to standard error."
    )
    defaults: PoolSettings = Field(default_factory=PoolSettings, description="Pool settings for every database.")
    databases: dict[str, Database] = Field(min_length=1, description="The databases, by the name that clients ask for.")

    @model_validator(mode="after")
    def _apply_defaults(self) -> Self:
        for database in self.databases.values():
            for name in self.defaults.model_fields_set - database.model_fields_set:
                setattr(database, name, getattr(self.defaults, name))
        return self

    def listen_addresses(self) -> list[Address]:
        """A Unix socket is named after the first TCP port, as PostgreSQL's is."""
        port = next((address.port for address in self.listen if not address.is_unix and address.port), DEFAULT_PORT)
        return [replace(each, port=port) if each.is_unix and not each.port else each for each in self.listen]
