"""Runs pgweir as a child process, for the demo, tests and benchmarks."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Final, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

DEADLINE: Final = 30.0


class Pgweir:
    """A `pgweir serve` process. It listens on a free port unless `arguments` or `environment` name one."""

    def __init__(
        self, *arguments: str, environment: Mapping[str, str] | None = None, python: str = sys.executable
    ) -> None:
        self.port = 0
        self.metrics_port = 0
        self._directory = tempfile.TemporaryDirectory(prefix="pgweir-")
        self._log = Path(self._directory.name) / "log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PGWEIR_")}
        variables = {**inherited, "PGWEIR_LISTEN": "127.0.0.1:0", **(environment or {})}
        with self._log.open("wb") as log:
            command = [python, "-m", "pgweir", "serve", *arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)

    def __enter__(self) -> Self:
        deadline = time.monotonic() + DEADLINE
        while not (listening := re.search(r"listening on ([^\"\n]*)[\"\n]", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = self.log
                self.__exit__()
                raise RuntimeError(f"pgweir did not start:\n{log}")
            time.sleep(0.01)
        self.port = int(re.findall(r"[:.]([0-9]+)(?:,|$)", listening[1])[0])
        if metrics := re.search(r":([0-9]+)/metrics", self.log):
            self.metrics_port = int(metrics[1])
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._directory.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def scrape(self) -> list[Sample]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=DEADLINE) as response:
            families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]

    def stop(self) -> int:
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
