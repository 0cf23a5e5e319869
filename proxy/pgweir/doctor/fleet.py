"""Checks that the fleet's coordination database is usable, and that the fleet's cap is enough for its members."""

from pgweir.config.model import Config
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.doctor.finding import Finding
from pgweir.fleet.connect import open_control
from pgweir.fleet.control import FAILURES, SPLIT, UnusableServerError
from pgweir.fleet.messages import min_cap, too_small
from pgweir.health.view import UNPROBED_VIEW, RoutingState, Views
from pgweir.net.asyncpg_client import explain


async def examine_fleet(config: Config, loaded: LoadedConfig, instances: int, views: Views) -> list[Finding]:
    url = config.fleet_url
    assert config.fleet is not None and url is not None
    primaries = [each for each in url.addresses if views.get(each.server, UNPROBED_VIEW).routing is RoutingState.WRITES]
    if url.is_multi_host and not primaries:
        return [Finding("problem", "The fleet cannot meet, since there is no primary to write to.")]
    url = url.at(next(iter(primaries), url.address))
    try:
        control = await open_control(config, loaded, url, False)
        try:
            await control.check_server(url)
            members, split = len((await control.members_and_alive([]))[0]), await control.is_split()
        finally:
            control.abort()
    except UnusableServerError as error:
        return [Finding("problem", f"fleet.url: {error}.")]
    except FAILURES as error:
        return [Finding("problem", f"The fleet cannot meet on {url.address}: {explain(error)}.")]
    cap, count = config.fleet.max_server_connections, max(members, instances)
    lowest = min_cap(count, url.address.server in views)
    for_pools = cap - lowest + count
    fits = Finding("ok", f"With {count} instances, {for_pools} of the {cap} connections are left for pools.")
    return [
        Finding("ok", f"It can meet on {url.address}. Members now: {members}."),
        *([Finding("problem", f"The fleet is split: {SPLIT}.")] if split else []),
        fits if cap >= lowest else Finding("problem", f"The fleet's {too_small(cap, count, lowest)}."),
    ]
