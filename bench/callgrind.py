"""Runs programs under callgrind, which counts their instructions outside the kernel."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

import psutil

DEADLINE = 30


class Callgrind:
    """A context manager for the directory that holds the profiles of the programs which it wraps."""

    def __init__(self) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="callgrind-", dir="/tmp"))
        self._pipes = f"--vgdb-prefix={self._directory}/vgdb"
        if os.geteuid() == 0:  # PgBouncer then runs as this user
            shutil.chown(self._directory, "nobody")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._directory)

    def wrap(self, program: str) -> str:
        """A script that runs the program under callgrind. It starts uninstrumented, which is much quicker."""
        command = ["valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no", self._pipes]
        command += [f"--callgrind-out-file={self._directory}/profile.%p", program]
        with tempfile.NamedTemporaryFile("w", dir=self._directory, delete=False) as script:
            script.write(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        os.chmod(script.name, 0o755)
        return script.name

    def command(self, pid: int, *words: str) -> None:
        # vgdb hangs unless it runs as the process's own user.
        user = psutil.Process(pid).uids().real if os.geteuid() == 0 else None
        command = ["vgdb", self._pipes, f"--pid={pid}", *words]
        subprocess.run(command, check=True, capture_output=True, timeout=DEADLINE, user=user)

    def dump(self, pid: int, keep_as: Path | None) -> int:
        """The instructions since the last `zero` command."""
        self.command(pid, "dump")
        (profile,) = self._directory.glob(f"profile.{pid}.*")
        (total,) = re.findall(rb"^totals: ([0-9]+)", profile.read_bytes(), re.MULTILINE)
        if keep_as:
            shutil.copyfile(profile, keep_as)
        profile.unlink()
        return int(total)
