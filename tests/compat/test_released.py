"""What worked with the released version still works: all that it offered, its config files, and a rolling upgrade."""

import json
import socket

import pytest
import yaml
from offered import CURRENT, RELEASED_JSON, ReleaseUnavailableError, offered, runs_release, unpack_release
from test_fleet import held, load

from pgweir.demo.postgres import Postgres
from support.command import pgweir
from support.rig import eventually
from support.sampler import Sampler
from support.socket_directories import directory_of, entry

RELEASED = json.loads(RELEASED_JSON.read_text())
CAP = 9


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return unpack_release(tmp_path_factory.mktemp("release"))
    except ReleaseUnavailableError as error:
        pytest.skip(f"the released version's source is not available: {error}")


@pytest.fixture(scope="module")
def current():
    return offered(CURRENT)


def items(section):
    """A section of released.json is a list, or a list for each of several names."""
    if isinstance(section, list):
        return set(section)
    return {*section, *(f"{name}: {each}" for name, listed in section.items() for each in listed)}


@pytest.mark.parametrize("section", RELEASED)
def test_all_that_was_released_is_still_offered(current, section):
    assert RELEASED[section]
    assert sorted(items(RELEASED[section]) - items(current[section])) == []


def test_the_released_columns_keep_their_order(current):
    for table, columns in RELEASED["console tables"].items():
        assert [each for each in current["console tables"][table] if each in columns] == columns, table


def test_the_released_config_file_is_valid(release):
    path = release.root / "config/pgweir.yaml"
    done = pgweir("check", "--config", str(path), APP_PASSWORD="hunter2", REPORTS_PASSWORD="hunter2")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["sidecar", "shared"])
def test_the_settings_in_the_released_kubernetes_files_are_valid(release, name):
    deployment = next(yaml.safe_load_all((release.root / f"config/kubernetes/{name}.yaml").read_text()))
    pod = deployment["spec"]["template"]["spec"]
    container = pod.get("initContainers", pod["containers"])[0]
    variables = {each["name"]: each.get("value", "postgresql://app:hunter2@127.0.0.1/app") for each in container["env"]}
    done = pgweir("check", "--all", **variables)
    assert done.returncode == 0, done.stderr
    assert f"pool_size: {variables['PGWEIR_POOL_SIZE']}\n" in done.stdout


def join(rig, build):
    flags = ["--fleet-name", "shop", "--fleet-max-server-connections", str(CAP), "--admin-users", "postgres"]
    proxy = rig.start(rig.url, *flags, "--pool-size", "20", environment=build.variables)
    assert runs_release(proxy) == (build is not CURRENT)
    eventually(lambda: proxy.metric("pgweir_fleet_connected"))
    return proxy


def wait_for_roles(leader, *members):
    """Until each instance lists all of them, and no other."""
    roles = {leader: "leader"} | dict.fromkeys(members, "member")
    expected = {f"{socket.gethostname()}:{proxy.process.pid}": role for proxy, role in roles.items()}
    for console in [proxy.console() for proxy in roles]:
        eventually(lambda at=console: {row["member"]: row["role"] for row in at.table("show fleet")} == expected)


def share_the_cap(rig, sampler, *proxies):
    """Each wants more than the cap. Of that, two are control connections and one is kept for a newcomer."""
    loads = [load(rig, proxy) for proxy in proxies]
    eventually(lambda: [held(proxy) for proxy in proxies] == [3, 3] and sampler.latest == CAP - 1)
    for proxy in proxies:
        goal = proxy.metric("pgweir_transactions_total") + 100
        eventually(lambda proxy=proxy, goal=goal: proxy.metric("pgweir_transactions_total") > goal)
    for pgbench in loads:
        assert pgbench.poll() is None
        pgbench.kill()
        assert "error" not in pgbench.communicate()[0]


@pytest.mark.parametrize("first_leader", ["released", "current"])
def test_a_fleet_of_both_versions_keeps_to_one_cap(rig, release, first_leader):
    first_build, second_build = (release, CURRENT) if first_leader == "released" else (CURRENT, release)
    with Sampler(rig) as sampler:
        first, second = join(rig, first_build), join(rig, second_build)
        wait_for_roles(first, second)
        share_the_cap(rig, sampler, first, second)

        first.stop()
        wait_for_roles(second)
        restarted = join(rig, first_build)
        wait_for_roles(second, restarted)
        share_the_cap(rig, sampler, second, restarted)
    assert sampler.peak <= CAP
    assert not any("not one of pgweir's" in proxy.log for proxy in (first, second, restarted))


def test_both_versions_count_socket_directories_alike(rig, release):
    """The busy server is behind one of two directories on a port, and the fleet coordinates behind the other."""
    with Postgres(rig.postgres.password) as home, Sampler(rig) as sampler:
        urls = {
            "home": entry(rig, directory_of(rig, home, "home"), "postgres")["url"],
            rig.name: entry(rig, rig.postgres.directory)["url"],
        }
        settings = {
            "databases": {name: {"url": url, "pool_size": 20} for name, url in urls.items()},
            "fleet": {"name": "shop", "max_server_connections": CAP, "url": urls["home"]},
        }
        proxies = [rig.configure(build.variables, **settings) for build in (release, CURRENT)]
        assert [runs_release(proxy) for proxy in proxies] == [True, False]
        for proxy in proxies:
            load(rig, proxy)
        eventually(lambda: all(proxy.metric("pgweir_transactions_total") > 1000 for proxy in proxies))
        for proxy in proxies:
            proxy.process.kill()
    assert 2 < sampler.peak <= CAP
