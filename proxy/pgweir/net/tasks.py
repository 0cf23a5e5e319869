"""Scheduling work that nobody awaits. The native poller is made to yield, or it would go on waiting for sockets."""

import asyncio
from collections.abc import Callable, Coroutine

from pgweir.net.poller import yield_to_loop

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[object, None, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    yield_to_loop(task.get_loop())
    return task


def soon(callback: Callable[..., object], *arguments: object) -> None:
    loop = asyncio.get_running_loop()
    loop.call_soon(callback, *arguments)
    yield_to_loop(loop)
