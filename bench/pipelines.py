"""What pipeline_reads costs where it cannot help, and the throughput that each size of pool gives with it."""

import contextlib
import statistics
from dataclasses import replace
from pathlib import Path

from forwarder import Forwarder
from line_chart import draw_lines
from measure import Route, Samples, in_turns, median_of, print_ratios, print_table, side_by_side
from poolers import poolers
from targets import Scores
from workloads import PIPELINING, SELECT, Setup, Workload, script

from pgweir.demo.postgres import Postgres

CHART = Path(__file__).parent.parent / "docs/pool-sizes.svg"
POOL_SIZES = [1, 2, 3, 5, 10, 20]
MIXED_SPANS = 4  # a round must hold many slow reads
MAX_OVERHEAD = 1.02


def cost_of_pipelining(postgres: Postgres, rounds: int, seconds: float, baseline: str | None, scores: Scores) -> None:
    for name, setup in {"loopback": Setup(), "1 ms away": Setup(pool_size=5, away=True)}.items():
        with contextlib.ExitStack() as stack:
            routes = _on_and_off(stack, postgres, Workload("mixed", script("mixed.sql"), setup=setup), None)
            samples = in_turns(postgres, routes, rounds, seconds * MIXED_SPANS)
        print_table(f"10% writes, and one read in 1,000 that takes 200 ms, {name}", samples)
        ratios = print_ratios(samples, "on", "off", "p99_ms")
        scores.add(f"with writes and slow reads, {name}: p99, on / off", statistics.median(ratios), 1)
    with contextlib.ExitStack() as stack:
        routes = _on_and_off(stack, postgres, Workload("pool not full", SELECT, clients=8), baseline)
        pairs = {"on": routes[:2], "off": routes[1:]} if baseline else {"on": routes}
        for name, (ours, theirs) in pairs.items():
            paired: Samples = {ours.name: [], theirs.name: []}
            for turn in range(rounds):
                taken = side_by_side(postgres, [ours, theirs], seconds, turn % 2 == 1)
                for route, sample in zip((ours, theirs), taken, strict=True):
                    paired[route.name].append(sample)
            print_table("8 clients on a pool of 10, side by side", paired)
            ratios = print_ratios(paired, ours.name, theirs.name)
            scores.add(f"pool not full: CPU, {name} / {theirs.name}", statistics.median(ratios), MAX_OVERHEAD)


def _on_and_off(
    stack: contextlib.ExitStack, postgres: Postgres, workload: Workload, baseline: str | None
) -> list[Route]:
    setup = replace(workload.setup, through_pgbouncer=False)
    on = stack.enter_context(poolers(postgres, replace(setup, flags=PIPELINING), None))
    off = stack.enter_context(poolers(postgres, setup, baseline))
    started = {"on": on["pgweir"], "off": off.pop("pgweir"), **off}
    return [Route(name, each.port, each.process.pid, workload, away) for name, (each, away) in started.items()]


def throughput_by_pool_size(postgres: Postgres, rounds: int, seconds: float) -> None:
    """The direct route has as many clients as the others have server connections, and those have 64."""
    lines: dict[str, list[float]] = {}
    for size in POOL_SIZES:
        workload = Workload("select", SELECT, setup=Setup(pool_size=size, away=True, flags=PIPELINING))
        with poolers(postgres, workload.setup, None) as started, Forwarder(postgres.port) as forwarder:
            routes = [
                Route(name, each.port, each.process.pid, workload, away) for name, (each, away) in started.items()
            ]
            routes.append(Route("direct", forwarder.port, None, replace(workload, clients=size), forwarder))
            samples = in_turns(postgres, routes, rounds, seconds)
        print_table(f"select-only, 1 ms away, {size} server connections", samples)
        for name in samples:
            lines.setdefault(name, []).append(median_of(samples, name, "tps"))
    lines = {"pgweir, pipeline_reads": lines.pop("pgweir"), **lines}
    draw_lines(CHART, "Selects a second, with the server 1 ms away", "server connections", POOL_SIZES, lines)
