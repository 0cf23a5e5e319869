"""Starts the poolers that a workload compares, with the same settings."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from forwarder import Forwarder
from pgbouncer import PgBouncer, find_pgbouncer
from workloads import Setup

from pgweir.demo.postgres import Postgres
from pgweir.demo.process import Pgweir
from pgweir.net.certificates import self_signed


class Pooler(NamedTuple):
    """A running pooler, and the forwarder that only it uses."""

    running: Pgweir | PgBouncer
    forwarder: Forwarder | None


def pgweir_flags(setup: Setup) -> tuple[str, ...]:
    return "--pool-size", str(setup.pool_size), "--max-overflow", "0", "--metrics", "0", *setup.flags


@contextlib.contextmanager
def poolers(
    postgres: Postgres, setup: Setup, baseline: str | None, wrap: Callable[[str], str] | None = None
) -> Iterator[dict[str, Pooler]]:
    """`wrap` is given the path of each pooler's program, and returns what to run in its place."""
    flags, cert_file = pgweir_flags(setup), None
    peer = find_pgbouncer() if setup.through_pgbouncer else None
    with contextlib.ExitStack() as stack:
        if setup.tls:
            cert_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "identity.pem")
            cert_file.write_bytes(b"".join(self_signed()))
            flags += ("--client-tls-cert-file", str(cert_file))
        started = {}
        for name, program in {"pgweir": sys.executable, "baseline": baseline, "PgBouncer": peer}.items():
            if program is None:
                continue
            forwarder = stack.enter_context(Forwarder(postgres.port)) if setup.away else None
            port = forwarder.port if forwarder else postgres.port
            running: Pgweir | PgBouncer
            if name == "PgBouncer":
                running = PgBouncer(postgres, setup.pool_size, cert_file, setup.tuning, port, wrap)
            else:
                running = Pgweir(postgres.url(port=port), *flags, python=wrap(program) if wrap else program)
                # Under callgrind on a busy machine, starting takes longer than `Pgweir` would wait.
                while wrap and running.process.poll() is None and "listening on" not in running.log:
                    time.sleep(0.1)
            stack.enter_context(running)
            started[name] = Pooler(running, forwarder)
        yield started
