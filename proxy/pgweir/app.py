"""Wiring the parts together, and running them until they are told to stop."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from typing import Final

from pgweir.access.files import Files
from pgweir.admin.console.lobby import Lobby
from pgweir.admin.http import Http
from pgweir.admin.instance import VERSION, Instance
from pgweir.admin.pace import measure_lag
from pgweir.admin.shutdown import SHUTTING_DOWN
from pgweir.admin.systemd import notify
from pgweir.client.challenge import derive_ahead
from pgweir.config.document import ConfigError
from pgweir.config.model import Config
from pgweir.net.liveness import LIVENESS
from pgweir.net.sockets import Listener, describe_failure
from pgweir.net.tasks import spawn

log: Final = logging.getLogger("pgweir")


class StartError(Exception):
    pass


async def serve(config: Config, files: Files, read_again: Callable[[], Config]) -> None:
    instance = Instance(config, files, read_again)
    instance.reception.console = lobby = Lobby(instance)
    _take_signals(instance)
    LIVENESS.start(config.tcp_user_timeout)
    for work in (derive_ahead(files.plain_passwords()), measure_lag(instance.lags), instance.statistics.keep()):
        spawn(work)
    if files.identity is not None and config.client_tls_cert_file is None:
        log.info(
            "TLS uses a self-signed certificate, which clients cannot verify. To replace it, set client_tls_cert_file"
        )
    with contextlib.ExitStack() as stack:
        listeners = [Listener(address, instance.reception.serve) for address in config.listen_addresses()]
        for listener in listeners:
            await _open(listener, stack)
        if config.metrics is not None:  # last, so that no probe passes before clients can connect
            http = Listener(config.metrics, Http(instance).serve)
            await _open(http, stack)
            log.info("metrics on http://%s/metrics", http.address)
        log.info("%s listening on %s", VERSION, ", ".join(str(listener.address) for listener in listeners))
        notify("READY=1")
        await instance.shutdown.run()
        lobby.dismiss(SHUTTING_DOWN)


def _take_signals(instance: Instance) -> None:
    async def reload() -> None:
        with contextlib.suppress(ConfigError):  # it has been logged
            await instance.reloader.reload()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, lambda: spawn(reload()))
    loop.add_signal_handler(signal.SIGTERM, instance.shutdown.terminate)
    loop.add_signal_handler(signal.SIGINT, instance.shutdown.stop)


async def _open(listener: Listener, stack: contextlib.ExitStack) -> None:
    try:
        await listener.open()
    except OSError as error:
        raise StartError(f"cannot listen on {listener.address}: {describe_failure(error)}") from None
    stack.callback(listener.close)
