"""The SHOW commands for what only pgweir knows."""

import os
import time
from collections.abc import Iterator
from typing import Final, cast

from pgweir.admin import census
from pgweir.admin.console.table import Row, Scene, Table
from pgweir.admin.instance import Instance
from pgweir.catalog.report import action_for, state_of
from pgweir.client.connection import Client
from pgweir.pool.slot import Slot, State
from pgweir.server.connection import ServerConnection

SLOW_WAIT: Final = 0.1
WHO: Final = "database user application_name id:int8 addr port:int4 server_pid:int4"


def _load(scene: Scene) -> Iterator[Row]:
    relay = scene.relay
    for service in relay.cluster.in_use():
        census.book_holds(service)
        pools, settings, tally, now = service.client_pools, service.settings, service.commons.tally, time.monotonic()
        main, waits = service.pools.main, service.pools.waits
        states = {
            "draining": relay.draining,
            "paused": service.paused,
            "disabled": service.key[0] in relay.cluster.switches.disabled,
            "failing": main.pool.last_failure is not None or not service.pools.has_home,
        }
        yield (
            *(service.name, service.user, next((state for state, holds in states.items() if holds), "ok")),
            *(settings.pool_size, settings.max_overflow, main.driver.allowance.server.limit),
            *(service.clients, census.waiting(service)),
            sum(slot.state is State.LENT for pool in pools for slot in pool.slots),
            sum(len(pool.idle) for pool in pools),
            sum(client.session.pin is not None for _, client in census.holders(service)),
            *(census.longest_wait(service, now), now - service.made_at, tally.transactions.count),
            *(tally.query_seconds, tally.held_seconds, tally.loans, waits.count, waits.count_above(SLOW_WAIT)),
            *(waits.seconds, census.timeouts(service), max(pool.most_lent for pool in pools)),
            *(max(max(pool.most_wanted, pool.most_lent) for pool in pools), len(service.pools.at_work())),
        )


def _held(scene: Scene) -> Iterator[tuple[Slot, Client, Row]]:
    """The longest held first."""
    found = [each for service in scene.relay.cluster.in_use() for each in census.holders(service)]
    for slot, client in sorted(found, key=lambda each: each[0].since):
        if census.holder_of(slot) is client:  # the relay runs between rows
            line, pid = client.visit.line, census.backend_pid(cast(ServerConnection, slot.connection))
            who = (client.service.name, client.visit.user, client.session.application, line.number)
            yield slot, client, (*who, *line.ends()[0], pid)


def _holders(scene: Scene) -> Iterator[Row]:
    for slot, client, who in _held(scene):
        now, began = time.monotonic(), client.session.meter.transaction_since
        yield *who, client.describe()[1], now - slot.since, now - began if began else None


def _pins(scene: Scene) -> Iterator[Row]:
    for slot, client, who in _held(scene):
        if client.session.pin is not None and client.custody is not None:
            yield *who, client.session.pin.value, time.monotonic() - max(client.custody.pinned_at, slot.since)


def _waiters(scene: Scene) -> Iterator[Row]:
    for service in scene.relay.cluster.in_use():
        waits: dict[bytes, list[float]] = {}
        for client in census.waiters(service):
            waits.setdefault(client.session.application, []).append(client.since)
        for name, times in waits.items():
            yield service.name, service.user, name, len(times), time.monotonic() - min(times)


def _applications(scene: Scene) -> Iterator[Row]:
    for service in scene.relay.cluster.in_use():
        census.book_holds(service)
        for name, usage in sorted(service.commons.tally.usage.items(), key=lambda each: -each[1].seconds):
            yield service.name, service.user, name, usage.seconds


def _catalog(scene: Scene) -> Iterator[Row]:
    """Of each database's primary, or else of the first host that has been read."""
    services = {service.name: service for service in scene.relay.cluster.in_use()}
    for name, service in services.items():
        caches = [site.catalog for site in (service.pools.main, *service.pools.sites)]
        cache = next((each for each in caches if each.checks or each.failure), caches[0])
        if cache.failure:
            yield name, "any statement", "", "unknown", "check", f"the catalog cannot be read: {cache.failure}"
        elif not cache.catalog.found:
            yield name, "", "", "", "none", "nothing was found" if cache.checks else "the catalog is yet to be read"
        for use, subject, effects, reason, *_ in cache.catalog.found:
            action = action_for(effects, bool(service.settings.custom_settings))
            yield name, use.value, subject, state_of(effects), action, reason


def _worker(scene: Scene) -> Iterator[Row]:
    relay = scene.relay
    yield os.getpid(), relay.count_clients(), sum(len(service.slots) for service in relay.cluster.with_connections())


async def _fleet(instance: Instance) -> list[Row]:
    """Without the leader's answer, only this instance."""
    if (fleet := instance.fleet) is None:
        return []
    member, roll = fleet.member, await fleet.roll()
    stakes = [(server, stake.held, stake.wanted) for server, stake in member.stakes.items()] or [("", 0, 0)]
    rows = roll.rows if roll else [(member.label, "cut off", *stake, member.cap) for stake in stakes]
    return [
        (label, "yes" * (label == member.label) or "no", role, fleet.shown(at), *rest)
        for label, role, at, *rest in rows
    ]


OWN_TABLES: Final = {
    "LOAD": Table(
        """*database *user <state pool_size:int4 max_overflow:int4 ^max_server_connections:int4 +clients:int4
        +waiting:int4 +active:int4 +idle:int4 +pinned:int4 ^longest_wait:float8 ^age:float8 #transactions:int8
        #query_seconds:float8 #held_seconds:float8 #loans:int8 #waits:int8 #slow_waits:int8 #wait_seconds:float8
        #timeouts:int8 +peak_active:int4 +peak_wanted:int4 ^hosts:int4""",
        _load,
        True,
    ),
    "HOLDERS": Table(f"{WHO} state held_seconds:float8 transaction_seconds:float8", _holders, True, "held_seconds"),
    "PINS": Table(f"{WHO} reason pinned_seconds:float8", _pins, True, "pinned_seconds"),
    "WAITERS": Table("*database *user *application_name +clients:int4 ^longest_wait:float8", _waiters, True),
    "APPLICATIONS": Table(
        "*database *user *application_name #held_seconds:float8", _applications, True, "held_seconds"
    ),
    "CATALOG": Table("*database *kind *name state action reason", _catalog, True),
    "WORKERS": Table("pid:int4 clients:int4 server_connections:int4", _worker, True),
    "FLEET": Table(
        "member self role server held:int4 wanted:int4 max_server_connections:int4",
        lambda scene: scene.relay.instance.ask(_fleet),
    ),
}
