"""The ledger at work: a bank in the instance's first process, and an agent in each that has pools."""

import asyncio
import contextlib
import itertools
import math
import socket
import struct
import time
from collections import defaultdict
from typing import Final

from pgweir.config.address import Address
from pgweir.limits.allocator import Allocator
from pgweir.limits.messages import Demand, Grant, PermitHolder, backend_of
from pgweir.net.rpc import GoneError, RpcProxy
from pgweir.net.tasks import soon, spawn
from pgweir.server.login import ServerLogin

# Seconds between surveys: when a worker has nothing, while one goes unserved, and while idle connections matter.
URGENT: Final = 0.005
UNSETTLED: Final = 0.05
CALM: Final = 0.5
PER_ACCOUNT: Final = 0.0005  # and at least this, so that many pools do not keep the workers busy with them
RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)


class AllocatorService:
    def __init__(self, in_fleet: bool) -> None:
        self.allocator = Allocator()
        self.clients: dict[int, RpcProxy[AllocatorClient]] = {}
        self._in_fleet = in_fleet
        self._loop = asyncio.get_running_loop()
        self._due = False
        self._surveyed_at = -math.inf
        self._survey: asyncio.TimerHandle | None = None
        self._survey_at = math.inf

    def update(self, worker: int, demands: dict[int, Demand]) -> None:
        now = time.monotonic()
        for number, demand in demands.items():
            self.allocator.update((worker, number), demand, now)
        self.rebalance_soon()

    async def announce(self, server: Address, start_time: int, pid: int) -> bool:
        return await self.allocator.external.announce(server, start_time, pid)

    def rebalance_soon(self) -> None:
        if not self._due:
            self._due = True
            soon(self.rebalance)

    def rebalance(self) -> None:
        now, self._due = time.monotonic(), False
        before = {key for key, each in self.allocator.shares.items() if each.told is not None and each.told.denied}
        changed = self.allocator.rebalance(now)
        by_worker: defaultdict[int, dict[int, Grant]] = defaultdict(dict)
        for (worker, number), grant in changed.items():
            by_worker[worker][number] = grant
        for worker in by_worker.keys() & self.clients.keys():
            self.clients[worker].cast(AllocatorClient.apply_grants, by_worker[worker])
        shares = self.allocator.shares
        if any(grant.denied and key not in before and not shares[key].held for key, grant in changed.items()):
            self._survey_within(URGENT, now)
        elif self.allocator.unsettled:
            self._survey_within(UNSETTLED, now)
        elif self.allocator.watchful or (self._in_fleet and shares):
            self._survey_within(CALM, now)

    def _survey_within(self, pause: float, now: float) -> None:
        at = self._surveyed_at + max(pause, PER_ACCOUNT * len(self.allocator.shares))
        if at < self._survey_at:
            if self._survey is not None:
                self._survey.cancel()
            self._survey_at, self._survey = at, self._loop.call_later(max(at - now, 0), self._ask_everyone)

    def _ask_everyone(self) -> None:
        self._surveyed_at, self._survey_at = time.monotonic(), math.inf
        for worker in {worker for worker, _ in self.allocator.shares} & self.clients.keys():
            self.clients[worker].cast(AllocatorClient.survey)


class AllocatorClient:
    def __init__(
        self, worker: int, allocator_service: RpcProxy[AllocatorService], in_fleet: bool, in_own_process: bool
    ) -> None:
        self.worker = worker
        self.in_fleet = in_fleet
        self._allocator_service = allocator_service
        self._in_own_process = in_own_process
        self._counter = itertools.count()
        self._numbers: dict[PermitHolder, int] = {}
        self._holders: dict[int, PermitHolder] = {}
        self._active: set[PermitHolder] = set()  # those that the ledger has an account for
        self._noted: dict[PermitHolder, bool] = {}  # with whether a statement is wanted in any case

    def note(self, holder: PermitHolder, surveyed: bool = False) -> None:
        if not self._noted:
            soon(self._send)
        self._noted[holder] = surveyed or self._noted.get(holder, False)

    def survey(self) -> None:
        for holder in self._active:
            self.note(holder, True)

    def apply_grants(self, changed: dict[int, Grant]) -> None:
        now = time.monotonic()
        for number in changed.keys() & self._holders.keys():
            self._holders[number].apply_grant(changed[number], now)

    def dismiss(self, holder: PermitHolder) -> None:
        async def once_no_grant_can_come() -> None:
            await asyncio.sleep(0)
            with contextlib.suppress(GoneError):
                await self._allocator_service.call(AllocatorService.rebalance_soon)
            self._holders.pop(self._numbers.get(holder, -1), None)
            await asyncio.sleep(0)  # for its last statement
            self._numbers.pop(holder, None)

        spawn(once_no_grant_can_come())

    async def announce(self, holder: PermitHolder, place: Address, login: ServerLogin) -> bool:
        if self._in_own_process:
            # If this process dies, its query is cancelled, and what was pipelined behind that must not go on to commit.
            with contextlib.suppress(OSError):
                login.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        self.note(holder, True)
        self._send()
        pid = backend_of(login).pid
        try:
            return not self.in_fleet or await self._allocator_service.call(
                AllocatorService.announce, place, login.start_time, pid
            )
        except GoneError:
            return False

    def _send(self) -> None:
        noted, self._noted, now, demands = self._noted, {}, time.monotonic(), {}
        for holder, surveyed in noted.items():
            if holder not in self._numbers:
                self._numbers[holder] = next(self._counter)
                self._holders[self._numbers[holder]] = holder
            if (demand := holder.take_demand(now, surveyed)) is not None:
                demands[self._numbers[holder]] = demand
                (self._active.add if demand.target or demand.closing else self._active.discard)(holder)
        if demands:
            self._allocator_service.cast(AllocatorService.update, self.worker, demands)
