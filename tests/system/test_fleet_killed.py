"""A fleet whose instances all die at once, as in a crash loop."""

from support.rig import eventually
from support.sampler import Sampler
from support.wire import query

CAP = 9
SLOTS = CAP - 3  # two control connections and the spare


def test_the_cap_holds_when_every_instance_is_killed_twice(rig):
    """The second generation has the first's user. The third has one that cannot see the second's queries."""
    first, other = f"{rig.name}_first", f"{rig.name}_other"
    for user in (first, other):
        rig.admin.rows(f"create role {user} login password '{rig.postgres.password}'")
    with Sampler(rig) as sampler:
        for generation, user in enumerate((first, first, other)):
            url = rig.url.replace("//postgres:", f"//{user}:")
            fleet = [rig.serve(url, fleet_name="loop", fleet_max_server_connections=CAP, pool_size=8) for _ in range(2)]
            sql = f"select pg_sleep(60), {generation}"
            for client in [proxy.connect(user=user) for proxy in fleet for _ in range(5)]:
                client.send(query(sql))
            eventually(lambda sql=sql: len(rig.backends(f"query = '{sql}'")) >= SLOTS)
            for proxy in fleet:
                proxy.process.kill()
        eventually(lambda: not rig.backends("wait_event = 'PgSleep'"))
    assert sampler.peak <= CAP
