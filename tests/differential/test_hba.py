"""pgweir and PostgreSQL are given the same rules, and must let the same logins in."""

import getpass
import itertools
import random

import pytest

from pgweir.config.document import ConfigError
from pgweir.config.hba import read_hba
from pgweir.demo.postgres import free_port
from support.guarded import Guarded
from support.logins import libpq, password_of
from support.rig import Rig, eventually

ME = getpass.getuser()
USERS = ["alice", "bob", "by_md5"]
FOR_THE_TEST = "host all postgres 127.0.0.1/32 scram-sha-256\n"
MAPS = f"""
staff  {ME}  alice
staff  /^(.*)@example\\.org$  \\1
full   "CN=bob,OU=tests"  alice
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Guarded(tmp_path_factory.mktemp("certificates")) as server:
        made = Rig(server, "alice")
        with made.stack:
            yield made


def serve(rig, rules):
    """Puts the rules in force on the server. pgweir's own connections get past them by another address."""
    server, text = rig.postgres, FOR_THE_TEST + rules
    loaded = rig.admin.value("select pg_conf_load_time()")
    (server.directory / "data/pg_hba.conf").write_text("host all postgres ::1/128 scram-sha-256\n" + text)
    (server.directory / "data/pg_ident.conf").write_text(MAPS)
    assert not rig.admin.rows("select error from pg_hba_file_rules where error is not null")
    rig.admin.rows("select pg_reload_conf()")
    eventually(lambda: rig.admin.value("select pg_conf_load_time()") != loaded)
    return rig.configure(
        environment={"PGWEIR_LISTEN": ""},
        listen=[f"127.0.0.1:{free_port()}", rig.directory],
        databases={"*": {"url": server.url("*"), "server_user": "url"}},
        users={user: password_of(user) for user in USERS},
        auth_hba_file=rig.write("hba.conf", text),
        auth_ident_file=rig.write("ident.conf", MAPS),
        client_tls_cert_file=server.identity.certificate,
        client_tls_key_file=server.identity.key,
        client_tls_ca_file=server.authority.certificate,
    )


def compare(rig, proxy, database, user, password=None, route="disable", **options):
    outcomes = []
    for port, directory in ((rig.postgres.port, rig.postgres.directory), (proxy.port, rig.directory)):
        host, mode = (directory, "disable") if route == "unix" else ("127.0.0.1", route)
        outcome = libpq(port, database, user, password, host, sql="select 'in'", sslmode=mode, **options)
        reasons = ["no pg_hba.conf entry", "pg_hba.conf rejects", "authentication failed", "client certificate"]
        outcomes.append(next((reason for reason in reasons if reason in outcome), outcome))
    assert outcomes[0] == outcomes[1], (database, user, password, route)
    return outcomes[0]


def random_rule(dice):
    kind = dice.choice(["local", "host", "host", "hostssl", "hostnossl", "hostnogssenc"])
    databases = dice.choice(["all", "all", "sameuser", "postgres", '"all"', "x,alice", "replication", '"alice",y'])
    users = dice.choice(["all", "all", "alice", "bob,by_md5", '"bob"', "x, alice", "Alice"])
    places = ["all", "127.0.0.1/32", "127.0.0.0 255.0.0.0", "10.0.0.0/8", "::/0", "0.0.0.0/0", "samehost", "localhost"]
    place = "" if kind == "local" else dice.choice(places)
    method = dice.choice(["trust", "reject", "md5", "password"])
    return f"{kind}\t{databases}  {users} {place} {method}{dice.choice(['', ' # a remark'])}\n"


@pytest.mark.parametrize("seed", range(6))
def test_random_rules(rig, seed):
    dice = random.Random(seed)
    proxy = serve(rig, "".join(random_rule(dice) for _ in range(7)))
    logins = itertools.product(["alice", "postgres"], USERS, [None, "wrong"], ["disable", "require", "unix"])
    assert len({compare(rig, proxy, *login) for login in logins}) > 1
    proxy.stop()


