"""`python -m pgweir.demo.load PROCESSES`: runs the demo's workload against DATABASE_URL until it is stopped."""

import asyncio
import contextlib
import math
import multiprocessing
import os
import signal
import sys
from collections import Counter
from multiprocessing.connection import wait
from typing import Final

import asyncpg

from pgweir.demo import worker

NAMES: Final = ("web", "web", "api", "jobs")


async def _prepare(url: str) -> None:
    connection = await asyncpg.connect(url)
    await connection.execute(worker.SCHEMA)
    await connection.close()


async def _work(url: str) -> None:
    async with contextlib.AsyncExitStack() as kept_open:
        threads = [worker.handle_requests(url, math.inf, Counter(), kept_open) for _ in range(worker.CONNECTIONS)]
        await asyncio.gather(*threads)


def _run(url: str, name: str) -> None:
    asyncio.run(_work(f"{url}{'&' if '?' in url else '?'}application_name={name}"))


def main(url: str, count: int) -> None:
    asyncio.run(_prepare(url))
    names = [NAMES[number % len(NAMES)] for number in range(count)]
    processes = [multiprocessing.Process(target=_run, args=(url, name), daemon=True) for name in names]
    for process in processes:
        process.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a normal exit also ends the daemon processes
    wait([process.sentinel for process in processes])
    sys.exit("a process has failed")


if __name__ == "__main__":
    main(os.environ["DATABASE_URL"], int(sys.argv[1]))
