"""The one connection to a server that is kept for logins, so that a full pool cannot block them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Final, Protocol, TypeVar

from pgweir.net.tasks import spawn
from pgweir.server.login import Account, Attempt, Login, log_in
from pgweir.server.route import Route
from pgweir.wire.errors import CONNECTION_FAILURE, PgError, own_error
from pgweir.wire.startup import Pairs

T = TypeVar("T")

KEPT: Final = 30.0  # seconds that auth_query's connection stays open
OUTAGE: Final = 1.0  # seconds for which a failure to connect also answers those queued behind it
ROOM_DEADLINE: Final = 10.0
PARAMETERS: Final[Pairs] = ((b"application_name", b"pgweir login"), (b"statement_timeout", b"5s"))


class Room(Protocol):
    """The cap on a server's connections, of which one is kept for the desk."""

    def reserve_is_free(self) -> bool: ...

    def take(self) -> bool: ...

    def free(self) -> None: ...

    def share_out(self) -> None: ...


class Desk:
    """Jobs take turns. Only a job may call `connect`, `kept` and `close`."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._turn = asyncio.Lock()
        self._strangers = asyncio.Lock()
        self._open: tuple[Account, Login] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._outages: dict[Route, tuple[float, PgError]] = {}
        self._stalled: dict[tuple[Route, bytes], PgError] = {}  # by database

    @property
    def is_open(self) -> bool:
        return self._open is not None or self._turn.locked()

    async def run(self, job: Callable[[], Coroutine[None, None, T]], familiar: bool) -> T:
        """A `familiar` job waits for one stranger's at most, so a flood of guesses does not hold it up."""
        async with contextlib.nullcontext() if familiar else self._strangers:
            await self._turn.acquire()
            task = asyncio.create_task(job())
            task.add_done_callback(self._next)
            return await asyncio.shield(task)  # a job that was cut short could leave its backend behind

    def kept(self, account: Account) -> Login | None:
        if self._open is None or self._open[0] != account or self._open[1].stream.ended.is_set():
            return None
        return self._open[1]

    async def connect(self, account: Account, attempt: Attempt) -> Login:
        until, failure = self._outages.get(account.route, (0.0, None))
        if failure is not None and time.monotonic() < until:
            raise failure.anew()
        if (failure := self._stalled.get((account.route, account.database))) is not None:
            raise failure.anew()
        await self.close()
        await self._await_room()
        try:
            login = await log_in(account, PARAMETERS, attempt)
        except PgError as error:
            if attempt.stalled and self._room.take():  # so that logins to other databases can go on
                self._stalled[account.route, account.database] = error.anew()
                spawn(self._see_off(account, attempt))
            elif error.code == CONNECTION_FAILURE:
                await attempt.see_off()
                self._outages[account.route] = (time.monotonic() + OUTAGE, error.anew())
            raise
        self._open = (account, login)
        self._timer = asyncio.get_running_loop().call_later(KEPT, lambda: spawn(self.run(self.close, True)))
        return login

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._open is not None:
            (_, login), self._open = self._open, None
            await login.hang_up()

    async def _await_room(self) -> None:
        """After a reload, the pools may still have to give it up."""
        until = time.monotonic() + ROOM_DEADLINE
        while not self._room.reserve_is_free():
            if time.monotonic() > until:
                raise own_error(CONNECTION_FAILURE, "max_server_connections leaves no room to check a login yet")
            await asyncio.sleep(0.02)

    async def _see_off(self, account: Account, attempt: Attempt) -> None:
        await attempt.see_off()
        del self._stalled[account.route, account.database]
        self._room.free()
        self._room.share_out()

    def _next(self, task: asyncio.Task[T]) -> None:
        self._turn.release()
        if not task.cancelled():
            task.exception()  # its client may have gone
