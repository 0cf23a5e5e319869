"""A pgweir process whose log is a pipe, as it is under a container runtime or systemd."""

import contextlib
import fcntl
import os
import subprocess
import sys
import threading

import psutil

from pgweir.demo.process import Pgweir

PIPE_SIZE = 16 << 10  # small, so that a few lines fill it


class PipedPgweir(Pgweir):
    def __init__(self, *arguments):
        self.port = self.metrics_port = 0
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PGWEIR_")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pgweir", "serve", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=inherited | {"PGWEIR_LISTEN": "127.0.0.1:0"},
        )
        self.pipe_size = fcntl.fcntl(self.process.stdout, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self._pieces = []
        self._reading = threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return b"".join(self._pieces).decode(errors="replace")

    def processes(self):
        """The parent first. There are none once it has been killed."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.returncode is None:
                parent = psutil.Process(self.process.pid)
                return [parent, *parent.children()]
        return []

    def kill(self):
        for process in self.processes():  # the parent first, or it would replace a worker
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def log_unread(self):
        """A read that has already begun still takes up to one pipeful."""
        with self._reading:
            yield

    def _read(self):
        with self.process.stdout as pipe:
            while piece := os.read(pipe.fileno(), self.pipe_size):
                with self._reading:
                    self._pieces.append(piece)
