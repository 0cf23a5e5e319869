"""The image, and the files that deploy it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import psycopg
import pytest
import yaml

from pgweir.demo.postgres import free_port
from support.command import pgweir
from support.logins import needs
from support.rig import eventually

ROOT = Path(__file__).parents[2]
URL = "postgresql://app:hunter2@db/app"
IMAGE_VARIABLES = dict(re.findall(r"(PGWEIR_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))


@pytest.mark.parametrize("name", ["sidecar", "shared"])
def test_kubernetes_files_set_what_pgweir_reads_and_probe_what_it_serves(rig, name):
    pod = next(yaml.safe_load_all((ROOT / f"config/kubernetes/{name}.yaml").read_text()))["spec"]["template"]["spec"]
    container = pod.get("initContainers", pod["containers"])[0]
    variables = {each["name"]: each.get("value", URL) for each in container["env"]}
    shown = pgweir("check", "--all", **(IMAGE_VARIABLES | variables)).stdout
    for variable in variables.keys() - {"PGWEIR_URL"}:
        assert f"{variable.removeprefix('PGWEIR_').lower()}: {variables[variable].removesuffix('s')}\n" in shown
    assert f"metrics: 0.0.0.0:{container['ports'][-1]['containerPort']}" in shown
    proxy = rig.serve()
    assert [proxy.get(probe["httpGet"]["path"])[0] for key, probe in container.items() if "Probe" in key] == [200, 200]


def test_the_compose_files_load(rig):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert all(
        (ROOT / volume.split(":")[0]).exists() for each in services.values() for volume in each.get("volumes", [])
    )
    proxy = rig.serve(pool_size=3)
    command = [sys.executable, *services["load"]["entrypoint"][1:-1], "4"]
    with subprocess.Popen(command, env=os.environ | {"DATABASE_URL": proxy.url}) as load:
        try:
            eventually(lambda: proxy.metric("pgweir_clients") == 20 and proxy.metric("pgweir_transactions_total") > 200)
            assert proxy.metric("pgweir_held_seconds_total", application_name="jobs") > 0
        finally:
            load.terminate()
    assert load.returncode == 0
    eventually(lambda: proxy.metric("pgweir_clients") == 0)


@pytest.mark.deployment
def test_docker_compose_reads_its_file():
    needs(shutil.which("docker-compose"), "docker-compose")
    read = subprocess.run(["docker-compose", "config", "--format=json"], cwd=ROOT, capture_output=True, check=True)
    assert pgweir("check", **json.loads(read.stdout)["services"]["pgweir"]["environment"]).returncode == 0


@pytest.mark.deployment
def test_systemd_reads_the_unit(tmp_path):
    needs(shutil.which("systemd-analyze"), "systemd")
    unit = tmp_path / "pgweir.service"
    unit.write_text((ROOT / "config/systemd" / unit.name).read_text().replace("/opt/pgweir", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


class Buildah:
    """It needs no daemon and no registry."""

    def __init__(self, directory):
        self.command = ["buildah", "--storage-driver=vfs", f"--root={directory}/store", f"--runroot={directory}/run"]

    def __call__(self, *arguments):
        return subprocess.run([*self.command, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def make_base(self, tree):
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", tree], check=True, stdout=subprocess.DEVNULL)
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", tree / "host-authorities.crt")  # for a package mirror
        container = self("from", "scratch")
        self("copy", container, tree, "/")
        self("config", "--env=PATH=/usr/sbin:/usr/bin", "--env=PIP_CERT=/host-authorities.crt", container)
        self("commit", "--rm", container, "base")


@pytest.mark.deployment
@pytest.mark.timeout(1800)
def test_the_image(rig, tmp_path):
    needs(
        shutil.which("buildah") and shutil.which("debootstrap") and not os.geteuid(), "buildah or debootstrap, as root,"
    )
    rig.stack.callback(shutil.rmtree, tmp_path, ignore_errors=True)
    buildah = Buildah(tmp_path)
    buildah.make_base(tmp_path / "tree")
    buildah("build", "--isolation=chroot", "--format=docker", "--build-arg=BASE=localhost/base", "--tag=pgweir", ROOT)
    config = json.loads(buildah("inspect", "--type=image", "pgweir"))["Docker"]["config"]
    container, port, metrics = buildah("from", "--pull-never", "pgweir"), free_port(), free_port()
    tree = Path(buildah("mount", container))
    assert not [path for name in ("gcc*", "cc", "pip*") for path in tree.glob(f"**/bin/{name}")]
    variables = {
        "URL": rig.url,
        "LISTEN": port,
        "METRICS": metrics,
        "STATS_USERS": "postgres",
        "CLIENT_TLS": "required",
    }
    run = [
        "run",
        "--isolation=chroot",
        *(f"--env=PGWEIR_{name}={value}" for name, value in variables.items()),
        container,
    ]
    assert buildah(*run, "id", "-u") == "65534"
    log = rig.directory / "log"
    with (
        log.open("w") as out,
        subprocess.Popen([*buildah.command, *run, *config["Entrypoint"], *config["Cmd"]], stderr=out) as outer,
    ):
        eventually(lambda: "(compiled, native transport" in log.read_text() or outer.poll() is not None)
        inner = psutil.Process(outer.pid).children(recursive=True)[-1]
        try:
            with psycopg.connect(rig.postgres.url(rig.name, port)) as client:
                assert client.execute("select 6 * 7").fetchone() == (42,)
            buildah(*run, *config["Healthcheck"]["Test"][1:])
            assert f"{rig.name}/postgres" in buildah(*run, "pgweir", "top")
            written = [path for path in tree.rglob("*") if path.lstat().st_uid == 65534]
        finally:
            inner.terminate()
    assert outer.returncode == 0 and not written
