"""pgweir, PgBouncer and a direct connection, in alternating rounds. docs/performance.md has the method."""

import argparse
import contextlib
import os
import resource
import secrets
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import copying
from catalog import cost_of_catalog
from growth import growth
from long_input import long_input
from measure import Route, Workload, in_turns, print_ratios, print_table
from memory import memory
from pgbouncer import PgBouncer, pgbouncer_version, supports_prepared
from replicas import cost_of_routing
from sharing import cost_of_sharing
from targets import Scores
from watching import cost_of_metrics, stalls

from pgweir.demo.postgres import Postgres
from pgweir.demo.process import Pgweir
from pgweir.net.certificates import self_signed
from pgweir.runtime.instance import version

HERE = Path(__file__).parent
CHART = HERE.parent / "docs/ratios.svg"
POOL_SIZE = 10
SCALE = 10
TENANTS = 50
SELECT = ("--select-only", "--protocol=extended")
TENANT_SCRIPT = (f"--file={HERE / 'tenant.sql'}", "--protocol=extended", "--define=begun=0")
TENANT_SCHEMA = """
    CREATE SCHEMA t{n};
    CREATE TABLE t{n}.item AS SELECT id, {n} AS tenant FROM generate_series(1, 1000) AS id;
    ALTER TABLE t{n}.item ADD PRIMARY KEY (id);
"""
WORKLOADS = [
    Workload("select-extended", SELECT, 0.85, direct=True),
    Workload("select-simple", ("--select-only", "--protocol=simple"), 0.85),
    Workload("select-prepared", ("--select-only", "--protocol=prepared"), 0.85),
    Workload("tpcb-like", ("--builtin=tpcb-like", "--protocol=extended"), 0.9),
    Workload("tls-clients", SELECT, 0.9, tls=True),
    Workload("5000-clients", SELECT, 0.9, clients=5000),
    Workload("10000-rows", (f"--file={HERE / 'rows.sql'}",), 0.5, clients=8),
    Workload("copy-out", (), 0.5, clients=4, copy="out"),
    Workload("copy-in", (), 0.5, clients=4, copy="in"),
    Workload("fixed-rate", (*SELECT, "--rate=5000"), 1.0, metric="p99_ms"),
    Workload("one-client", SELECT, 1.0, metric="p50_ms", clients=1, direct=True),
    Workload("new-connections", (*SELECT, "--connect"), 1.5, clients=8),
    Workload("10000-rows-big-pkt_buf", (f"--file={HERE / 'rows.sql'}",), clients=8, tuning="pkt_buf = 65536\n"),
    Workload("select-without-io_submit", SELECT, flags=("--transport", "epoll")),
    Workload("select-on-uvloop", SELECT, flags=("--transport", "uvloop")),
    Workload("login-flood", SELECT, flood=True),
    # PgBouncer does not carry a search_path, so these would read the wrong tenant's table through it.
    Workload("1-tenant", (*TENANT_SCRIPT, "--define=tenants=1"), through_pgbouncer=False),
    Workload("50-tenants", (*TENANT_SCRIPT, f"--define=tenants={TENANTS}"), through_pgbouncer=False),
    Workload("strict-state", SELECT, through_pgbouncer=False, flags=("--strict-state",)),
]
MEASURES = {"cpu_us": "CPU", "p50_ms": "latency", "p99_ms": "p99 latency"}


