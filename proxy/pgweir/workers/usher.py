"""Logins over all workers: an usher in the parent, and the way to it from each worker."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from pgweir.access.realm import Proof
from pgweir.admin.instance import Instance
from pgweir.admin.relay import Relay
from pgweir.admin.shutdown import ANSWER_DEADLINE
from pgweir.client.capacity import Capacity
from pgweir.client.siblings import SeatWanted, Siblings, SignalTarget
from pgweir.client.signals import signal_client, signal_targets
from pgweir.cluster.admission import Admitted
from pgweir.cluster.cluster import too_many_pools
from pgweir.cluster.service import Key
from pgweir.config.model import Config
from pgweir.net.channel import GoneError, Port
from pgweir.server.cancel import DEADLINE as CANCEL_DEADLINE
from pgweir.wire.errors import PgError
from pgweir.wire.startup import Pairs


class Usher:
    def __init__(self, instance: Instance) -> None:
        self.load: Counter[int] = Counter()  # each worker's clients and logins
        self._instance = instance
        self._capacity = Capacity(instance.reloader.config)
        self._seats: defaultdict[int, Counter[SeatWanted]] = defaultdict(Counter)
        self._pools: Counter[Key] = Counter()

    def configure(self, config: Config) -> None:
        self._capacity.configure(config)

    def login_ended(self, worker: int) -> None:
        self.load[worker] -= 1

    def seat(self, worker: int, wanted: SeatWanted) -> None:
        if wanted.pool is not None:
            self._capacity.check_total()
            if wanted.pool not in self._pools and len(self._pools) >= wanted.most_pools:
                raise too_many_pools(self._instance.reloader.config)
        if not wanted.exempt:
            self._capacity.check_own_limits(wanted.user, wanted.database, wanted.most_for_database)
        self._count(worker, wanted, 1)

    def unseat(self, worker: int, wanted: SeatWanted) -> None:
        self._count(worker, wanted, -1)

    def forget(self, worker: int) -> None:
        for wanted, count in list(self._seats[worker].items()):
            self._count(worker, wanted, -count)
        del self._seats[worker], self.load[worker]

    async def cancel(self, key: bytes) -> None:
        await self._instance.each(_cancel, key, patience=CANCEL_DEADLINE)

    async def signal_targets(self, login_ids: list[int]) -> dict[int, SignalTarget]:
        answers = await self._instance.each(_signal_targets, login_ids, patience=ANSWER_DEADLINE)
        return {login_id: target for each in answers.values() for login_id, target in each.items()}

    async def signal(self, login_id: int, terminate: bool) -> None:
        await self._instance.each(_signal, login_id, terminate, patience=CANCEL_DEADLINE)

    def tell_others(self, worker: int, job: Callable[..., None], arguments: tuple[object, ...]) -> None:
        for number, relay in self._instance.relays.items():
            if number != worker:
                relay.tell(job, *arguments)

    async def admissions(self, pool: Key, parameters: Pairs) -> list[Admitted]:
        answers = await self._instance.each(_admission, pool, parameters, patience=ANSWER_DEADLINE)
        return [each for each in answers.values() if each is not None]

    def _count(self, worker: int, wanted: SeatWanted, change: int) -> None:
        self._capacity.count(wanted.user, wanted.database, change)
        self._seats[worker][wanted] += change
        if not self._seats[worker][wanted]:
            del self._seats[worker][wanted]
        if wanted.pool is not None:
            self.load[worker] += change
            self._capacity.clients += change
            self._pools[wanted.pool] += change
            if not self._pools[wanted.pool]:
                del self._pools[wanted.pool]


class Crewmates(Siblings):
    def __init__(self, worker: int, count: int, usher: Port[Usher]) -> None:
        self.count = count
        self.place = worker % count
        self._worker = worker
        self._usher = usher

    async def seat(self, wanted: SeatWanted) -> None:
        await self._usher.ask(Usher.seat, self._worker, wanted)

    def unseat(self, wanted: SeatWanted) -> None:
        self._usher.tell(Usher.unseat, self._worker, wanted)

    async def cancel(self, key: bytes) -> None:
        with contextlib.suppress(GoneError):
            await self._usher.ask(Usher.cancel, key)

    async def signal_targets(self, login_ids: list[int]) -> dict[int, SignalTarget]:
        with contextlib.suppress(GoneError):
            return await self._usher.ask(Usher.signal_targets, login_ids)
        return {}

    async def signal(self, login_id: int, terminate: bool) -> None:
        with contextlib.suppress(GoneError):
            await self._usher.ask(Usher.signal, login_id, terminate)

    def share_verdict(self, address: str, user: bytes, passed: bool) -> None:
        self._usher.tell(Usher.tell_others, self._worker, _take_verdict, (address, user, passed))

    def share_proof(self, pool: Key, proof: Proof) -> None:
        self._usher.tell(Usher.tell_others, self._worker, _take_proof, (pool, proof))

    async def admissions(self, pool: Key, parameters: Pairs) -> list[Admitted]:
        return await self._usher.ask(Usher.admissions, pool, parameters)


async def _cancel(relay: Relay, key: bytes) -> None:
    await relay.reception.cancel(key)


def _signal_targets(relay: Relay, login_ids: list[int]) -> dict[int, SignalTarget]:
    return signal_targets(relay.reception.roster, login_ids)


async def _signal(relay: Relay, login_id: int, terminate: bool) -> None:
    await signal_client(relay.reception.roster, login_id, terminate)


def _take_verdict(relay: Relay, address: str, user: bytes, passed: bool) -> None:
    relay.reception.throttle.learn(address, user, passed, time.monotonic())


def _take_proof(relay: Relay, pool: Key, proof: Proof) -> None:
    if (service := relay.cluster.services.get(pool)) is not None:
        with contextlib.suppress(PgError):  # it is older than one of this worker's
            relay.reception.learn(service, proof)


def _admission(relay: Relay, pool: Key, parameters: Pairs) -> Admitted | None:
    service = relay.cluster.services.get(pool)
    if service is None:
        return None
    service.follow_defaults()
    return service.admission.known(parameters)
