"""pgweir, PgBouncer and a direct connection, in alternating rounds. docs/performance.md has the method."""

import argparse
import contextlib
import os
import resource
import secrets
import statistics
import subprocess
import tempfile
from pathlib import Path

from flood import flooding
from measure import Sample, Workload, measure, with_spread
from pgbouncer import PgBouncer, pgbouncer_version
from sharing import cost_of_sharing
from watching import cost_of_metrics, stalls

from pgweir.admin.instance import VERSION
from pgweir.demo.postgres import Postgres
from pgweir.demo.process import Pgweir
from pgweir.net.certificates import self_signed

POOL_SIZE = 10
SCALE = 10
TENANTS = 50
SELECT = ("--select-only", "--protocol=extended")
TENANT_SCRIPT = (f"--file={Path(__file__).with_name('tenant.sql')}", "--protocol=extended", "--define=begun=0")
TENANT_SCHEMA = """
    CREATE SCHEMA t{n};
    CREATE TABLE t{n}.item AS SELECT id, {n} AS tenant FROM generate_series(1, 1000) AS id;
    ALTER TABLE t{n}.item ADD PRIMARY KEY (id);
"""
WORKLOADS = [
    Workload("select-extended", SELECT),
    Workload("select-simple", ("--select-only", "--protocol=simple")),
    # PgBouncer has kept prepared statements only since 1.21.
    Workload("select-prepared", ("--select-only", "--protocol=prepared"), through_pgbouncer=False),
    Workload("update-extended", ("--builtin=simple-update", "--protocol=extended")),
    Workload("1000-clients", SELECT, clients=1000, direct=False),
    Workload("tls-clients", SELECT, direct=False, tls=True),
    Workload("new-connections", (*SELECT, "--connect"), clients=8),
    Workload("login-flood", SELECT, direct=False, flood=True),
    # PgBouncer does not carry a search_path, so these would read the wrong tenant's table through it.
    Workload("1-tenant", (*TENANT_SCRIPT, "--define=tenants=1"), through_pgbouncer=False),
    Workload("50-tenants", (*TENANT_SCRIPT, f"--define=tenants={TENANTS}"), through_pgbouncer=False),
    Workload("strict-state", SELECT, through_pgbouncer=False, direct=False, flags=("--strict-state",)),
]


def compare(postgres: Postgres, workload: Workload, rounds: int, seconds: int, baseline: str | None) -> None:
    flags = ("--pool-size", str(POOL_SIZE), "--max-overflow", "0", "--metrics", "0", *workload.flags)
    with contextlib.ExitStack() as stack:
        identity = None
        if workload.tls:
            identity = Path(stack.enter_context(tempfile.TemporaryDirectory()), "identity.pem")
            identity.write_bytes(b"".join(self_signed()))
            flags += ("--client-tls-cert-file", str(identity))
        pgweir = stack.enter_context(Pgweir(postgres.url(), *flags))
        routes: list[tuple[str, int, int | None]] = [("pgweir", pgweir.port, pgweir.process.pid)]
        if baseline:
            other = stack.enter_context(Pgweir(postgres.url(), *flags, python=baseline))
            routes.append(("baseline", other.port, other.process.pid))
        if workload.through_pgbouncer:
            pgbouncer = stack.enter_context(PgBouncer(postgres, POOL_SIZE, identity))
            routes.append(("PgBouncer", pgbouncer.port, pgbouncer.process.pid))
        if workload.direct:
            routes.append(("direct", postgres.port, None))
        samples: dict[str, list[Sample]] = {name: [] for name, _, _ in routes}
        flooded: dict[str, list[Sample]] = {name: [] for name in samples}
        for turn in range(rounds):
            first = turn % len(routes)
            for name, port, pid in routes[first:] + routes[:first]:
                samples[name].append(measure(postgres, port, pid, workload, seconds))
                if workload.flood:
                    with flooding(port):
                        flooded[name].append(measure(postgres, port, pid, workload, seconds))
        counters = {sample.name: sample.value for sample in pgweir.scrape()}
    report(workload, flooded if workload.flood else samples)
    for name in flooded if workload.flood else ():
        kept = [under.tps / quiet.tps for under, quiet in zip(flooded[name], samples[name], strict=True)]
        print(f"Throughput under the flood / without it, {name}: {with_spread(kept)}")
    own_queries = counters["pgweir_switches_total"] + counters["pgweir_state_checks_total"]
    print(f"Round trips added per transaction: {own_queries / counters['pgweir_transactions_total']:.2f}", flush=True)


def report(workload: Workload, samples: dict[str, list[Sample]]) -> None:
    print(f"\n{workload.name}: {workload.clients} clients, pool of {POOL_SIZE}")
    print(f"{'':10} {'CPU us/tx':>10} {'tx/s':>10} {'p50 ms':>10} {'p99 ms':>10} {'RSS MB':>10}")
    for name, taken in samples.items():
        cells = []
        for field, digits in [("cpu_us", 1), ("tps", 0), ("p50_ms", 2), ("p99_ms", 2), ("memory_mb", 1)]:
            median = statistics.median(getattr(sample, field) for sample in taken)
            cells.append(f"{median:10.{digits}f}" if median else f"{'-':>10}")
        print(f"{name:10}", *cells)
    for peer in sorted(samples.keys() & {"PgBouncer", "baseline"}):
        ratios = [ours.cpu_us / theirs.cpu_us for ours, theirs in zip(samples["pgweir"], samples[peer], strict=True)]
        print(f"CPU per transaction, pgweir / {peer}: {with_spread(ratios)}")


def main() -> None:
    names = [*(workload.name for workload in WORKLOADS), "metrics", "stalls", "sharing"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    parser.add_argument("--baseline", metavar="PYTHON", help="also run the pgweir installed for this interpreter")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # for PgBouncer
    peer = pgbouncer_version()
    with Postgres(secrets.token_hex(), {"shared_buffers": "256MB"}) as postgres:
        print(f"{VERSION}, {peer}, PostgreSQL {postgres.version}, {os.cpu_count()} cores")
        print(f"Medians of {options.rounds} rounds of {options.seconds} s.", flush=True)
        fill = [str(postgres.programs / "pgbench"), "--initialize", f"--scale={SCALE}", postgres.url()]
        subprocess.run(fill, check=True, capture_output=True)
        schemas = "".join(TENANT_SCHEMA.format(n=n) for n in range(TENANTS))
        subprocess.run([postgres.programs / "psql", "-Xqc", schemas + "ANALYZE", postgres.url()], check=True)
        for workload in WORKLOADS:
            if workload.name in (options.only or names):
                compare(postgres, workload, options.rounds, options.seconds, options.baseline)
        if "metrics" in (options.only or names):
            cost_of_metrics(postgres, WORKLOADS[0], options.rounds * 2, options.seconds, options.baseline)
        if "stalls" in (options.only or names):
            stalls(postgres, options.rounds)
        if "sharing" in (options.only or names):
            cost_of_sharing(postgres, WORKLOADS[0], options.rounds * 2, options.seconds)


if __name__ == "__main__":
    main()