def compare(postgres: Postgres, workload: Workload, options: argparse.Namespace, scores: Scores) -> None:
    flags = ("--pool-size", str(POOL_SIZE), "--max-overflow", "0", "--metrics", "0", *workload.flags)
    uses_extended = "--protocol=prepared" in workload.arguments and not supports_prepared()
    with contextlib.ExitStack() as stack:
        cert_file = None
        if workload.tls:
            cert_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "identity.pem")
            cert_file.write_bytes(b"".join(self_signed()))
            flags += ("--client-tls-cert-file", str(cert_file))
        pgweir = stack.enter_context(Pgweir(postgres.url(), *flags))
        routes = [Route("pgweir", pgweir.port, pgweir.process.pid, workload)]
        if options.baseline:
            other = stack.enter_context(Pgweir(postgres.url(), *flags, python=options.baseline))
            routes.append(Route("baseline", other.port, other.process.pid, workload))
        if workload.through_pgbouncer:
            peer = stack.enter_context(PgBouncer(postgres, POOL_SIZE, cert_file, workload.tuning))
            peer_workload = replace(workload, arguments=SELECT) if uses_extended else workload
            routes.append(Route("PgBouncer", peer.port, peer.process.pid, peer_workload))
        if workload.direct:
            routes.append(Route("direct", postgres.port, None, workload))
        samples = in_turns(postgres, routes, options.rounds, options.seconds)
        counters = {sample.name: sample.value for sample in pgweir.scrape()}
    print_table(f"{workload.name}: {workload.clients} clients, pool of {POOL_SIZE}", samples)
    if uses_extended:
        print("This PgBouncer cannot keep prepared statements, so its figures are of select-extended.")
    print_ratios(samples, "pgweir", "baseline", workload.metric)
    ratios = print_ratios(samples, "pgweir", "PgBouncer", workload.metric)
    if workload.target:
        name = f"{workload.name}: {MEASURES[workload.metric]}" + " (to its extended)" * uses_extended
        scores.add(name, statistics.median(ratios), workload.target)
    for name in ("pgweir", "PgBouncer") if workload.flood else ():
        print_ratios(samples, f"{name}, flooded", name, "tps")
    own_queries = counters["pgweir_switches_total"] + counters["pgweir_state_checks_total"]
    print(f"Round trips added per transaction: {own_queries / counters['pgweir_transactions_total']:.2f}", flush=True)


OTHERS: dict[str, Callable[[Postgres, argparse.Namespace, Scores], None]] = {
    "memory": lambda server, _, scores: memory(server, scores),
    "growth": lambda server, given, _: growth(server, min(given.rounds, 3)),
    "metrics": lambda server, given, _: cost_of_metrics(
        server, WORKLOADS[0], given.rounds, given.seconds, given.baseline
    ),
    "catalog": lambda server, given, _: cost_of_catalog(
        server, WORKLOADS[:4], given.rounds, given.seconds, given.baseline
    ),
    "stalls": lambda server, given, _: stalls(server, given.rounds),
    "long-input": lambda server, _, scores: long_input(server, scores),
    "sharing": lambda server, given, _: cost_of_sharing(server, WORKLOADS[0], given.rounds, given.seconds),
    "replicas": lambda server, given, _: cost_of_routing(server, WORKLOADS[:2], given.rounds, given.seconds),
}


def main() -> None:
    names, targeted = [*(each.name for each in WORKLOADS), *OTHERS], [each.name for each in WORKLOADS if each.target]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=[*names, "targets"], help="may be repeated")
    parser.add_argument("--baseline", metavar="PYTHON", help="also run the pgweir installed for this interpreter")
    options, scores = parser.parse_args(), Scores()
    chosen = {*(options.only or names), *([*targeted, "memory"] if "targets" in (options.only or ()) else [])}
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # for PgBouncer
    peer = pgbouncer_version()
    with Postgres(secrets.token_hex(), {"shared_buffers": "256MB"}) as postgres:
        print(f"{version('auto')}, {peer}, PostgreSQL {postgres.version}, {os.cpu_count()} cores")
        print(f"Medians of {options.rounds} rounds of {options.seconds} s.", flush=True)
        fill = [str(postgres.programs / "pgbench"), "--initialize", f"--scale={SCALE}", postgres.url()]
        subprocess.run(fill, check=True, capture_output=True)
        postgres.sql("".join(TENANT_SCHEMA.format(n=n) for n in range(TENANTS)) + f"{copying.SCHEMA}; ANALYZE")
        for workload in WORKLOADS:
            if workload.name in chosen:
                compare(postgres, workload, options, scores)
        for name, run in OTHERS.items():
            if name in chosen:
                run(postgres, options, scores)
    scores.show()
    if chosen >= set(targeted):
        scores.draw(CHART, f"pgweir's cost as a share of {peer}'s: shorter is better")


if __name__ == "__main__":
    main()
