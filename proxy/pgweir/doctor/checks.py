"""Checks of pgweir's settings, on their own and against the limits that PostgreSQL reports."""

import datetime
import math
from collections.abc import Iterator
from typing import Final

from pgweir.config.model import Config
from pgweir.config.sections import Database
from pgweir.credentials.database_auth import DatabaseAuth
from pgweir.doctor.finding import Finding, span
from pgweir.doctor.server_info import Facts
from pgweir.limits.cap import AUTO_MARGIN
from pgweir.net.certificates import expiry

LONG_IN_TRANSACTION: Final = 5.0
EXPIRY_NOTICE: Final = 14 * 86400


def usable_connections(facts: Facts) -> int:
    return int(facts["max_connections"] - facts["reserved"])


def own_settings(config: Config) -> Iterator[Finding]:
    if config.client_tls_cert_file is not None:
        ends = expiry(config.client_tls_cert_file.read_bytes())
        left = (ends - datetime.datetime.now(datetime.UTC)).total_seconds()
        text = f"The certificate for clients {'ran' if left < 0 else 'runs'} out on {ends:%Y-%m-%d}."
        yield Finding("problem" if left < 0 else "warning" if left < EXPIRY_NOTICE else "ok", text)
    elif config.client_tls != "disable" and not all(address.is_local for address in config.listen):
        yield Finding("warning", "Clients on other machines cannot verify pgweir. Set client_tls_cert_file.")
    if not (config.admin_users or config.stats_users):
        yield Finding("note", "Nobody can use the console or `pgweir top`. Set stats_users or admin_users.")


def database_limits(settings: Database, facts: Facts, instances: int) -> Iterator[Finding]:
    max_size = _max_pool_size(settings) * instances
    for key, whose in (("role_limit", "role"), ("database_limit", "database")):
        if facts[key] is not None and 0 <= facts[key] < max_size:
            text = f"The {whose}'s CONNECTION LIMIT is {facts[key]}, and the pool may open {_count(max_size)}."
            yield Finding("warning", f"{text} Lower pool_size or max_overflow.")
    timeout, recycle = facts["idle_session_timeout"], settings.pool_recycle
    if not timeout:
        yield Finding("ok", "The server has no idle_session_timeout to undercut pool_recycle.")
    elif 0 <= recycle < timeout:
        yield Finding("ok", f"pool_recycle ({span(recycle)}) comes before idle_session_timeout ({span(timeout)}).")
    else:
        yield Finding(
            "problem",
            f"The server's idle_session_timeout ({span(timeout)}) undercuts pool_recycle "
            f"({'never' if recycle < 0 else span(recycle)}), so it can end a connection just as a client gets it. "
            f"Set pool_recycle to {span(timeout * 0.8)} or less.",
        )


def fit(config: Config, auths: list[DatabaseAuth], facts: Facts, instances: int) -> Iterator[Finding]:
    """Check that the pools of `auths`, the database entries on one server, fit its max_connections."""
    per_instance = sum(_max_pool_size(auth.settings) for auth in auths) + any(auth.auth_servers for auth in auths)
    per_instance += any(auth.settings.url.is_multi_host for auth in auths)  # the health probe's connection
    cap, free = config.server_cap, usable_connections(facts)
    over = f" over {instances} instances" if instances > 1 else ""
    wanted = f"The pools may open {_count(per_instance * instances)}{over}"
    offered = f"{free} (max_connections {facts['max_connections']}, less {facts['reserved']} reserved)"
    if config.fleet is not None:
        shared = config.fleet.max_server_connections
        fits = "fits" if shared <= free else "does not fit"
        yield Finding(
            "ok" if shared <= free else "problem", f"The fleet's cap of {shared} {fits} the server's {offered}."
        )
        return
    if per_instance * instances <= free:
        yield Finding("ok", f"{wanted}, which fits the server's {offered}.")
    elif cap is not None and cap * instances <= free:
        yield Finding("ok", f"{wanted}, but max_server_connections keeps to {cap * instances}, which fits {offered}.")
    else:
        share = max((free - AUTO_MARGIN) // instances, 1)
        outcome = "Connections will be refused."
        if cap is None and instances == 1:
            outcome = f"pgweir stops at {share}, and so can leave other programs almost none."
        remedy = f"Lower pool_size and max_overflow, or set max_server_connections to {share} or less."
        yield Finding("problem", f"{wanted}, which does not fit the server's {offered}. {outcome} {remedy}")
    if open_ended := [auth.name for auth in auths if _has_more_pools(config, auth)]:
        limit = f"{max(free - AUTO_MARGIN, 1)} (auto)" if cap is None else config.max_server_connections or "0 (no cap)"
        text = f"That counts one pool for {', '.join(open_ended)}, but each user and database gets its own"
        yield Finding("note", f"{text}, up to max_server_connections, which is {limit}.")


def idle_connections(facts: Facts) -> Iterator[Finding]:
    none_idle = "" if facts["idle"] or facts["unreadable"] else ", and none is idle"
    yield Finding("note", f"Connections open now: {facts['connections']}{none_idle}.")
    for group in facts["idle"]:
        application = f'"{group["application_name"]}"' if group["application_name"] else "a client with no name"
        yield Finding(
            "note" if group["state"] == "idle" or group["longest"] < LONG_IN_TRANSACTION else "warning",
            f"{group['count']} {group['state']}, for up to {span(group['longest'])}: {application} as "
            f"{group['usename']} in {group['datname']}, from {group['host'] or 'a Unix socket'}.",
        )
    if facts["unreadable"]:
        text = f"The state of {facts['unreadable']} of them is hidden from this user. pg_read_all_stats would show it."
        yield Finding("note", text)


def _max_pool_size(settings: Database) -> float:
    own = settings.pool_size + settings.max_overflow if settings.pool_size and settings.max_overflow >= 0 else math.inf
    return min(own, settings.max_database_connections or math.inf)


def _count(connections: float) -> str:
    return "any number of connections" if connections == math.inf else f"{connections:.0f} connections"


def _has_more_pools(config: Config, auth: DatabaseAuth) -> bool:
    """Whether the entry can have several pools, since it serves several databases or several server users."""
    others = config.lists_passwords or auth.settings.auth_query or config.auth_hba_file or not auth.url_user
    return not auth.target or bool(others and auth.settings.server_user == "client")
