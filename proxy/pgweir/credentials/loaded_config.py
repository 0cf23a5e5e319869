"""Opening every file that the settings name, and reporting all that is wrong with them at once."""

import contextlib
from collections.abc import Iterator

from pgweir.config.address import Address
from pgweir.config.document import ConfigError, ConfigProblem
from pgweir.config.hba import Rule, UserMapping, read_hba, read_ident
from pgweir.config.model import Config
from pgweir.config.secrets import Password
from pgweir.config.text_file import file_error
from pgweir.config.values import as_name
from pgweir.credentials.secret_source import SecretSource, source_of
from pgweir.credentials.user_directory import UserDirectory
from pgweir.net.tls import ListenerTls, tls_for_clients
from pgweir.net.watched_files import WatchedFiles
from pgweir.server.dialer import Dialer

Rules = tuple[list[Rule], list[UserMapping]]


class LoadedConfig:
    """What the settings refer to, opened: users, passwords, HBA rules, TLS contexts and dialers.

    Building it raises ConfigError. It connects to nothing, and runs no command.
    """

    def __init__(self, config: Config, rules: Rules | None = None) -> None:
        self._problems: list[ConfigProblem] = []
        self._databases = config.databases
        self.dialers: dict[str, dict[Address, Dialer]] = {}  # by entry and server, in the URL's order
        self.passwords: dict[str, SecretSource | None] = {}
        self.mappings: list[UserMapping] = []
        clientcert = "verify-full" if config.auth_type == "cert" else ""
        self.rules = [Rule(config.auth_type, kind, clientcert=clientcert) for kind in ("host", "local")]
        self.listener_tls: WatchedFiles[ListenerTls] | None = None
        self._open_users(config)
        with self._collecting():
            if rules is None:
                self._open_rules(config)
            else:
                self.rules, self.mappings = rules
        for name, database in config.databases.items():
            with self._collecting():
                self.dialers[name] = {
                    address.server: Dialer(
                        database.url.at(address),
                        config.server_tls_directory,
                        database.more_hosts,
                        database.load_balance_hosts != "disable",
                    )
                    for address in database.url.addresses
                }
            with self._collecting():
                self.passwords[name] = source_of(name, database)
        if self._offers_tls(config):
            with self._collecting():
                self.listener_tls = tls_for_clients(config)
        if self._problems:
            raise ConfigError(self._problems)

    def plain_passwords(self) -> list[tuple[bytes, Password]]:
        of_urls = [(self._databases[name].url.user, source.latest) for name, source in self.passwords.items() if source]
        return [
            (user, each) for user, each in [*self.directory.secrets().items(), *of_urls] if isinstance(each, Password)
        ]

    def _open_users(self, config: Config) -> None:
        sources = {}
        for name, user in config.users.items():
            with self._collecting():
                if source := source_of(name, user):
                    sources[as_name(name)] = source
        with self._collecting():
            self.directory = UserDirectory(sources, config.auth_file)

    def _open_rules(self, config: Config) -> None:
        as_pgbouncer = config.hba_syntax == "pgbouncer"
        if config.auth_ident_file is not None:
            self.mappings = read_ident(config.auth_ident_file, as_pgbouncer)
        if (path := config.auth_hba_file) is not None:
            self.rules = read_hba(path, {mapping.user_map for mapping in self.mappings}, as_pgbouncer)
            if not self.rules:
                raise file_error(path, "has no rules, so nobody could log in. Add one")
            passing = any(map(config.passes_through, config.databases.values()))
            if passing and not any(rule.method == "password" for rule in self.rules):
                raise file_error(
                    path, "has no rule with the method password, which password_passthrough needs. Add one"
                )
            unverifiable = config.client_tls_ca_file is None and config.client_tls != "disable"
            if unverifiable and any(rule.clientcert for rule in self.rules):
                raise file_error(path, "has a rule that asks for a client certificate. Set client_tls_ca_file")

    def _offers_tls(self, config: Config) -> bool:
        urls = [database.url.tls for database in config.databases.values()]
        wanted = [
            config.client_tls == "required" or config.client_tls_cert_file or config.client_tls_ca_file,
            any(tls.required or tls.channel_binding == "require" for tls in urls),
            any(not address.is_local for address in config.listen),
            any(rule.kind == "hostssl" for rule in self.rules),
        ]
        return config.client_tls != "disable" and any(wanted)

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._problems += error.problems
