"""Debian's slapd on loopback, with a small directory."""

import contextlib
import os
import shutil
import socket
import subprocess

from pgweir.demo.postgres import free_port
from support.logins import needs, password_of
from support.pki import Authority
from support.rig import eventually

SLAPD = shutil.which("slapd", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
BASE = "dc=example,dc=net"
CONFIG = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
allow bind_anon_dn
TLSCertificateFile {identity.certificate}
TLSCertificateKeyFile {identity.key}
database ldif
directory {data}
suffix "{base}"
access to attrs=userPassword by * auth
access to dn.subtree="ou=hidden,{base}" by users read by * auth
access to * by * read
"""
# Each user's name, and its DN below BASE.
USERS = [
    ("alice", "uid=alice"),
    ("by_password", "uid=by_password"),
    ("reader", "uid=reader"),
    ("o,(d)*>=d", r"uid=o\,(d)*\>\=d"),
    ("zoë", "uid=zoë"),
    ("bob", "uid=bob,ou=hidden"),
    ("twin", "uid=twin"),
    ("twin", "uid=twin,ou=more"),
]


class Slapd(contextlib.AbstractContextManager):
    """Its certificate is for 127.0.0.1. Like some other servers, it takes a DN without a password as anonymous."""

    def __init__(self, directory):
        needs(SLAPD, "slapd")
        self.authority, self.port, self.tls_port = Authority(directory, "directory"), free_port(), free_port()
        data, config = directory / "data", directory / "slapd.conf"
        data.mkdir()
        config.write_text(CONFIG.format(identity=self.authority.issue("slapd", "127.0.0.1"), data=data, base=BASE))
        entries = [f"dn: {BASE}\nobjectClass: domain\ndc: example\n"]
        entries += [
            f"dn: ou={unit},{BASE}\nobjectClass: organizationalUnit\nou: {unit}\n" for unit in ("hidden", "more")
        ]
        entries += [
            f"dn: {dn},{BASE}\nobjectClass: account\nobjectClass: simpleSecurityObject\nuid: {name}\n"
            f"userPassword: {password_of(name)}\ndescription: {name}\n"
            for name, dn in USERS
        ]
        subprocess.run([SLAPD, "-T", "add", "-f", config], input="\n".join(entries).encode(), check=True)
        urls = f"ldap://127.0.0.1:{self.port} ldaps://127.0.0.1:{self.tls_port}"
        self._process = subprocess.Popen([SLAPD, "-d", "0", "-f", config, "-h", urls])

    def __enter__(self):
        eventually(self._listens)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.tls_port)) == 0