def test_peer(rig):
    proxy = serve(rig, "local alice all peer map=staff\nlocal all all peer\n")
    outcomes = [compare(rig, proxy, database, user, "", "unix") for database in ("alice", "postgres") for user in USERS]
    assert outcomes == ["in", *["authentication failed"] * 5]


@pytest.mark.parametrize(
    ("method", "admitted"),
    [
        ("cert", {("alice", "alice"), ("bob", "bob")}),
        ("cert map=staff", {("bob@example.org", "bob")}),
        ("cert map=full clientname=DN", {("bob", "alice")}),
        ("md5 clientcert=verify-full", {("alice", "alice"), ("bob", "bob")}),
        ("trust clientcert=verify-ca", set(itertools.product(["alice", "bob", "bob@example.org"], ["alice", "bob"]))),
    ],
)
def test_certificates(rig, method, admitted):
    proxy, entered = serve(rig, f"hostssl all all all {method}\n"), set()
    for name, user in itertools.product(["alice", "bob", "bob@example.org", None], ["alice", "bob"]):
        issued = name and rig.postgres.authority.issue(name)
        files = {"sslcert": issued.certificate, "sslkey": issued.key} if issued else {}
        if compare(rig, proxy, "alice", user, None, "require", **files) == "in":
            entered.add((name, user))
    assert entered == admitted


def test_a_long_name_cannot_slip_past_a_rule(rig):
    name = "n" * 63
    proxy = serve(rig, f"host all {name} all reject\nhost all all all trust\n")
    assert compare(rig, proxy, "alice", name + "x") == "pg_hba.conf rejects"


def test_includes_and_patterns(rig):
    rig.write("names", "bob # and nobody else\n")
    rig.write("more.conf", 'host all @names all reject\nhost "/^a.{4}$" /^(bob|alice)$ \\\n  all trust\n')
    rules = rig.write("top.conf", "include_if_exists absent.conf\ninclude more.conf\n")
    serve(rig, "").stop()
    proxy = rig.serve(rig.postgres.url("*"), server_user="url", auth_hba_file=rules)
    assert libpq(proxy.port, "alice", "alice", "") == "postgres"
    assert "rejects" in libpq(proxy.port, "alice", "bob", "")
    assert "no pg_hba.conf entry" in libpq(proxy.port, "postgres", "alice", "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("host all all all radius radiussecrets=hush", 'the method "radius" is not supported'),
        ("host all all all ldap ldapbindpasswd=hush", "no LDAP server is named"),
        ("host all all all ldap ldapserver=a ldapbindpasswd=x,hush", "an option of ldap is unknown"),
        ("host all all all ldap ldapserver=a", "Add ldapbasedn"),
        ("host all all all ldap ldapserver=a ldapprefix=uid= ldapbindpasswd=hush", "cannot go with a search"),
        ("host all all all ldap ldapurl=ldaps://a/o=b ldaptls=1", "already uses TLS"),
        ("host all all all ldap ldapurl=ldap://a:hush/o=b", "ldapurl is not valid"),
        ("host all all all ldap ldapurl=ldap://a/o=b?uid?sub?cn=x", "cannot go with ldapsearchfilter"),
        ("host all all all ldap ldapurl=ldap://a/o=b ldaptls=yes", "Write 0 or 1"),
        ("host all all all ident", 'the method "ident" is not supported'),
        ("host all +staff all md5", "role membership"),
        ("host all all all peer", "only on a Unix socket"),
        ("host all all all cert", "hostssl"),
        ("host all all 10.0.0.0/33 md5", "mask"),
        ("host all all 10.0.0.1 md5", "mask"),
        ("host all all all", "ends before its method"),
        ("local all all peer map=absent", 'no map "absent"'),
        ('local "all all trust', "quote"),
        ("local ALL all trust", "ambiguous"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_a_mistake(tmp_path, line, cause):
    path = tmp_path / "hba.conf"
    path.write_text(f"# first\n\n{line}\n")
    with pytest.raises(ConfigError) as refusal:
        read_hba(path, [])
    [mistake] = map(str, refusal.value.problems)
    assert "hba.conf:3" in mistake and cause in mistake and "hush" not in mistake
