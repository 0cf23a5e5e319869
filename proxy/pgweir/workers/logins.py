"""Logins over all workers: an usher in the parent, and the way to it from each worker."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from pgweir.client.peers import ClientSlotRequest, SignalTarget, WorkerPeers
from pgweir.client.signals import signal_client, signal_targets
from pgweir.config.model import Config
from pgweir.credentials.database_auth import AuthResult
from pgweir.databases.group import Key
from pgweir.databases.registry import too_many_pools
from pgweir.databases.startup import StartupResult
from pgweir.login.limits import ClientLimits
from pgweir.net.rpc import GoneError, RpcProxy
from pgweir.runtime.instance import Instance
from pgweir.runtime.server import ProxyServer
from pgweir.runtime.shutdown import ANSWER_DEADLINE
from pgweir.server.cancel import DEADLINE as CANCEL_DEADLINE
from pgweir.wire.errors import PgError
from pgweir.wire.startup import Pairs


class LoginCoordinator:
    def __init__(self, instance: Instance) -> None:
        self.load: Counter[int] = Counter()  # each worker's clients and logins
        self._instance = instance
        self._client_limits = ClientLimits(instance.reloader.config)
        self._slots: defaultdict[int, Counter[ClientSlotRequest]] = defaultdict(Counter)
        self._pools: Counter[Key] = Counter()

    def configure(self, config: Config) -> None:
        self._client_limits.configure(config)

    def login_ended(self, worker: int) -> None:
        self.load[worker] -= 1

    def acquire_slot(self, worker: int, slot: ClientSlotRequest) -> None:
        if slot.pool is not None:
            self._client_limits.check_total()
            if slot.pool not in self._pools and len(self._pools) >= slot.max_pools:
                raise too_many_pools(self._instance.reloader.config)
        if not slot.exempt:
            self._client_limits.check_own_limits(slot.user, slot.database, slot.max_for_database)
        self._count(worker, slot, 1)

    def release_slot(self, worker: int, slot: ClientSlotRequest) -> None:
        self._count(worker, slot, -1)

    def forget(self, worker: int) -> None:
        for slot, count in list(self._slots[worker].items()):
            self._count(worker, slot, -count)
        del self._slots[worker], self.load[worker]

    async def cancel(self, key: bytes) -> None:
        await self._instance.call_all(_cancel, key, timeout=CANCEL_DEADLINE)

    async def signal_targets(self, login_ids: list[int]) -> dict[int, SignalTarget]:
        answers = await self._instance.call_all(_signal_targets, login_ids, timeout=ANSWER_DEADLINE)
        return {login_id: target for each in answers.values() for login_id, target in each.items()}

    async def signal(self, login_id: int, terminate: bool) -> None:
        await self._instance.call_all(_signal, login_id, terminate, timeout=CANCEL_DEADLINE)

    def tell_others(self, worker: int, job: Callable[..., None], arguments: tuple[object, ...]) -> None:
        for number, proxy in self._instance.proxies.items():
            if number != worker:
                proxy.cast(job, *arguments)

    async def startup_results(self, pool: Key, parameters: Pairs) -> list[StartupResult]:
        answers = await self._instance.call_all(_startup_cache, pool, parameters, timeout=ANSWER_DEADLINE)
        return [each for each in answers.values() if each is not None]

    def _count(self, worker: int, slot: ClientSlotRequest, change: int) -> None:
        self._client_limits.count(slot.user, slot.database, change)
        self._slots[worker][slot] += change
        if not self._slots[worker][slot]:
            del self._slots[worker][slot]
        if slot.pool is not None:
            self.load[worker] += change
            self._client_limits.clients += change
            self._pools[slot.pool] += change
            if not self._pools[slot.pool]:
                del self._pools[slot.pool]


class RemotePeers(WorkerPeers):
    def __init__(self, worker: int, count: int, login_coordinator: RpcProxy[LoginCoordinator]) -> None:
        self.count = count
        self.index = worker % count
        self._worker = worker
        self._login_coordinator = login_coordinator

    async def acquire_slot(self, slot: ClientSlotRequest) -> None:
        await self._login_coordinator.call(LoginCoordinator.acquire_slot, self._worker, slot)

    def release_slot(self, slot: ClientSlotRequest) -> None:
        self._login_coordinator.cast(LoginCoordinator.release_slot, self._worker, slot)

    async def cancel(self, key: bytes) -> None:
        with contextlib.suppress(GoneError):
            await self._login_coordinator.call(LoginCoordinator.cancel, key)

    async def signal_targets(self, login_ids: list[int]) -> dict[int, SignalTarget]:
        with contextlib.suppress(GoneError):
            return await self._login_coordinator.call(LoginCoordinator.signal_targets, login_ids)
        return {}

    async def signal(self, login_id: int, terminate: bool) -> None:
        with contextlib.suppress(GoneError):
            await self._login_coordinator.call(LoginCoordinator.signal, login_id, terminate)

    def share_login_outcome(self, address: str, user: bytes, passed: bool) -> None:
        self._login_coordinator.cast(LoginCoordinator.tell_others, self._worker, _take_verdict, (address, user, passed))

    def share_auth_result(self, pool: Key, auth_result: AuthResult) -> None:
        self._login_coordinator.cast(LoginCoordinator.tell_others, self._worker, _take_proof, (pool, auth_result))

    async def startup_results(self, pool: Key, parameters: Pairs) -> list[StartupResult]:
        return await self._login_coordinator.call(LoginCoordinator.startup_results, pool, parameters)


async def _cancel(proxy: ProxyServer, key: bytes) -> None:
    await proxy.login_handler.cancel(key)


def _signal_targets(proxy: ProxyServer, login_ids: list[int]) -> dict[int, SignalTarget]:
    return signal_targets(proxy.login_handler.client_registry, login_ids)


async def _signal(proxy: ProxyServer, login_id: int, terminate: bool) -> None:
    await signal_client(proxy.login_handler.client_registry, login_id, terminate)


def _take_verdict(proxy: ProxyServer, address: str, user: bytes, passed: bool) -> None:
    proxy.login_handler.throttle.learn(address, user, passed, time.monotonic())


def _take_proof(proxy: ProxyServer, pool: Key, auth_result: AuthResult) -> None:
    if (group := proxy.pool_registry.groups.get(pool)) is not None:
        with contextlib.suppress(PgError):  # it is older than one of this worker's
            proxy.login_handler.learn(group, auth_result)


def _startup_cache(proxy: ProxyServer, pool: Key, parameters: Pairs) -> StartupResult | None:
    group = proxy.pool_registry.groups.get(pool)
    if group is None:
        return None
    group.check_altered_defaults()
    return group.startup_cache.known(parameters)
