"""The `pgweir top` command: it polls the console and redraws the screen."""

import asyncio
import contextlib
import os
import signal
import sys
import termios
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from pgweir.cli.console_link import ConsoleError, ConsoleLink
from pgweir.cli.top_screen import Snapshot, screen


async def watch(link: ConsoleLink, interval: float, once: bool) -> None:
    """Raises ConsoleError only if the first poll fails. Later failures are shown, since pgweir may be restarting."""
    terminal = Console(highlight=False, markup=False, emoji=False)
    before, latest, error_text = None, await _read(link), ""
    if once or not terminal.is_terminal or terminal.is_dumb_terminal:
        terminal.width = terminal.width if terminal.is_terminal else 160
        terminal.print(screen(link.address, None, latest, "", terminal.width, None))
        link.close()
        return

    def draw() -> None:
        live.update(screen(link.address, before, latest, error_text, terminal.width, terminal.height), refresh=True)

    async def poll() -> None:
        nonlocal before, latest, error_text
        while True:
            draw()
            await asyncio.sleep(interval)
            try:
                before, latest, error_text = latest, await _read(link), ""
            except ConsoleError as error:
                error_text = str(error)

    loop = asyncio.get_running_loop()
    with Live(console=terminal, screen=True, auto_refresh=False) as live, contextlib.suppress(asyncio.CancelledError):
        polling = asyncio.create_task(poll())
        loop.add_signal_handler(signal.SIGWINCH, draw)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, polling.cancel)
        with _quitting_on_q(polling):
            await polling
    link.close()


async def _read(link: ConsoleLink) -> Snapshot:
    tables = [await link.show(name) for name in ("LOAD", "WAITERS", "HOLDERS", "PINS", "FLEET", "HOSTS")]
    return Snapshot(*tables)


@contextlib.contextmanager
def _quitting_on_q(task: asyncio.Task[None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return

    def pressed() -> None:
        typed = os.read(keys, 100)
        if not typed or b"q" in typed.lower():
            task.cancel()

    keys, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    mode = termios.tcgetattr(keys)
    tty.setcbreak(keys)
    loop.add_reader(keys, pressed)
    try:
        yield
    finally:
        loop.remove_reader(keys)
        termios.tcsetattr(keys, termios.TCSADRAIN, mode)
