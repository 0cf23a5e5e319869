"""Benchmarks read routing, against a single host and against Pgpool-II."""

import contextlib

from measure import Route, in_turns, print_ratios, print_table
from pgpool import Pgpool, find_pgpool, pgpool_version
from workloads import Workload

from pgweir.demo.postgres import Postgres
from pgweir.demo.process import Pgweir

POOL = ("--pool-size", "10", "--max-overflow", "0", "--metrics", "0")


def cost_of_routing(primary: Postgres, workloads: list[Workload], rounds: int, seconds: float) -> None:
    program = find_pgpool()
    print(f"\nreplicas: a primary and two standbys, and {pgpool_version(program) if program else 'no Pgpool-II'}")
    if program is None:
        print("To compare with it, run: sudo apt-get install pgpool2")
    with contextlib.ExitStack() as stack:
        servers = [primary, *(stack.enter_context(primary.standby()) for _ in range(2))]
        hosts_url = primary.url().replace(f"127.0.0.1:{primary.port}", ",".join(f"127.0.0.1:{s.port}" for s in servers))
        for workload in workloads:
            with contextlib.ExitStack() as poolers:
                started: dict[str, Pgweir | Pgpool] = {"one host": Pgweir(primary.url(), *POOL)}
                started |= {mode: Pgweir(hosts_url, *POOL, "--read-routing", mode) for mode in ("none", "selects")}
                if program is not None:
                    started["Pgpool-II"] = Pgpool(program, servers, workload.clients)
                for each in started.values():
                    poolers.enter_context(each)
                routes = [Route(name, each.port, each.process.pid, workload) for name, each in started.items()]
                samples = in_turns(primary, routes, rounds, seconds)
            print_table(f"{workload.name}: {workload.clients} clients, by read_routing", samples)
            for ours, theirs in [("none", "one host"), ("selects", "one host"), ("selects", "Pgpool-II")]:
                print_ratios(samples, ours, theirs)
