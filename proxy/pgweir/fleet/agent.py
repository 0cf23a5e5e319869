"""Taking part in a fleet: staying connected, reporting, and serving as a steward."""

import asyncio
import contextlib
import logging
import math
import os
import random
import secrets
import socket
import time
from collections.abc import Coroutine
from typing import Final

from pgweir.config.model import Config
from pgweir.config.url import ServerUrl
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.fleet import messages
from pgweir.fleet.connect import open_control, way_to
from pgweir.fleet.control import DEADLINE, FAILURES, SPLIT, ControlConnection, UnfitError
from pgweir.fleet.coordinator import Coordinator
from pgweir.fleet.lease import Lease
from pgweir.fleet.member import GIVE_UP_AFTER, MemberState
from pgweir.fleet.messages import COORDINATORS, EVERYONE, HOME, Envelope, FleetStatus, MemberList, Message
from pgweir.health.view import UNPROBED_VIEW, RoutingState, Views
from pgweir.limits.service import AllocatorService
from pgweir.net.asyncpg_client import explain
from pgweir.net.tasks import spawn
from pgweir.pool.backoff import Backoff

log: Final = logging.getLogger("pgweir")

MEMBER_HEARTBEAT: Final = 0.4
COORDINATOR_HEARTBEAT: Final = 0.2
SHORTEST_ROUND: Final = 0.002  # and a multiple of the last one's work, so that a large fleet is dealt with in batches
LONGEST_BACKOFF: Final = 1.0
FIRST_TRY: Final = 5.0  # for which the start waits, so that an unfit fleet.url can stop it
REMEMBERS_AFTER: Final = 2.0  # as a steward; before that it knows of no backends that members have left behind
GUESSED_FOR: Final = 30.0
VISIT_PAUSE: Final = 1.0


