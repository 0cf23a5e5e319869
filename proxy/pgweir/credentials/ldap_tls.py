"""TLS to LDAP servers, set up from OpenLDAP's ldap.conf(5) and variables, as in PostgreSQL and PgBouncer."""

import contextlib
import os
import ssl
from pathlib import Path
from typing import Final

SYSTEM_FILES: Final = ("/etc/openldap/ldap.conf", "/etc/ldap/ldap.conf")
KEYS: Final = ("TLS_REQCERT", "TLS_CACERT", "TLS_CACERTDIR", "TLS_CERT", "TLS_KEY")


def ldap_tls_context() -> ssl.SSLContext:
    """Raises OSError if a file that the settings name cannot be used."""
    settings = _settings()
    if settings.get("TLS_REQCERT", "").lower() in ("never", "allow"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context = ssl.create_default_context(cafile=settings.get("TLS_CACERT"), capath=settings.get("TLS_CACERTDIR"))
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # OpenLDAP accepts certificates that this would refuse
    if "TLS_CERT" in settings:
        context.load_cert_chain(settings["TLS_CERT"], settings.get("TLS_KEY"), password="")
    return context


def parse_ldap_conf(text: str) -> dict[str, str]:
    lines = (line.split(None, 1) for line in text.splitlines())
    return {words[0].upper(): words[1].strip() for words in lines if len(words) == 2 and words[0].upper() in KEYS}


def _settings() -> dict[str, str]:
    """Each source overrides those before it."""
    if "LDAPNOINIT" in os.environ:
        return {}
    paths = [*SYSTEM_FILES, *_users_files("ldaprc"), os.environ.get("LDAPCONF")]
    paths += _users_files(os.environ["LDAPRC"]) if os.environ.get("LDAPRC") else []
    settings: dict[str, str] = {}
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            settings |= parse_ldap_conf(Path(path).read_text(errors="surrogateescape"))
    return settings | {key: value for key in KEYS if (value := os.environ.get(f"LDAP{key}"))}


def _users_files(name: str) -> list[str]:
    return [os.path.expanduser(f"~/{name}"), os.path.expanduser(f"~/.{name}"), name]
