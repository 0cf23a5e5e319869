"""pgweir top, in a pipe and on a terminal."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios

import pyte
import pytest

from support.command import COMMAND, environment, pgweir
from support.logins import url_of
from support.pipelines import outcome
from support.rig import eventually
from support.wire import query

MARKUP = "[red]jobs[/] :smile:"


class Terminal:
    def __init__(self, *arguments):
        self._master, slave = pty.openpty()
        self.screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self.screen)
        variables = environment(TERM="xterm", LC_ALL="C.UTF-8", COLUMNS="", LINES="")
        self.process = subprocess.Popen([*COMMAND, *arguments], stdin=slave, stdout=slave, env=variables)
        self._slave = slave

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def resize(self, columns, lines):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        self.screen.reset()
        self.screen.resize(lines, columns)
        self.process.send_signal(signal.SIGWINCH)

    def shows(self, *texts):
        while select.select([self._master], [], [], 0)[0]:
            self._stream.feed(os.read(self._master, 1 << 16))
        shown = "\n".join(self.screen.display)
        return all(text in shown for text in texts) and shown

    def press(self, keys):
        os.write(self._master, keys.encode())

    def quit(self):
        self.press("q")
        eventually(lambda: self.shows() and self.process.poll() is not None)
        return self.process.returncode, bool(termios.tcgetattr(self._slave)[3] & termios.ECHO)


@pytest.fixture
def proxy(rig):
    proxy = rig.serve(pool_size=30, pool_timeout=600, stats_users="postgres")
    proxy.connect(application_name="migrate").rows("select pg_advisory_lock(1)")
    for _ in range(29):
        proxy.connect(application_name=MARKUP).rows("begin")
    proxy.connect(application_name="web").send(query("select 1"))
    proxy.wait_for_waiters(1)
    return proxy


def test_one_reading_by_url_or_by_the_servers_own_variables(rig, proxy):
    variables = {"PGWEIR_URL": rig.url, "PGWEIR_LISTEN": f"*:{proxy.port}", "PGWEIR_STATS_USERS": "postgres"}
    for done in (pgweir("top", proxy.url), pgweir("top", **variables)):
        assert done.stdout.count(MARKUP) >= 29 and "30/30" in done.stdout and "\x1b" not in done.stdout
        holders = done.stdout.partition("Longest holders")[2]
        assert (
            holders.index("migrate") < holders.index(MARKUP) < holders.index("Pins") < holders.rindex(" advisory_lock")
        )


def test_it_fits_the_terminal_and_outlives_pgweir(proxy):
    with Terminal("top", proxy.url, "--interval", "0.1") as terminal:
        terminal.resize(160, 50)
        eventually(lambda: terminal.shows("server pid", "mean wait", "Longest holders ", MARKUP, "Pins"))
        terminal.resize(40, 24)
        shown = eventually(lambda: terminal.shows("Pools", "30/30", "saturated", " of 30)", "advisory_lock"))
        assert "server pid" not in shown
        proxy.stop()
        eventually(lambda: terminal.shows("cannot read the console"))
        assert terminal.quit() == (0, True)


def test_an_incident_from_the_symptom_to_the_cure(rig):
    proxy = rig.serve(pool_size=2, pool_timeout=600)
    jobs = [proxy.connect(application_name=f"it's jobs-{n}") for n in range(100, 104)]
    web = proxy.connect(application_name="web")
    for client in jobs:
        client.send(query("select pg_sleep(600), 'hunter2'"))
    proxy.wait_for_waiters(2)
    web.send(query("select 1"))
    with Terminal("top", f"postgresql://127.0.0.1:{proxy.port}", "--interval", "0.1") as terminal:
        terminal.resize(120, 30)
        eventually(lambda: terminal.shows("saturated", "slow queries", "CANCEL APPLICATION", "select pg_sleep(?), ?"))
        terminal.press("sk")
        eventually(lambda: terminal.shows("Statements", "calls", 'Disconnect every client of "it\'s jobs"?'))
        terminal.press("n\x1b[B\x1b[Ap")
        eventually(lambda: terminal.shows('Hold back new transactions of "it\'s jobs"?'))
        terminal.press("y")
        eventually(lambda: terminal.shows("done: PAUSE APPLICATION", "paused"))
        assert not any(each.has_reply() for each in [*jobs, web])
        terminal.press("cy")
        assert outcome(web) == [["1"]] and [outcome(each) for each in jobs] == ["57014"] * 4
        assert terminal.quit() == (0, True)


def test_mistakes(rig, proxy):
    for arguments, variables, said in [
        (["--config", str(rig.write_config(listen=1))], {}, "runs no pgweir here on port 1"),
        (["postgresql://a:hunter2/b@c"], {}, "out of place"),
        ([url_of(proxy.port, "", "postgres", "hunter2")], {}, "password authentication failed"),
        ([f"postgresql://postgres:a?[hunter2]#b@127.0.0.1:{proxy.port}"], {}, "password authentication failed"),
        ([url_of(1, "", "postgres")], {}, "Connection refused"),
    ]:
        done = pgweir("top", *arguments, **variables)
        assert done.returncode == 1 and said in done.stderr