class FleetAgent:
    def __init__(self, config: Config, loaded: LoadedConfig, allocator_service: AllocatorService) -> None:
        assert config.fleet is not None
        label = f"{socket.gethostname()}:{os.getpid()}".encode("ascii", "replace").decode()
        self.member = MemberState(secrets.token_hex(8), label, config.fleet.max_server_connections)
        self._config, self._loaded, self._allocator_service = config, loaded, allocator_service
        self._woken = asyncio.Event()
        self.lease = allocator_service.allocator.external = Lease(
            self.member, allocator_service.allocator, self._woken.set
        )
        self._views: Views = {}
        self._moved = asyncio.Event()
        self._legacy, self._moved_at = FleetStatus(), -math.inf
        self._url = self._place.at(self._place.address)  # of the host on which it meets
        self.lease.meet_at(self._url.address)
        self.lease.count_probes(config.probed_servers)
        self._control: ControlConnection | None = None
        self._coordinator: Coordinator | None = None
        self._coordinator_since = math.inf  # over this connection
        self._remembers = False
        self._guessed: set[int] = set()
        self._outbox: list[Envelope] = []
        self._roll: asyncio.Future[MemberList] | None = None
        self._first_try: asyncio.Future[UnfitError | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Raises UnfitError. If the server is merely away, it goes on trying."""
        self._tasks = [spawn(self._stay_connected()), spawn(self._visit_other_servers())]
        await asyncio.wait([self._first_try], timeout=FIRST_TRY)
        if not self._first_try.done():
            self._note_trouble(f"{self._url.address}: no answer within {FIRST_TRY:g} s")
        elif (error := self._first_try.result()) is not None:
            raise error

    async def leave(self) -> None:
        self.member.leaving = True
        self._allocator_service.rebalance()
        self._woken.set()
        if self._control is not None:
            await asyncio.wait(self._tasks[:1], timeout=DEADLINE / 2)
        for task in self._tasks:
            task.cancel()

    def configure(self, config: Config, loaded: LoadedConfig) -> None:
        assert config.fleet is not None
        self._config, self._loaded = config, loaded
        self.member.cap = config.fleet.max_server_connections
        self._woken.set()
        self.on_hosts_changed(self._views)

    def on_hosts_changed(self, views: Views) -> None:
        """Of several hosts, it meets on the latest that has been written to."""
        self._views, before, place = views, self._url, self._place
        primaries = [
            each for each in place.addresses if views.get(each.server, UNPROBED_VIEW).routing is RoutingState.WRITES
        ]
        self._url = place.at(
            next(iter(primaries), before.address if before.address in place.addresses else place.address)
        )
        if (before.address, before.database) != (self._url.address, self._url.database):
            self.lease.meet_at(self._url.address)
            if place.is_multi_host and before.address.server != self._url.address.server:
                self.member.on_disconnected()
                self.member.rename({HOME: str(before.address.server), str(self._url.address.server): HOME})
                self._legacy, self._moved_at = self.member.status, time.monotonic()
            self._moved.set()
            self._woken.set()
        self.lease.count_probes(self._config.probed_servers)

    def shown(self, server: str) -> str:
        return server or str(self._url.address.server)

    async def list_members(self) -> MemberList | None:
        """None if the leader does not answer."""
        if self._roll is None or self._roll.done():
            self._roll = asyncio.get_running_loop().create_future()
        roll, self._outbox = self._roll, [(COORDINATORS, messages.ListMembers(member=self.member.name))]
        self._woken.set()
        await asyncio.wait([roll], timeout=0 if self._control is None else DEADLINE / 2)
        return roll.result() if roll.done() else None

    @property
    def _place(self) -> ServerUrl:
        assert self._config.meeting_place is not None
        return self._config.meeting_place

    async def _stay_connected(self) -> None:
        backoff = Backoff()
        while not self.member.leaving:
            unfit = None
            self._moved.clear()
            try:
                await self._until_moved(self._join(backoff))
            except UnfitError as error:
                unfit = error
                self._note_trouble(f"fleet.url: {error}")
            except FAILURES as error:
                self._note_trouble(f"{self._url.address}: {explain(error)}")
            except Exception:
                log.exception("internal error")
            finally:
                self._hang_up()
            if not self._first_try.done():
                self._first_try.set_result(unfit)
            if not self.member.leaving:
                backoff.failed(time.monotonic(), random.random())
                await self._until_moved(asyncio.sleep(min(backoff.delay, LONGEST_BACKOFF) * (1 - random.random() / 2)))

    async def _until_moved(self, work: Coroutine[None, None, None]) -> None:
        """A connect to the former meeting place could take long."""
        working, moved = asyncio.create_task(work), asyncio.create_task(self._moved.wait())
        try:
            await asyncio.wait([working, moved], return_when=asyncio.FIRST_COMPLETED)
        finally:
            moved.cancel()
            if working.cancel():
                self._hang_up()  # or asyncpg would send the server a cancel
                working.add_done_callback(lambda task: task.cancelled() or task.exception())
        if working.done():
            working.result()

    async def _join(self, backoff: Backoff) -> None:
        view = self._views.get(self._url.address.server, UNPROBED_VIEW)
        if self._place.is_multi_host and view.routing is not RoutingState.WRITES:
            raise ConnectionError(view.obstacle)
        self._control = await open_control(self._config, self._loaded, self._url, True)
        await self._take_part(self._control, backoff)

    def _note_trouble(self, trouble: str) -> None:
        if trouble != self.lease.trouble:
            log.warning("fleet: no control connection, so no server connection is opened: %s", trouble)
        self.lease.trouble = trouble

    def _hang_up(self) -> None:
        if self._control is not None:
            self._control.abort()
        self._control, self._coordinator_since = None, math.inf
        if self._coordinator is not None:
            self._coordinator.term = ""
        self.member.on_disconnected()
        self._allocator_service.rebalance()

    async def _take_part(self, control: ControlConnection, backoff: Backoff) -> None:
        if control.start_time != self.lease.start_time:  # process ids mean nothing after a restart
            self.lease.start_time, self._coordinator, self._remembers = control.start_time, None, False
            if self._config.probed_servers:  # another of them may now be the one on which it meets
                self.lease.meet_at(self._url.address)
                self.lease.count_probes(self._config.probed_servers)
            if (
                self._place.is_multi_host and self._moved_at + GIVE_UP_AFTER < time.monotonic()
            ):  # the standbys have not restarted
                held = self.member.status.held | {HOME: 0}
                self._legacy = self.member.status.model_copy(update={"held": held})
                self._moved_at = time.monotonic()
        if await control.meets_elsewhere():
            log.warning("fleet: %s", SPLIT)
        for addressee in (EVERYONE, self.member.name):
            await control.listen(addressee, self._hear)
        beat_at = -math.inf
        while True:
            if (began := time.monotonic()) >= beat_at:
                await self._beat(control)
                if not self.member.may_open(time.monotonic()) or not self._allocator_service.allocator.shares:
                    self._woken.set()  # no survey would bring the ledger up to date
                self.member.in_touch(began)
                beat_at = began + (MEMBER_HEARTBEAT if self._coordinator is None else COORDINATOR_HEARTBEAT)
            # Not before the first beat: once it is ready, the only other steward may be stopped.
            if not self._first_try.done():
                self._first_try.set_result(None)
            if self.lease.trouble:
                log.info("fleet: joined on %s as %s", self._url.address, self.member.label)
                self.lease.trouble = ""
                backoff.succeeded()
            leaving, worked = self.member.leaving, await self._exchange(control)
            if leaving:
                await control.close()
                return
            await asyncio.sleep(max(SHORTEST_ROUND, 4 * worked))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(beat_at - time.monotonic()):
                    await self._woken.wait()

    async def _exchange(self, control: ControlConnection) -> float:
        """Returns the seconds that deciding took."""
        began = time.monotonic()
        if self._woken.is_set():
            self._allocator_service.rebalance()
        self._woken.clear()
        envelopes, self._outbox = self._outbox, []
        if (report := self.member.report()) is not None:
            envelopes.append((COORDINATORS, report))
        if self._coordinator is not None:
            envelopes += self._coordinator.decide(began)
        worked = time.monotonic() - began
        if envelopes:
            await control.send(envelopes)
        if report is not None:
            self.lease.delivered(report)
            self._allocator_service.rebalance()
        return worked

    async def _beat(self, control: ControlConnection) -> None:
        if doubted := set(self.lease.doubted):
            ended = doubted - (await control.look(doubted))[1]
            self.lease.doubted -= ended
        if self._coordinator_since == math.inf:
            if not await control.try_to_coordinate():
                self._coordinator, self._remembers = None, False
                return
            self._coordinator, self._coordinator_since = (
                self._coordinator or Coordinator(self.member.name),
                time.monotonic(),
            )
            self._coordinator.inherit(self._legacy, self._moved_at)
            await control.listen(COORDINATORS, self._hear_as_steward)
            await control.send([(EVERYONE, messages.ReportRequest())])
        coordinator = self._coordinator
        assert coordinator is not None
        self._remembers = self._remembers or time.monotonic() - self._coordinator_since > REMEMBERS_AFTER
        if not coordinator.term and await control.try_to_lead():
            if not self._remembers:
                self._guessed = await control.older_queries()
                coordinator.suspect(HOME, self._guessed, time.monotonic() + GUESSED_FOR)
            coordinator.lead(secrets.token_hex(8))
        watched, expected = set(coordinator.watched(HOME)), coordinator.members()
        members, alive = await control.look(watched)
        self._guessed &= watched
        if self._guessed:
            alive -= self._guessed - await control.older_queries()
        coordinator.saw_ended(HOME, watched - alive, time.monotonic())
        coordinator.saw_members(members, expected, time.monotonic())

    async def _visit_other_servers(self) -> None:
        """Through the slot that is kept spare there, while members have left backends behind."""
        while True:
            await asyncio.sleep(VISIT_PAUSE)
            coordinator = self._coordinator
            for server in coordinator.servers() - {HOME} if coordinator is not None and coordinator.term else ():
                assert coordinator is not None
                if (watched := set(coordinator.watched(server))) and (url := way_to(self._config, server)) is not None:
                    with contextlib.suppress(*FAILURES):
                        coordinator.saw_ended(server, watched - await self._alive_on(url, watched), time.monotonic())

    async def _alive_on(self, url: ServerUrl, pids: set[int]) -> set[int]:
        control = await open_control(self._config, self._loaded, url, False)
        try:
            return (await control.look(pids))[1]
        finally:
            control.abort()

    def _hear(self, message: Message, sender: int) -> None:
        if isinstance(message, FleetStatus):
            self._remark_on(self.member.status, message)
        if isinstance(message, MemberList) and self._roll is not None and not self._roll.done():
            self._roll.set_result(message)
        self.member.receive(message)
        self._hear_as_steward(message, sender)

    def _hear_as_steward(self, message: Message, sender: int) -> None:
        if self._coordinator is not None:
            self._coordinator.receive(message, sender, time.monotonic())
        self._woken.set()

    def _remark_on(self, before: FleetStatus, now: FleetStatus) -> None:
        if now.cap != now.highest_cap and (now.cap, now.highest_cap) != (before.cap, before.highest_cap):
            text = "fleet: its members disagree on max_server_connections (from %d to %d), so all keep to the lower"
            log.warning(text, now.cap, now.highest_cap)
        if now.cap < now.needed and (now.cap, now.needed) != (before.cap, before.needed):
            log.warning("fleet: %s", messages.too_small(now.cap, now.members, now.needed))
