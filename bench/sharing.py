"""Benchmarks sharing one connection cap between workers, and between the instances of a fleet."""

import contextlib
from dataclasses import replace

from measure import Route, side_by_side, with_spread
from workloads import Workload

from pgweir.demo.postgres import Postgres
from pgweir.demo.process import Pgweir

Setup = list[tuple[str, ...]]  # the flags of each instance, which get equal parts of the clients


def _pool(size: int, *more: str) -> tuple[str, ...]:
    return "--pool-size", str(size), "--max-overflow", "0", *more


ONE: Setup = [_pool(10)]
TWO: Setup = [_pool(5)] * 2
WORKERS: Setup = [_pool(10, "--workers", "2")]
FLEET: Setup = [_pool(10, "--fleet-name", "bench", "--fleet-max-server-connections", "13")] * 2
COMPARISONS = {
    "2 workers / 1 worker": (WORKERS, ONE),
    "2 workers / 2 instances with half of the pool each": (WORKERS, TWO),
    "a fleet of 2 / the same 2 with no fleet": (FLEET, TWO),
}


def cost_of_sharing(postgres: Postgres, workload: Workload, rounds: int, seconds: float) -> None:
    print(f"\nsharing: {workload.name}, {workload.clients} clients on 10 connections on each side")
    for name, sides in COMPARISONS.items():
        ratios = [_ratio(postgres, workload, seconds, sides, turn % 2 == 0) for turn in range(rounds)]
        print(f"CPU per transaction, {name}: {with_spread(ratios, 3)}", flush=True)


def _ratio(postgres: Postgres, workload: Workload, seconds: float, sides: tuple[Setup, Setup], in_order: bool) -> float:
    with contextlib.ExitStack() as stack:
        started = [[stack.enter_context(Pgweir(postgres.url(), *flags)) for flags in side] for side in sides]
        routes = [
            Route("", each.port, each.process.pid, replace(workload, clients=workload.clients // len(side)))
            for side in started
            for each in side
        ]
        taken = side_by_side(postgres, routes, seconds, not in_order)
    samples = taken[: len(sides[0])], taken[len(sides[0]) :]
    ours, theirs = (sum(each.cpu_us * each.tps for each in side) / sum(each.tps for each in side) for side in samples)
    return ours / theirs
