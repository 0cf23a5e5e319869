"""pgweir's own system user reaches the console with no settings, and nobody else does."""

import os
import subprocess
import sys

import pytest

from support.command import pgweir
from support.rig import eventually

# Prints the first byte of the answer to a login, if there is one.
KNOCK = """
import os, socket, sys
os.setuid(int(sys.argv[2]))
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect("\\0" + sys.argv[1])
    try:
        sock.sendall(b"\\0\\0\\0\\x15\\0\\3\\0\\0user\\0pgweir\\0\\0")
        print(sock.recv(1).decode())
    except ConnectionError:
        pass
"""


def knock(proxy, uid, *launcher):
    name = f"pgweir/{os.geteuid()}/{proxy.process.pid}/{proxy.port}/localhost"
    command = [*launcher, sys.executable, "-c", KNOCK, name, str(uid)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("workers", [1, 2])
def test_top_console_and_doctor_need_no_console_user(rig, workers):
    proxy = rig.serve(workers=workers, console_names="")
    proxy.connect(application_name="web").rows("begin")
    own = {"PGWEIR_URL": rig.url, "PGWEIR_LISTEN": str(proxy.port)}
    assert "web" in pgweir("top", **own).stdout
    assert "Running pool" in pgweir("doctor", **own).stdout
    done = pgweir("console", "set pool_size = 7", "show holders", "show help", **own)
    assert done.returncode == 0 and "| idle in transaction |" in done.stdout and "SET APPLICATION" in done.stderr
    assert proxy.metric("pgweir_pool_size") == 7
    failed = pgweir("console", "kill application nobody", **own)
    assert failed.returncode == 1 and "SHOW SHARES" in failed.stderr


def test_an_applications_own_url_will_do(rig):
    assert "Pools" in pgweir("top", rig.serve().url).stdout


def test_with_no_arguments_it_finds_pgweir_or_lists_the_ports(rig):
    first = rig.serve()
    done = pgweir("top")  # other tests may be running theirs
    assert str(first.port) in done.stdout + done.stderr
    second = rig.serve()
    assert all(str(each.port) in pgweir("top").stderr for each in (first, second))


def test_it_never_guesses_between_instances_on_one_port(rig):
    first = rig.serve(so_reuseport=True)
    other = rig.serve(listen=f"127.0.0.2:{first.port}")
    assert pgweir("console", "--url", f"postgresql://127.0.0.1:{first.port}", "set pool_size = 7").returncode == 0
    assert pgweir("console", "--pid", str(other.process.pid), "set pool_size = 8").returncode == 0
    for proxy, size in ((first, 7), (other, 8)):
        assert f"| {size} " in pgweir("console", "--pid", str(proxy.process.pid), "show databases").stdout
    second = rig.serve(so_reuseport=True, listen=f"127.0.0.1:{first.port}")
    refused = pgweir("console", "--url", f"postgresql://127.0.0.1:{first.port}", "shutdown")
    assert refused.returncode == 1 and all(f"{each.process.pid} (port" in refused.stderr for each in (first, second))


def test_another_user_is_refused(rig):
    if os.geteuid() != 0:
        pytest.skip("only root can run a process as another user")
    proxy = rig.serve()
    assert (knock(proxy, 0), knock(proxy, 65534)) == ("R", "")
    eventually(lambda: "refused a login from uid 65534" in proxy.log)


def test_the_same_user_in_another_container_is_refused(rig):
    unshare = ["unshare", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user cannot make a PID namespace")
    assert knock(rig.serve(), os.geteuid(), *unshare) == ""
