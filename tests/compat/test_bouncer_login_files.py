"""HBA files, ident files and user lists with what PgBouncer skips or reads in its own way."""

import getpass

import pytest

from support.bouncers import Bouncer
from support.guarded import add_role
from support.logins import SECRET, libpq, password_of, url_of

NO_RULE = "no pg_hba.conf entry"


@pytest.fixture
def rig(guarded_rig):
    return guarded_rig


def with_rules(rig, rules, **more):
    return Bouncer(rig, f"auth_type = hba\nauth_hba_file = {rig.write('hba.conf', rules)}", **more)


def admitted(bouncer, logins):
    return [login for login in logins if not bouncer.who(*login).startswith("08P01")]


def test_the_same_rules_match(rig):
    rig.write("names", "bob\nalice, carol\n")
    rig.write("gappy", "alice\n\nbob\n")
    here = "127.0.0.1/32"
    matching = [
        f"all all {here} trust # a comment",
        f'"db{{}}" x , "alice" {here} trust',
        f"db{{}} @names {here} trust",
        "db{} alice 127.0.0.1 255.0.0.255 trust",
        f"db{{}} alice {here} pam\nhost db{{}} alice {here} trust",
        f"db{{}} +staff {here} reject\nhost db{{}} alice {here} trust",
    ]
    others = [
        f"db{{}} alice {here} pam",
        f"db{{}} alice {here} TRUST",
        f"db{{}} alice {here} trust clientcert=verify-ca",
        f"db{{}} alice {here} peer",
        f"db{{}} alice {here} cert",
        f"db{{}} ALL {here} trust",
        f"db{{}} /^a {here} trust",
        f"db{{}} alice,+staff {here} trust",
        f"db{{}} @gappy {here} trust",
        f"db{{}} alice,@absent {here} trust",
        f'db{{}} "alice {here} trust',
        f"db{{}} alice \\\n {here} trust",
        "db{} alice 127.0.0.1/8 trust",
        "db{} alice localhost trust",
        "db{} alice samehost trust",
        "db{} alice ::ffff:127.0.0.1/128 trust",
    ]
    lines = [
        "host " + line.replace("all all", "db{} all").replace("{}", str(n)) for n, line in enumerate(matching + others)
    ]
    databases = "\n".join(f"{name} = {{here}}" for name in ["alice", *(f"db{n}" for n in range(len(lines)))])
    rules = "\n".join(["include more.conf", *lines, f"host all sameuser {here} trust"])
    bouncer = with_rules(rig, rules, databases=databases)
    logins = [("alice", "alice"), *((f"db{n}", "alice") for n in range(len(lines)))]
    assert bouncer.compare(lambda: admitted(bouncer, logins)) == logins[: len(matching) + 1]
    assert "hba.conf:1: this line is skipped" in bouncer.log


@pytest.mark.parametrize("broken", [b"unquoted secret", b'"%b" "x"' % (b"n" * 200)])
def test_the_same_users_are_read(rig, broken):
    bouncer = with_rules(rig, "host all all 127.0.0.1/32 password", databases="db = {here} user=by_trust")
    passwords = {"a": "1", "b": 'q"q', "c": "MD5" + "A" * 32, "d": "SCRAM-SHA-256$cut", "late": "5"}
    listed = (
        b'; caf\xe9\n "a" junk "1" "rest"\n"" "x"\n"b"\n"q""q"\n"c" "%b"\n"d" "SCRAM-SHA-256$cut"\n%b\n"late" "5"\n'
    )
    (rig.directory / "userlist.txt").write_bytes(listed % (passwords["c"].encode(), broken))
    logins = [("db", *entry) for entry in passwords.items()]
    assert bouncer.compare(lambda: admitted(bouncer, logins)) == logins[:-1]
    assert "userlist.txt:8: not" in bouncer.log


@pytest.mark.parametrize("missing", ["hba.conf", "userlist.txt"])
def test_a_missing_file_admits_nobody(rig, missing):
    bouncer = with_rules(rig, "host all all 127.0.0.1/32 md5")
    (rig.directory / missing).unlink()
    assert bouncer.compare(lambda: admitted(bouncer, [("db", "alice")])) == []
    assert "counts as empty" in bouncer.log


def test_maps_and_certificates(rig):
    authority = rig.postgres.authority
    maps = f'm Web.Example.Net alice\nm /^.*$ bob\nbroken\nos "{getpass.getuser()}" all\n'
    rules = "host all by_trust all cert\nhost all all all cert map=m\n"
    rules += "local all bob peer map=absent\nlocal all alice peer map=os"
    proxy = rig.serve(
        server_user="url",
        hba_syntax="pgbouncer",
        auth_hba_file=rig.write("hba.conf", rules),
        auth_ident_file=rig.write("ident.conf", maps),
        client_tls_ca_file=authority.certificate,
        listen=f"127.0.0.1:0,{rig.directory}",
    )

    def gets_in(user, *names):
        issued = authority.issue(*names)
        files = {"sslcert": issued.certificate, "sslkey": issued.key}
        return libpq(proxy.port, rig.name, user, sslmode="require", **files) == "postgres"

    assert gets_in("alice", "web.example.net") and gets_in("alice", "other", "*.example.net")
    assert gets_in("by_trust", "other", "by_trust")
    assert not gets_in("alice", "*.net") and not gets_in("bob", "web.example.net") and not gets_in("by_trust", "*")
    port = next(rig.directory.glob(".s.PGSQL.*[0-9]")).suffix[1:]
    assert libpq(port, rig.name, "alice", host=rig.directory) == "postgres"
    assert NO_RULE in libpq(port, rig.name, "bob", host=rig.directory)


def test_unusable_ldap_options_refuse_only_their_clients(rig):
    rules = f"host all bob all ldap ldapbindpasswd={SECRET}\nhost all all all trust"
    bouncer = with_rules(rig, rules).start()
    assert [bouncer.who("db", user) for user in ("alice", "bob")] == ["alice", "08P01 LDAP authentication failed"]
    assert "hba.conf:1: these logins will be refused" in bouncer.log


def test_pam_refuses_every_login(rig):
    proxy = rig.serve(auth_type="pam")
    assert "PAM authentication is not supported" in libpq(proxy.port, rig.name, "postgres", SECRET)
    assert "auth_type pam is not supported" in proxy.log


@pytest.mark.parametrize("method", ["password", "md5", "scram-sha-256"])
@pytest.mark.parametrize("syntax", ["postgresql", "pgbouncer"])
def test_a_password_of_64_kb(rig, method, syntax):
    user, password = add_role(rig.admin, f"{rig.name}_user"), "a" * 65_530
    rig.admin.rows(f"alter role {user} password '{password}'")
    users = rig.write("users.txt", f'"{user}" "{password}"\n')
    proxy = rig.serve(url_of(rig.postgres.port, rig.name), auth_file=users, auth_type=method, hba_syntax=syntax)
    assert libpq(proxy.port, rig.name, user, password) == user
    for wrong in (password[:-1], "X" + password, password_of(user)):
        assert "password authentication failed" in libpq(proxy.port, rig.name, user, wrong)
