"""Scheduling work that nobody awaits."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[object, None, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


def soon(callback: Callable[..., object], *arguments: object) -> None:
    asyncio.get_running_loop().call_soon(callback, *arguments)
