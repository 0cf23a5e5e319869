"""The summary of the settings that `pgweir check` prints, without secrets."""

from collections.abc import Iterable, Iterator

from pgweir.config.fields import Section
from pgweir.config.load import TOP_LEVEL
from pgweir.config.model import Config
from pgweir.config.sections import PoolSettings


def summary(config: Config) -> Iterator[str]:
    yield f"listen: {', '.join(map(str, config.listen_addresses()))}"
    yield f"metrics: {config.metrics or 'off'}"
    yield from _settings(config, [key for key in TOP_LEVEL if key not in ("listen", "metrics")], "")
    if config.fleet is not None and (url := config.fleet_url) is not None:
        fleet = config.fleet
        yield f"fleet {fleet.name}: {fleet.max_server_connections} connections, meeting on {url.host_list}"
    if config.users:
        yield f"users: {', '.join(config.users)}"
    for name, database in config.databases.items():
        url = database.url
        target = database.target(name).decode(errors="replace") or "any database"
        user = url.user.decode(errors="replace")
        others = config.lists_passwords or database.auth_query or config.auth_hba_file or not user
        who = "each client's user" if others and database.server_user == "client" else user
        passthrough = ", with passwords passed through" if config.passes_through(database) else ""
        yield f"database {name}: {target} on {url.host_list} as {who}{passthrough} (sslmode={url.tls.mode})"
        for address in url.addresses if url.is_multi_host else ():
            yield f"  host {database.host_name(address)}: weight {database.host(address).weight:g}"
        yield from _settings(database, PoolSettings.fields, "  ")


def _settings(section: Section, keys: Iterable[str], indent: str) -> Iterator[str]:
    for key in keys:
        if shown := section.shown(key):
            yield f"{indent}{key}: {shown}"
