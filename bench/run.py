"""pgweir, PgBouncer and a direct connection, in alternating rounds. docs/performance.md has the method."""

import argparse
import os
import secrets
import statistics
import subprocess

from measure import Sample, Workload, measure
from pgbouncer import PgBouncer, pgbouncer_version

from pgweir.app import version
from pgweir.demo.postgres import Postgres
from pgweir.demo.process import Pgweir

POOL_SIZE = 10
SCALE = 10
WORKLOADS = [
    Workload("select-extended", ("--select-only", "--protocol=extended")),
    Workload("select-simple", ("--select-only", "--protocol=simple")),
    # PgBouncer has kept prepared statements only since 1.21.
    Workload("select-prepared", ("--select-only", "--protocol=prepared"), through_pgbouncer=False),
    Workload("update-extended", ("--builtin=simple-update", "--protocol=extended")),
    Workload("1000-clients", ("--select-only", "--protocol=extended"), clients=1000, direct=False),
]


def compare(postgres: Postgres, workload: Workload, rounds: int, seconds: int) -> dict[str, list[Sample]]:
    sizes = ("--pool-size", str(POOL_SIZE), "--max-overflow", "0")
    with Pgweir(postgres.url(), *sizes) as pgweir, PgBouncer(postgres, POOL_SIZE) as pgbouncer:
        routes: list[tuple[str, int, int | None]] = [("pgweir", pgweir.port, pgweir.process.pid)]
        if workload.through_pgbouncer:
            routes.append(("PgBouncer", pgbouncer.port, pgbouncer.process.pid))
        if workload.direct:
            routes.append(("direct", postgres.port, None))
        samples: dict[str, list[Sample]] = {name: [] for name, _, _ in routes}
        for turn in range(rounds):
            first = turn % len(routes)
            for name, port, pid in routes[first:] + routes[:first]:
                samples[name].append(measure(postgres, port, pid, workload, seconds))
    return samples


def report(workload: Workload, samples: dict[str, list[Sample]]) -> None:
    print(f"\n{workload.name}: {workload.clients} clients, pool of {POOL_SIZE}")
    print(f"{'':10} {'CPU us/tx':>10} {'tx/s':>10} {'p50 ms':>10} {'p99 ms':>10} {'RSS MB':>10}")
    for name, taken in samples.items():
        cells = []
        for field, digits in [("cpu_us", 1), ("tps", 0), ("p50_ms", 2), ("p99_ms", 2), ("memory_mb", 1)]:
            median = statistics.median(getattr(sample, field) for sample in taken)
            cells.append(f"{median:10.{digits}f}" if median else f"{'-':>10}")
        print(f"{name:10}", *cells)
    if "PgBouncer" in samples:
        ratios = [
            ours.cpu_us / theirs.cpu_us for ours, theirs in zip(samples["pgweir"], samples["PgBouncer"], strict=True)
        ]
        spread = f"rounds from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"CPU per transaction, pgweir / PgBouncer: {statistics.median(ratios):.2f} ({spread})", flush=True)


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    options = parser.parse_args()
    peer = pgbouncer_version()
    with Postgres(secrets.token_hex(), {"shared_buffers": "256MB"}) as postgres:
        print(f"{version()}, {peer}, PostgreSQL {postgres.version}, {os.cpu_count()} cores")
        print(f"Medians of {options.rounds} rounds of {options.seconds} s.", flush=True)
        fill = [str(postgres.programs / "pgbench"), "--initialize", f"--scale={SCALE}", postgres.url()]
        subprocess.run(fill, check=True, capture_output=True)
        for workload in WORKLOADS:
            if workload.name in (options.only or names):
                report(workload, compare(postgres, workload, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
