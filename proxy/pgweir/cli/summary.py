"""The summary of the settings that `pgweir check` prints, without secrets."""

from collections.abc import Iterable, Iterator

from pgweir.config.fields import Section
from pgweir.config.load import TOP_LEVEL
from pgweir.config.model import Config
from pgweir.config.sections import ApplicationSettings, PoolSettings, User


def summary(config: Config, defaults: Config | None) -> Iterator[str]:
    """A setting is left out if it has the value that it has in `defaults`."""
    yield f"listen: {', '.join(map(str, config.listen_addresses()))}"
    yield f"metrics: {config.metrics or 'off'}"
    yield from _settings(config, defaults, [key for key in TOP_LEVEL if key not in ("listen", "metrics")], "")
    if config.fleet is not None and (url := config.fleet_url) is not None:
        fleet = config.fleet
        yield f"fleet {fleet.name}: {fleet.max_server_connections} connections, meeting on {url.host_list}"
    if config.users:
        yield f"users: {', '.join(config.users)}"
    for name, listed in config.users.items():
        if limits := list(_settings(listed, None, [key for key in User.fields if not key.startswith("password")], "")):
            yield f"  {name}: {', '.join(limits)}"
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
        yield from _settings(database, defaults and defaults.defaults, PoolSettings.fields, "  ")
    for name, peer in config.peers.items():
        yield f"peer {name}: {peer.address}"
    for name, entry in config.applications.items():
        yield f"application {name}"
        yield from _settings(entry, defaults and ApplicationSettings(), ApplicationSettings.fields, "  ")


def _settings(section: Section, defaults: Section | None, keys: Iterable[str], indent: str) -> Iterator[str]:
    for key in keys:
        shown = section.shown(key)
        if shown != ("" if defaults is None else defaults.shown(key)):
            yield f"{indent}{key}: {shown or '(none)'}"
