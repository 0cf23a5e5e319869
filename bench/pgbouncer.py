"""PgBouncer as a child process, set up to do the same job as pgweir."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from pgweir.demo.postgres import Postgres, free_port

SETTINGS = """
[databases]
postgres = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {directory}/users.txt
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 10000
log_connections = 0
log_disconnections = 0
"""
TLS_SETTINGS = """
client_tls_sslmode = require
client_tls_cert_file = {path}
client_tls_key_file = {path}
"""


TRUST_SETTINGS = "auth_type = trust\nadmin_users = postgres\nmax_client_conn = 11000\n"


def find_pgbouncer() -> str:
    program = shutil.which(
        os.environ.get("PGWEIR_PGBOUNCER") or "pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin"
    )
    if program is None:
        sys.exit(
            "PgBouncer is not installed. Run `sudo apt-get install pgbouncer`, or set PGWEIR_PGBOUNCER to its path"
        )
    return os.path.abspath(program)


def pgbouncer_version() -> str:
    result = subprocess.run([find_pgbouncer(), "--version"], capture_output=True, text=True, check=True)
    return result.stdout.splitlines()[0]


def supports_prepared() -> bool:
    return [int(each) for each in re.findall("[0-9]+", pgbouncer_version())[:2]] >= [1, 21]


class PgBouncer:
    """A context manager for a PgBouncer process in transaction mode."""

    def __init__(
        self,
        postgres: Postgres,
        pool_size: int,
        cert_file: Path | None,
        extra_settings: str = "",
        server_port: int = 0,
        wrap: Callable[[str], str] | None = None,
    ) -> None:
        self.port = free_port()
        self._directory = Path(tempfile.mkdtemp(prefix="pgbouncer-", dir="/tmp"))
        settings = self._directory / "pgbouncer.ini"
        text = SETTINGS.format(
            server_port=server_port or postgres.port, port=self.port, directory=self._directory, pool_size=pool_size
        )
        text += "max_prepared_statements = 200\n" * supports_prepared()
        text += extra_settings
        if cert_file:
            text += TLS_SETTINGS.format(path=shutil.copy(cert_file, self._directory))
        settings.write_text(text)
        # Use the SCRAM secret: with a plain password, PgBouncer would derive the keys again at every login.
        psql = [str(postgres.programs / "psql"), "-XAtc", "SELECT rolpassword FROM pg_authid WHERE oid = 10"]
        secret = subprocess.run([*psql, postgres.url()], check=True, capture_output=True, text=True).stdout.strip()
        if "auth_type = trust" in extra_settings:  # without a client's SCRAM proof, it needs the password
            secret = postgres.password
        (self._directory / "users.txt").write_text(f'"postgres" "{secret}"\n')
        command = [wrap(find_pgbouncer()) if wrap else find_pgbouncer(), "--quiet", str(settings)]
        user = None
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self._directory, "nobody")
            if wrap:  # after a change of user, valgrind could not open its own pipes
                user = "nobody"
            else:
                command += ["--user", "nobody"]
        self.process = subprocess.Popen(command, user=user, cwd=self._directory)

    def __enter__(self) -> Self:
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.02)
        sys.exit("PgBouncer did not start")

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._directory)
