"""The COPY workload, which pgbench cannot run. Each client is a psql that copies the same rows repeatedly."""

import math
import subprocess
import tempfile
from pathlib import Path

from pgweir.demo.postgres import Postgres

ROWS = "SELECT * FROM pgbench_accounts WHERE aid <= 10000"
SCHEMA = "CREATE UNLOGGED TABLE inbox (LIKE pgbench_accounts)"
REPEATS = 40  # for each client and second


def copy(postgres: Postgres, port: int, direction: str, clients: int, seconds: float) -> int:
    """Returns the number of COPYs."""
    repeats = math.ceil(REPEATS * seconds)
    with tempfile.TemporaryDirectory() as directory:
        rows, script = Path(directory, "rows"), Path(directory, "script")
        rows.write_text("".join(f"{aid}\t1\t0\t{'':84}\n" for aid in range(10_000)))
        # The server parses the rows and stores none, or it would fill the disk.
        line = f"COPY ({ROWS}) TO STDOUT;" if direction == "out" else f"\\copy inbox FROM '{rows}' WHERE aid < 0"
        script.write_text(f"{line}\n" * repeats)
        command = [
            str(postgres.programs / "psql"),
            "-Xqv",
            "ON_ERROR_STOP=1",
            "-f",
            str(script),
            f"{postgres.url(port=port)}?sslmode=disable",
        ]
        running = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(clients)]
        if [each.wait() for each in running] != [0] * clients:
            raise RuntimeError("psql failed")
    return clients * repeats
