"""A worker process. Its parent hands it clients' sockets, and lends it room for server connections."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import signal
import socket
import sys
from dataclasses import dataclass, field
from typing import Final

import uvloop

from pgweir.auth import mock
from pgweir.config.model import Config
from pgweir.console.server import ConsoleServer
from pgweir.credentials.loaded_config import LoadedConfig, Rules
from pgweir.databases.registry import PoolRegistry
from pgweir.limits.service import AllocatorClient, AllocatorService
from pgweir.login.limits import ClientLimits
from pgweir.net import tls
from pgweir.net.connection_info import ConnectionInfo
from pgweir.net.keepalive import KEEPALIVE
from pgweir.net.listening import ACCEPT_BATCH
from pgweir.net.peer import peer_of
from pgweir.net.poller import watch_listener
from pgweir.net.rpc import RpcChannel
from pgweir.net.shared_memory import SharedState
from pgweir.net.tasks import spawn
from pgweir.runtime import daemon
from pgweir.runtime.instance import Instance
from pgweir.runtime.logs import keep_off_stderr, open_log_file
from pgweir.runtime.server import ProxyServer, configure_process
from pgweir.runtime.shutdown import STOP_DEADLINE
from pgweir.workers.logins import LoginCoordinator, RemotePeers

PR_SET_PDEATHSIG: Final = 1
GROUP_SIGNAL_GRACE: Final = 0.5
NUMBERS_PER_GENERATION: Final = 10**9  # of connections, for each round of replacements


@dataclass(frozen=True)
class WorkerConfig:
    number: int
    count: int
    config: Config
    to_stderr: bool
    rules: Rules  # their files may have changed since the last reload
    mock_key: bytes = field(repr=False)
    certificate: list[bytes] = field(repr=False)


class Worker:
    def __init__(self, channel: RpcChannel, handoff_socket: socket.socket, shared_file: int) -> None:
        self._channel = channel
        self._handoff_socket = handoff_socket
        self._shared_file = shared_file
        self._login_coordinator = channel.proxy_for(LoginCoordinator)

    def start(self, worker_config: WorkerConfig) -> None:
        """Raises ConfigError or StartError."""
        config, channel, self._number = worker_config.config, self._channel, worker_config.number
        mock.KEY[:], tls.OWN_CERTIFICATE[:] = worker_config.mock_key, worker_config.certificate
        generation, index = divmod(worker_config.number, worker_config.count)
        ConnectionInfo.numbers = itertools.count(generation * NUMBERS_PER_GENERATION + index + 1, worker_config.count)
        if not worker_config.to_stderr:
            keep_off_stderr()
        loaded = LoadedConfig(config, worker_config.rules)
        if config.run_as is not None:
            daemon.drop_privileges(config.run_as)
        if sys.platform == "linux":  # which reaches even a worker that is stuck; a change of user would clear it
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        configure_process(config, open_log_file(config))
        allocator_client = AllocatorClient(
            worker_config.number, channel.proxy_for(AllocatorService), config.fleet is not None, True
        )
        worker_peers = RemotePeers(worker_config.number, worker_config.count, self._login_coordinator)
        pool_registry = PoolRegistry(
            config, loaded, allocator_client, SharedState(self._shared_file, worker_config.number, worker_config.count)
        )
        self._proxy = ProxyServer(pool_registry, loaded, channel.proxy_for(ClientLimits), worker_peers)
        ConsoleServer(self._proxy, channel.proxy_for(Instance))
        channel.register(self._proxy, allocator_client)
        daemon.freeze_gc()
        loop = asyncio.get_running_loop()
        watch_listener(loop, self._handoff_socket.fileno(), self._receive_clients)
        loop.add_signal_handler(signal.SIGTERM, lambda: spawn(self._on_sigterm()))

    def ping(self) -> None:
        """That it does is the answer."""

    def _receive_clients(self) -> None:
        for _ in range(ACCEPT_BATCH):
            try:
                data, descriptors, _, _ = socket.recv_fds(self._handoff_socket, 1, 1)
            except BlockingIOError:
                return
            if not data:
                watch_listener(asyncio.get_running_loop(), self._handoff_socket.fileno(), None)
                return
            spawn(self._serve(descriptors))

    async def _serve(self, descriptors: list[int]) -> None:
        """There is none if this process has too many files open."""
        for descriptor in descriptors:
            sock = socket.socket(fileno=descriptor)
            try:
                sock.set_inheritable(False)
                sock.setblocking(False)
                peer = peer_of(sock, sock.getpeername())
            except OSError:  # it has hung up
                sock.close()
            else:
                if peer.address is not None:
                    KEEPALIVE.track(sock)
                await self._proxy.login_handler.serve(sock, peer)
        self._login_coordinator.cast(LoginCoordinator.login_ended, self._number)

    async def _on_sigterm(self) -> None:
        """A service manager sends SIGTERM to every process, and then it is for the parent to drain."""
        await asyncio.sleep(GROUP_SIGNAL_GRACE)
        if not self._proxy.draining:
            self._channel.proxy_for(Instance).cast(_unregister_worker, self._number)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._proxy.close_everything(), STOP_DEADLINE)
            self._channel.close()


def _unregister_worker(instance: Instance, number: int) -> None:
    instance.workers.proxies.pop(number, None)


async def _run(rpc_socket: socket.socket, handoff_socket: socket.socket, shared_file: int) -> None:
    channel = await RpcChannel.over(rpc_socket)
    handoff_socket.setblocking(False)
    channel.register(Worker(channel, handoff_socket, shared_file))
    await channel.run()


def main() -> None:
    rpc_socket, handoff_socket, shared_file = descriptors = [int(each) for each in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # they are for the parent; ignoring them would pass to password_command
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    uvloop.run(_run(socket.socket(fileno=rpc_socket), socket.socket(fileno=handoff_socket), shared_file))
