"""A server that is 1 ms away: builds and runs forwarder.c, since netem is not everywhere."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

DELAY_US = 1000


class Totals(NamedTuple):
    """What has passed through a forwarder since it started."""

    round_trips: int = 0
    writes: int = 0
    held_ns: int = 0


class Forwarder:
    """A context manager for a forwarder in front of a loopback port."""

    def __init__(self, server_port: int) -> None:
        with tempfile.TemporaryDirectory() as directory:
            program, source = Path(directory, "forwarder"), Path(__file__).with_suffix(".c")
            subprocess.run([os.environ.get("CC", "cc"), "-O2", "-o", program, source], check=True)
            command = [str(program), str(server_port), str(DELAY_US)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        (self.port,) = self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def totals(self) -> Totals:
        assert self._process.stdin is not None
        self._process.stdin.write(b"\n")
        return Totals(*self._read())

    def _read(self) -> list[int]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("the forwarder has ended")
        return [int(word) for word in line.split()]
