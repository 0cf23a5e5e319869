"""pgbench as a child process. It logs when each transaction ends, so any span of its run can be measured."""

import contextlib
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil
from workloads import Workload

from pgweir.demo.postgres import Postgres

OWN_FILES = 4  # the standard three and the log
POLL_PAUSE = 0.01


class Pgbench:
    """A context manager that runs a workload. The block begins as the last client connects."""

    def __init__(self, postgres: Postgres, port: int, workload: Workload) -> None:
        self._directory = tempfile.TemporaryDirectory()
        self._path = Path(self._directory.name)
        self._sockets = 0 if "--connect" in workload.arguments else workload.clients
        self._ended: list[tuple[float, int]] = []
        command = [str(postgres.programs / "pgbench"), "--no-vacuum", f"--client={workload.clients}", "--jobs=1"]
        command += ["--time=3600", "--log", f"--log-prefix={self._path}/log", *workload.arguments]
        for number, script in enumerate(workload.scripts):
            (path := self._path / f"{number}.sql").write_text(script)
            command.append(f"--file={path}")
        command.append(f"{postgres.url(port=port)}?sslmode={'require' if workload.setup.tls else 'disable'}")
        with (self._path / "output").open("wb") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        self._log = self._path / f"log.{self._process.pid}"

    def __enter__(self) -> Self:
        process = psutil.Process(self._process.pid)
        while self._process.poll() is None:
            if self._log.exists() and process.num_fds() >= OWN_FILES + self._sockets:
                break
            time.sleep(POLL_PAUSE)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._directory:
            # SIGALRM is pgbench's own signal for the end of --time.
            self._process.send_signal(signal.SIGKILL if error else signal.SIGALRM)
            if self._process.wait() and not error:
                raise RuntimeError(f"pgbench failed:\n{(self._path / 'output').read_text()}")
            if not error:
                rows = map(str.split, self._log.read_text().splitlines())
                self._ended = [(int(row[4]) + int(row[5]) / 1e6, int(row[2])) for row in rows]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def latencies(self, start: float, end: float) -> list[int]:
        """After the block: in microseconds, of the transactions that ended between two values of `time.time()`."""
        return [latency for ended, latency in self._ended if start <= ended < end]
