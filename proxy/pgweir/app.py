"""Wiring the parts together, and running them until a signal comes."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from pgweir import __version__
from pgweir.access.files import Files
from pgweir.admin.metrics import Metrics
from pgweir.client import connection
from pgweir.client.challenge import derive_ahead
from pgweir.client.login import Reception
from pgweir.cluster.cluster import Cluster
from pgweir.config.address import Address
from pgweir.config.model import Config
from pgweir.net.liveness import LIVENESS
from pgweir.net.sockets import Listener, describe_failure
from pgweir.net.tasks import spawn
from pgweir.pool.slot import Reason

log: Final = logging.getLogger("pgweir")

STOP_DEADLINE: Final = 3.0  # for abandoned queries to be cancelled


class StartError(Exception):
    pass


def version() -> str:
    build = "not compiled" if connection.__file__.endswith(".py") else "compiled"
    return f"pgweir {__version__} ({build})"


async def serve(config: Config, files: Files) -> None:
    LIVENESS.start(config.tcp_user_timeout)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    cluster = Cluster(config, files)
    reception = Reception(config, files, cluster)
    spawn(derive_ahead(files.plain_passwords()))
    if files.identity is not None and config.client_tls_cert_file is None:
        log.info(
            "TLS uses a self-signed certificate, which clients cannot verify. To replace it, set client_tls_cert_file"
        )
    listeners = [Listener(address, reception.serve) for address in config.listen_addresses()]
    with contextlib.ExitStack() as stack:
        for listener in listeners:
            with _opening(listener.address):
                await listener.open()
            stack.callback(listener.close)
        if config.metrics is not None:
            with _opening(config.metrics):
                http = Metrics(cluster, reception).serve(config.metrics)
            log.info("metrics on http://%s/metrics", replace(config.metrics, port=http.server_port))
        log.info("%s listening on %s", version(), ", ".join(str(listener.address) for listener in listeners))
        await stop.wait()
    log.info("shutting down")
    reception.dismiss_all()
    await _close_pools(cluster)


async def _close_pools(cluster: Cluster) -> None:
    pools = [pool for budget in cluster.budgets.values() for pool in budget.pools]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(STOP_DEADLINE):
            while any(pool.slots for pool in pools):
                for pool in pools:
                    pool.retire_all(Reason.SHUTDOWN)
                await asyncio.sleep(0.02)
            for desk in cluster.desks.values():
                await desk.run(desk.close, True)


@contextlib.contextmanager
def _opening(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"cannot listen on {address}: {describe_failure(error)}") from None
