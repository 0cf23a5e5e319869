"""Running the pgweir command."""

import os
import subprocess
import sys

from support.logins import SECRET

COMMAND = [sys.executable, "-m", "pgweir"]


def environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")} | variables


def pgweir(*arguments, **variables):
    done = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=environment(**variables), check=False
    )
    said = done.stdout + done.stderr
    assert "hunter2" not in said and SECRET not in said and "Traceback" not in said, said
    return done
