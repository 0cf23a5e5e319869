"""Wiring the parts together, and running them until they are told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable
from typing import Final

import uvloop

from pgweir.access.files import Files
from pgweir.admin import process
from pgweir.admin.console.lobby import Lobby
from pgweir.admin.http import Http
from pgweir.admin.instance import VERSION, Instance
from pgweir.admin.logs import audit, open_log_file
from pgweir.admin.pace import measure_lag
from pgweir.admin.process import StartError
from pgweir.admin.reload import configure_process
from pgweir.admin.shutdown import SHUTTING_DOWN
from pgweir.admin.systemd import inherited_sockets, notify
from pgweir.admin.upkeep import keep_up
from pgweir.config.address import Address
from pgweir.config.document import ConfigError
from pgweir.config.model import Config
from pgweir.config.source import Source
from pgweir.net.listening import UNUSABLE, Listener, Serve
from pgweir.net.sockets import describe_failure
from pgweir.net.tasks import spawn

log: Final = logging.getLogger("pgweir")


def run(source: Source, files: Files, background: bool = False, patient_interrupt: bool = False) -> None:
    """Raises StartError or ConfigError. `patient_interrupt`: SIGINT waits for the servers, as PgBouncer's does."""
    config, inherited = source.config, inherited_sockets()
    if config.run_as is not None:
        process.become(config.run_as)
    started = process.go_to_background() if background else lambda: None
    with process.pid_file(config.pid_file):
        uvloop.run(_serve(source, files, inherited, started, patient_interrupt))


async def _serve(
    source: Source, files: Files, inherited: list[socket.socket], started: Callable[[], None], patient_interrupt: bool
) -> None:
    config = source.config
    configure_process(config, files, open_log_file(config))
    instance = Instance(source, files)
    instance.reception.console = lobby = Lobby(instance)
    _take_signals(instance, patient_interrupt)
    for work in (measure_lag(instance.lags), instance.statistics.keep(), keep_up(instance.cluster)):
        spawn(work)
    if files.identity is not None and config.client_tls_cert_file is None:
        log.info(
            "TLS uses a self-signed certificate, which clients cannot verify. To replace it, set client_tls_cert_file"
        )
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as ports:
        listeners = [Listener.around(sock, instance.reception.serve, config) for sock in inherited]
        for listener in listeners:
            (stack if listener.address.is_unix else ports).callback(listener.close)
        taken: set[tuple[str, int]] = set()
        for address in [] if inherited else config.listen_addresses():
            listeners += await _open(
                address, instance.reception.serve, config, stack if address.is_unix else ports, taken
            )
        instance.shutdown.close_ports = ports.close
        if config.metrics is not None:  # last, so that no probe passes before clients can connect
            for http in await _open(config.metrics, Http(instance).serve, config, stack, set()):
                log.info("metrics on http://%s/metrics", http.address)
        log.info("%s listening on %s", VERSION, ", ".join(str(listener.address) for listener in listeners))
        notify("READY=1")
        started()
        await instance.shutdown.run()
    lobby.dismiss(SHUTTING_DOWN)


def _take_signals(instance: Instance, patient_interrupt: bool) -> None:
    async def reload() -> None:
        with contextlib.suppress(ConfigError):  # it has been logged
            await instance.reloader.reload()

    def pause(paused: bool) -> None:
        audit.info("a signal has %s every database", "paused" if paused else "resumed")
        instance.cluster.pause(None, paused)
        spawn(instance.cluster.close_desks())

    loop, shutdown = asyncio.get_running_loop(), instance.shutdown
    loop.add_signal_handler(signal.SIGHUP, lambda: spawn(reload()))
    loop.add_signal_handler(signal.SIGTERM, shutdown.signalled, shutdown.drain)
    loop.add_signal_handler(
        signal.SIGINT, shutdown.signalled, shutdown.wait_for_servers if patient_interrupt else shutdown.stop
    )
    loop.add_signal_handler(signal.SIGQUIT, shutdown.stop)
    loop.add_signal_handler(signal.SIGUSR1, pause, True)
    loop.add_signal_handler(signal.SIGUSR2, pause, False)


async def _open(
    address: Address, serve: Serve, config: Config, stack: contextlib.ExitStack, taken: set[tuple[str, int]]
) -> list[Listener]:
    """None where every address of both families is wanted, and the machine has no IPv6."""
    listener = Listener(address, serve, config)
    stack.callback(listener.close)
    try:
        await listener.open(taken)
    except OSError as error:
        if error.errno in UNUSABLE and address.host == "::" and Address("0.0.0.0", address.port) in config.listen:
            return []
        raise StartError(f"cannot listen on {address}: {describe_failure(error)}") from None
    return [listener]
