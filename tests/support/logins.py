"""Logging in with three drivers that share no code. Each returns a query's value, or "refused: " and why."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote, urlencode

import asyncpg
import psycopg
import pytest

CLIENTS = Path(__file__).parent.parent / "clients"
PGJDBC = Path("/usr/share/java/postgresql.jar")
WHO = "select session_user::text"
SECRET = "t0p-s3cret"  # in every password, so that one search of a log finds any of them


def needs(present, what):
    if not present:
        (pytest.fail if os.environ.get("PGWEIR_TEST_EVERY_DRIVER") else pytest.skip)(f"{what} is not installed")


def needs_pgjdbc():
    needs(PGJDBC.exists() and shutil.which("javac"), "libpostgresql-jdbc-java or a JDK")


def password_of(user):
    return f"{user}-{SECRET}"


def url_of(port, database, user="", password=None, host="127.0.0.1", **options):
    """The password is the user's own unless one is given."""
    password = password_of(user) if password is None else password
    who = user and f"{quote(user)}{password and ':'}{quote(password, safe='')}@"
    query = urlencode(options, quote_via=quote)
    return f"postgresql://{who}{quote(str(host), safe='')}:{port}/{quote(database)}{query and '?'}{query}"


def libpq(*place, sql=WHO, **options):
    try:
        with psycopg.connect(url_of(*place, **options), autocommit=True) as connection:
            return connection.execute(sql).fetchone()[0]
    except psycopg.OperationalError as error:
        return f"refused: {error}"


def by_asyncpg(*place, sql=WHO, **options):
    async def ask():
        connection = await asyncpg.connect(url_of(*place, **options))
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    try:
        return asyncio.run(ask())
    except (asyncpg.PostgresError, OSError) as error:
        return f"refused: {error}"


class Pgjdbc:
    def __init__(self, home):
        command = ["java", f"-Duser.home={home}", "-XX:TieredStopAtLevel=1", "-cp", PGJDBC, CLIENTS / "Logins.java"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, port, database, user, password=None, host="127.0.0.1", sql=WHO, **options):
        if "sslkey" in options:
            options["sslkey"] = options["sslkey"].with_suffix(".pk8")
        query = urlencode({"user": user, "password": password_of(user) if password is None else password, **options})
        print(f"jdbc:postgresql://{host}:{port}/{database}?{query}\t{sql}", file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


def wrong_password(outcome, user):
    return outcome.startswith("refused") and f'password authentication failed for user "{user}"' in outcome
