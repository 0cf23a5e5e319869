"""A PostgreSQL with TLS, and a role for each way of logging in."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from pgweir.demo.postgres import Postgres
from support.logins import SECRET, password_of
from support.pki import Authority
from support.wire import Wire

HBA = """
host all by_trust 127.0.0.1/32 trust
host all by_password 127.0.0.1/32 password
host all by_md5 127.0.0.1/32 md5
hostssl all by_cert all cert
hostnossl all tls_only,by_cert all reject
hostssl all plain_only all reject
"""
ROLES = ["alice", "bob", "by_trust", "by_password", "by_md5", "by_cert", "tls_only", "plain_only"]


class Guarded(Postgres):
    """Its certificate is for localhost, and not for 127.0.0.1."""

    def __init__(self, directory):
        self.authority, self.stranger = Authority(directory, "authority"), Authority(directory, "stranger")
        self.identity = self.authority.issue("server", "localhost")
        self._shared = Path(tempfile.mkdtemp(prefix="pgweir-", dir="/tmp"))  # which the server's user can read
        files = {"cert": self.identity.certificate, "key": self.identity.key, "ca": self.authority.certificate}
        settings = {f"ssl_{kind}_file": shutil.copy(path, self._shared) for kind, path in files.items()}
        super().__init__(SECRET, {"ssl": "on", "max_connections": 120, "log_connections": "on", **settings}, HBA)

    def start(self):
        for path in (self._shared, *self._shared.iterdir()):
            shutil.chown(path, (self.directory / "data").owner())
        super().start()

    def __enter__(self):
        super().__enter__()
        with Wire(self.url()) as admin:
            for role in ROLES:
                add_role(admin, role, "md5" if role == "by_md5" else "scram-sha-256")
        return self

    def __exit__(self, *_):
        super().__exit__()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._shared)


def add_role(admin, name, encryption="scram-sha-256"):
    admin.rows(f"set password_encryption = '{encryption}'; create user \"{name}\" password '{password_of(name)}'")
    return name


def stored_secret(admin, name):
    return admin.value(f"select rolpassword from pg_authid where rolname = '{name}'")
