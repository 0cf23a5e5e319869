"""Running a function in a short-lived child process, so that the libraries that it imports do not stay in this one."""

import contextlib
import marshal
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def in_child(function: Callable[[], T]) -> T:
    """`function` returns plain data. If there can be no child, or it fails, it runs in this process."""
    if threading.active_count() == 1:  # as at start. A child could inherit a lock that another thread holds
        with contextlib.suppress(OSError, EOFError):
            result: T = marshal.loads(_result_of_child(function))
            return result
    return function()


def _result_of_child(function: Callable[[], Any]) -> bytes:
    reading, writing = os.pipe()
    with open(reading, "rb") as answer:
        with open(writing, "wb") as pipe:
            if not (child := os.fork()):
                try:
                    marshal.dump(function(), pipe)
                    pipe.flush()
                finally:
                    os._exit(0)
        result = answer.read()
    with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
        os.waitpid(child, 0)
    return result
