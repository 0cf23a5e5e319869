"""Runs a workload through a pooler, and measures throughput, latency, CPU and memory."""

import re
import signal
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from copying import copy
from flood import flooding

from pgweir.demo.postgres import Postgres

LATENCY_SAMPLE = 0.1  # the share of transactions that pgbench logs, unless latency is the metric


@dataclass(frozen=True)
class Workload:
    """One benchmark: pgbench's arguments, the poolers' settings and the target."""

    name: str
    arguments: tuple[str, ...]
    target: float = 0  # the greatest ratio to PgBouncer that is aimed for
    metric: str = "cpu_us"  # the field of `Sample` that the target applies to
    clients: int = 64
    copy: str = ""  # in or out, in place of pgbench
    through_pgbouncer: bool = True
    direct: bool = False
    tls: bool = False
    flood: bool = False  # each round is run again under a flood of logins
    flags: tuple[str, ...] = ()  # for pgweir
    tuning: str = ""  # for PgBouncer


@dataclass(frozen=True)
class Sample:
    """The results of one run."""

    tps: float
    p50_ms: float
    p99_ms: float
    cpu_us: float  # the pooler's, user and system, per transaction
    memory_mb: float


class Route(NamedTuple):
    """A pooler, or the server itself, and the workload to run through it."""

    name: str
    port: int
    pid: int | None  # of its pooler
    workload: Workload


Samples = dict[str, list[Sample]]


def in_turns(postgres: Postgres, routes: list[Route], rounds: int, seconds: int) -> Samples:
    """Measure each route once per round. The order rotates, so that no route always runs first."""
    samples: Samples = {}
    for turn in range(rounds):
        first = turn % len(routes)
        for name, port, pid, workload in routes[first:] + routes[:first]:
            samples.setdefault(name, []).append(measure(postgres, port, pid, workload, seconds))
            if workload.flood:
                with flooding(port):
                    samples.setdefault(f"{name}, flooded", []).append(measure(postgres, port, pid, workload, seconds))
    return samples


def print_table(title: str, samples: Samples) -> None:
    print(f"\n{title}\n{'':20} {'CPU us/tx':>10} {'tx/s':>10} {'p50 ms':>10} {'p99 ms':>10} {'PSS MB':>10}")
    for name, taken in samples.items():
        cells = []
        for field, digits in [("cpu_us", 1), ("tps", 0), ("p50_ms", 3), ("p99_ms", 3), ("memory_mb", 1)]:
            median = statistics.median(getattr(sample, field) for sample in taken)
            cells.append(f"{median:10.{digits}f}" if median else f"{'-':>10}")
        print(f"{name:20}", *cells)


def print_ratios(samples: Samples, ours: str, theirs: str, field: str = "cpu_us") -> list[float]:
    pairs = zip(samples[ours], samples[theirs], strict=True) if theirs in samples else []
    ratios = [getattr(first, field) / getattr(second, field) for first, second in pairs]
    if ratios:
        print(f"{field}, {ours} / {theirs}: {with_spread(ratios)}", flush=True)
    return ratios


def measure(postgres: Postgres, port: int, pid: int | None, workload: Workload, seconds: int) -> Sample:
    """CPU is counted from the moment when every client has logged in, so logins are left out on all sides."""
    if workload.copy:
        began, cpu = time.monotonic(), cpu_seconds(pid)
        count = copy(postgres, port, workload.copy, workload.clients, seconds)
        return Sample(count / (time.monotonic() - began), 0, 0, (cpu_seconds(pid) - cpu) * 1e6 / count, _memory(pid))
    sampling = LATENCY_SAMPLE if workload.metric == "cpu_us" else 1
    with tempfile.TemporaryDirectory() as logs:
        command = [str(postgres.programs / "pgbench"), "--no-vacuum", f"--client={workload.clients}", "--jobs=1"]
        command += ["--time=600", "--progress=1", "--log", f"--sampling-rate={sampling}"]
        command += [f"--log-prefix={logs}/log", *workload.arguments]
        command += [f"{postgres.url(port=port)}?sslmode={'require' if workload.tls else 'disable'}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as pgbench:
            assert pgbench.stdout is not None
            output, readings = [], []
            for line in pgbench.stdout:
                output.append(line)
                if progress := re.match(r"progress: ([\d.]+) s, ([\d.]+) tps", line):
                    readings.append((float(progress[1]), float(progress[2]), cpu_seconds(pid), _memory(pid)))
                    if len(readings) > seconds:
                        pgbench.send_signal(signal.SIGALRM)  # pgbench's own signal for the end of --time
        if pgbench.returncode or len(readings) < 2:
            raise RuntimeError("pgbench failed:\n" + "".join(output))
        latencies = [int(line.split()[2]) for log in Path(logs).iterdir() for line in log.read_text().splitlines()]
    transactions = sum((readings[at][0] - readings[at - 1][0]) * readings[at][1] for at in range(1, len(readings)))
    percentiles = statistics.quantiles(latencies, n=100)
    return Sample(
        tps=transactions / (readings[-1][0] - readings[0][0]),
        p50_ms=percentiles[49] / 1e3,
        p99_ms=percentiles[98] / 1e3,
        cpu_us=(readings[-1][2] - readings[0][2]) * 1e6 / transactions,
        memory_mb=max(reading[3] for reading in readings),
    )


def cpu_seconds(pid: int | None) -> float:
    """CPU time from schedstat, since /proc/PID/stat counts only hundredths of a second."""
    threads = [thread for each in _process_tree(pid) for thread in Path(f"/proc/{each.pid}/task").iterdir()]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def resident_bytes(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def _memory(pid: int | None) -> float:
    return sum(each.memory_full_info().pss for each in _process_tree(pid)) / 1e6


def _process_tree(pid: int | None) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children()] if pid else []


def side_by_side(postgres: Postgres, routes: list[Route], seconds: int, reverse: bool) -> list[Sample]:
    """Run the routes at the same time, to show differences smaller than the drift in the machine's speed."""
    with ThreadPoolExecutor(len(routes)) as threads:
        started = routes[::-1] if reverse else routes
        runs = {
            each: threads.submit(measure, postgres, each.port, each.pid, each.workload, seconds) for each in started
        }
        return [runs[each].result() for each in routes]


def with_spread(ratios: list[float], digits: int = 2) -> str:
    return f"{statistics.median(ratios):.{digits}f} (rounds from {min(ratios):.{digits}f} to {max(ratios):.{digits}f})"
