"""Pgpool-II as a child process, balancing reads over a primary and its standbys."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from pgweir.demo.postgres import Postgres, PostgresError, free_port

SETTINGS = """
backend_clustering_mode = 'streaming_replication'
listen_addresses = '127.0.0.1'
port = {port}
pcp_listen_addresses = ''
socket_dir = '{directory}'
pcp_socket_dir = '{directory}'
wd_ipc_socket_dir = '{directory}'
pid_file_name = '{directory}/pid'
logdir = '{directory}'
num_init_children = {clients}
max_pool = 1
load_balance_mode = on
sr_check_user = 'postgres'
sr_check_password = '{password}'
health_check_period = 1
health_check_user = 'postgres'
health_check_password = '{password}'
"""
# As in pgweir, the primary gets no reads.
BACKEND = """
backend_hostname{number} = '127.0.0.1'
backend_port{number} = {port}
backend_weight{number} = {weight}
"""
START_DEADLINE = 30.0


def find_pgpool() -> str | None:
    return shutil.which("pgpool", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")


def pgpool_version(program: str) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stderr.split(" (")[0]


class Pgpool:
    """A context manager for a Pgpool-II process. The first of `servers` is the primary."""

    def __init__(self, program: str, servers: list[Postgres], clients: int) -> None:
        self.port = free_port()
        self._primary = servers[0]
        self._directory = directory = Path(tempfile.mkdtemp(prefix="pgpool-", dir="/tmp"))
        text = SETTINGS.format(port=self.port, directory=directory, clients=clients, password=self._primary.password)
        for number, server in enumerate(servers):
            text += BACKEND.format(number=number, port=server.port, weight=int(number > 0))
        (directory / "pgpool.conf").write_text(text)
        (directory / "pool_passwd").write_text(f"postgres:TEXT{self._primary.password}\n")
        (directory / "pcp.conf").touch()
        command = [program, "--dont-detach", "-f", directory / "pgpool.conf", "-F", directory / "pcp.conf"]
        with (directory / "log").open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

    def __enter__(self) -> Self:
        deadline = time.monotonic() + START_DEADLINE
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self._primary.sql("SELECT", self.port)
            except PostgresError:
                time.sleep(0.1)
            else:
                return self
        log = (self._directory / "log").read_text()[-2000:]
        self.__exit__()
        sys.exit(f"Pgpool-II did not start:\n{log}")

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        shutil.rmtree(self._directory)
