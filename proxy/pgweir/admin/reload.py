"""Reading the configuration again, and applying all of it or none."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Final

from pgweir.access.files import Files
from pgweir.admin.logs import audit, configure_logging
from pgweir.admin.systemd import notify
from pgweir.admin.terminal import decoded
from pgweir.client.challenge import derive_ahead
from pgweir.client.login import Reception
from pgweir.cluster.cluster import Cluster
from pgweir.config.conflicts import conflicts
from pgweir.config.document import ConfigError, Mistake, Origin
from pgweir.config.model import Config
from pgweir.net.tasks import spawn
from pgweir.wire.errors import ADMIN_SHUTDOWN, own_error

NEED_A_RESTART: Final = ("listen", "metrics", "tcp_user_timeout")
FOR_NEW_CLIENTS: Final = ("pool_mode", "strict_state", "suspect_functions")
MOVED: Final = own_error(ADMIN_SHUTDOWN, "terminating connection because this database now leads elsewhere")


class Reloader:
    def __init__(self, read: Callable[[], Config], cluster: Cluster, reception: Reception) -> None:
        self.successes = 0
        self.failures = 0
        self.last_succeeded = True
        self._read = read
        self._cluster = cluster
        self._reception = reception
        self._turn = asyncio.Lock()

    async def reload(self) -> list[str]:
        """Returns what did not take effect in full. Raises ConfigError, and has then changed nothing."""
        async with self._turn:
            notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                config, files, warnings = await asyncio.to_thread(self._prepare, self._cluster.config)
            except ConfigError as error:
                self.failures += 1
                self.last_succeeded = False
                for mistake in error.mistakes:
                    audit.warning("the reload has changed nothing: %s", mistake)
                raise
            finally:
                notify("READY=1")
            self._apply(config, files)
            warnings += self._see_to_clients()
        for warning in warnings:
            audit.warning("%s", warning)
        audit.info("reloaded the configuration")
        return warnings

    def _prepare(self, old: Config) -> tuple[Config, Files, list[str]]:
        new = self._read()
        kept = {key: getattr(old, key) for key in NEED_A_RESTART if getattr(old, key) != getattr(new, key)}
        warnings = [f"{key} has changed, which needs a restart. It stays {old.shown(key) or 'off'}" for key in kept]
        warnings += [
            f"database {name}: the new {key} holds for clients that connect from now on"
            for name in sorted(old.databases.keys() & new.databases.keys())
            for key in FOR_NEW_CLIENTS
            if getattr(old.databases[name], key) != getattr(new.databases[name], key)
        ]
        config = new.model_copy(update=kept)
        problems = [(".".join(map(str, path)), problem) for path, problem in conflicts(config)]
        if all(each.is_local for each in new.listen) and not all(each.is_local for each in old.listen):
            problems.append(("listen", "would stay open to the network, under rules written for this machine. Restart"))
        if problems:
            raise ConfigError([Mistake(Origin("with the keys that need a restart"), *each) for each in problems])
        return config, Files(config), warnings

    def _apply(self, config: Config, files: Files) -> None:
        configure_logging(config.log_level, config.log_format)
        self._cluster.configure(config, files)
        self._reception.configure(config, files)
        spawn(derive_ahead(files.plain_passwords()))
        self.successes += 1
        self.last_succeeded = True

    def _see_to_clients(self) -> list[str]:
        """Writes under one name must not go to two places, so a client whose pool cannot move is ended."""
        moved: Counter[str] = Counter()
        kept: Counter[str] = Counter()
        for client in self._reception.roster.everyone():
            client.apply_time_limits()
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
