"""Reading the configuration again, and applying all of it or none."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TextIO

from pgweir.access.files import Files
from pgweir.admin.logs import audit, configure_logging, open_log_file
from pgweir.admin.systemd import notify
from pgweir.admin.terminal import decoded
from pgweir.client.challenge import derive_ahead
from pgweir.client.login import Reception
from pgweir.cluster.cluster import Cluster
from pgweir.config.conflicts import conflicts
from pgweir.config.document import ConfigError, Mistake, Origin
from pgweir.config.model import Config
from pgweir.config.source import NEED_A_RESTART, Source
from pgweir.net.liveness import LIVENESS
from pgweir.net.tasks import spawn
from pgweir.wire.errors import ADMIN_SHUTDOWN, Style, own_error

FOR_NEW_CLIENTS: Final = (
    "pool_mode",
    "strict_state",
    "suspect_functions",
    "connect_query",
    "server_reset_query_always",
)
MOVED: Final = own_error(ADMIN_SHUTDOWN, "terminating connection because this database now leads elsewhere")


def configure_process(config: Config, files: Files, log_file: TextIO | None) -> None:
    configure_logging(config, log_file)
    LIVENESS.configure(config)
    Style.pgbouncer = config.error_style == "pgbouncer"
    spawn(derive_ahead(files.plain_passwords()))


@dataclass(frozen=True)
class _Prepared:
    source: Source
    config: Config  # with the keys that need a restart as they were
    files: Files
    log_file: TextIO | None
    warnings: list[str]


class Reloader:
    def __init__(self, source: Source, cluster: Cluster, reception: Reception) -> None:
        self.successes = 0
        self.failures = 0
        self.last_succeeded = True
        self._source = self._first_source = source
        self._cluster = cluster
        self._reception = reception
        self._turn = asyncio.Lock()

    def settings(self) -> list[tuple[str, str, str, bool]]:
        """Each key, its value in force, its default, and whether it can change."""
        config = self._cluster.config
        pairs = zip(self._source.shown(config), self._first_source.shown(config), strict=True)
        return [latest if latest[-1] else first for latest, first in pairs]

    async def reload(self) -> list[str]:
        """Returns what did not take effect in full. Raises ConfigError, and has then changed nothing."""
        async with self._turn:
            notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                prepared = await asyncio.to_thread(self._prepare, self._source.read_again, True)
            except ConfigError as error:
                with contextlib.suppress(ConfigError):  # the signal may have come from logrotate
                    configure_logging(self._cluster.config, open_log_file(self._cluster.config))
                self.failures += 1
                self.last_succeeded = False
                for mistake in error.mistakes:
                    audit.warning("the reload has changed nothing: %s", mistake)
                raise
            finally:
                notify("READY=1")
            warnings = self._apply(prepared)
            self.successes += 1
            self.last_succeeded = True
        audit.info("reloaded the configuration")
        return warnings

    async def change(self, key: str, value: str) -> list[str]:
        """Likewise, for one key and until the next reload."""
        async with self._turn:
            prepared = await asyncio.to_thread(self._prepare, lambda: self._source.with_setting(key, value), False)
            return self._apply(prepared)

    def _prepare(self, read: Callable[[], Source], tell_of_restart: bool) -> _Prepared:
        source = read()
        old, new = self._cluster.config, source.config
        kept = {key: getattr(old, key) for key in NEED_A_RESTART if getattr(old, key) != getattr(new, key)}
        warnings = [
            f"{key} has changed, which needs a restart. It stays {old.shown(key) or 'off'}"
            for key in kept
            if tell_of_restart
        ]
        for key in FOR_NEW_CLIENTS:
            names = sorted(old.databases.keys() & new.databases.keys())
            changed = [name for name in names if getattr(old.databases[name], key) != getattr(new.databases[name], key)]
            if changed:
                warnings.append(
                    f"database {', '.join(changed)}: the new {key} holds for clients that connect from now on"
                )
        config = new.model_copy(update=kept)
        problems = [(".".join(map(str, path)), problem) for path, problem in conflicts(config)]
        if all(each.is_local for each in new.listen) and not all(each.is_local for each in old.listen):
            problems.append(("listen", "would stay open to the network, under rules written for this machine. Restart"))
        if problems:
            raise ConfigError([Mistake(Origin("with the keys that need a restart"), *each) for each in problems])
        return _Prepared(source, config, Files(config), open_log_file(config), warnings)

    def _apply(self, prepared: _Prepared) -> list[str]:
        self._source = prepared.source
        configure_process(prepared.config, prepared.files, prepared.log_file)
        self._cluster.configure(prepared.config, prepared.files)
        self._reception.configure(prepared.config, prepared.files)
        warnings = prepared.warnings + self._see_to_clients()
        for warning in warnings:
            audit.warning("%s", warning)
        return warnings

    def _see_to_clients(self) -> list[str]:
        """Writes under one name must not go to two places, so a client whose pool cannot move is ended."""
        moved: Counter[str] = Counter()
        kept: Counter[str] = Counter()
        for client in self._reception.roster.everyone():
            client.apply_limits()
            database, service = client.visit.database, client.service
            realm = self._cluster.realm_of(database)
            if realm is not None and not service.leads_where(realm, database):
                moved[decoded(database)] += 1
                client.dismiss_when_idle(MOVED)
            elif service.former:
                kept[decoded(database)] += 1
        return [
            *(
                f"database {name} leads elsewhere, and {count} clients cannot follow: they are ended"
                for name, count in moved.items()
            ),
            *(
                f"database {name}: {count} clients keep their former pool until they leave"
                for name, count in kept.items()
            ),
        ]
