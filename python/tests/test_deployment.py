"""The files in `deploy`. Only their addresses are changed, to free ports on loopback."""

import getpass
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import yaml
from support import ROOT, eventually, reserve_port

import rankstore

DEPLOY, TRAIN = ROOT / "deploy", Path(__file__).with_name("train.py")


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    """Puts one on the path that runs this Python."""
    script = tmp_path / "torchrun"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m torch.distributed.run "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def serve(spawn, command, variables):
    """Gives the store's address and the admin port's, by the ports that they were to have."""
    ports = {
        name: variables[name].split(":")[1] for name in ("RANKSTORE_LISTEN", "RANKSTORE_ADMIN")
    }
    server = spawn(*command, **variables | dict.fromkeys(ports, "127.0.0.1:0"))
    return {int(port): server.line().split("://")[1] for port in ports.values()}


def test_kubernetes(spawn, torchrun):
    deployment, service, job = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]
    (server,), (exposed,) = pod["spec"]["containers"], service["spec"]["ports"]
    variables = {variable["name"]: variable["value"] for variable in server["env"]}
    served = serve(spawn, ["rankstore", *server["args"]], variables)
    addresses = {port["name"]: served[port["containerPort"]] for port in server["ports"]}
    for probe in server["readinessProbe"]["httpGet"], server["livenessProbe"]["httpGet"]:
        with urllib.request.urlopen(f"http://{addresses[probe['port']]}{probe['path']}") as reply:
            assert reply.read().strip() == b"ok"

    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    (agent,) = job["spec"]["template"]["spec"]["containers"]
    name = f"{service['metadata']['name']}:{exposed['port']}"
    command = shlex.join(agent["command"]).replace(name, addresses[exposed["targetPort"]])
    command = command.replace("$(POD_IP)", "127.0.0.1").replace("$(JOB_UID)", "c0ffee")
    command = shlex.split(command.replace("train.py", str(TRAIN)))
    first, second = [spawn(*command) for _ in range(job["spec"]["parallelism"])]
    assert first.line().startswith("weights") and first.finish() == second.finish()[1:]


def test_the_dockerfiles_command(spawn):
    lines = dict(re.findall(r"^(ENV|ENTRYPOINT|CMD|EXPOSE) (.*)", read("Dockerfile"), re.MULTILINE))
    command = yaml.safe_load(lines["ENTRYPOINT"]) + yaml.safe_load(lines["CMD"])
    served = serve(spawn, command, dict(word.split("=") for word in lines["ENV"].split()))
    assert list(served) == list(map(int, lines["EXPOSE"].split()))
    assert rankstore.open(f"tcp://{served[29500]}").add("n", 1) == 1


def test_the_systemd_units_command(spawn, tmp_path):
    unit = read("rankstore.service").replace("#Environment", "Environment")
    unit = unit.replace("/var/lib/rankstore", str(tmp_path)).replace("/usr/local/bin/", "")
    command = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    served = serve(spawn, command, dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.MULTILINE)))
    rankstore.open(f"tcp://{served[29500]}").set("k", "v")
    assert rankstore.open(f"sqlite://{tmp_path}/store").get("k") == b"v"


def read(name):
    return (DEPLOY / name).read_text()


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
PluginDir={libraries}/slurm-wlm
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def slurm(spawn, tmp_path, monkeypatch):
    if not os.environ["RANKSTORE_TEST_SLURM"]:
        pytest.skip("Slurm comes from Debian's packages, and RANKSTORE_TEST_SLURM is empty")
    usr = Path(os.environ["RANKSTORE_TEST_SLURM"]) / "usr"
    (libraries,) = (usr / "lib").glob("*-linux-gnu")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{libraries}:{libraries}/slurm-wlm")
    monkeypatch.setenv("PATH", f"{usr}/bin:{usr}/sbin", prepend=":")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    subprocess.run(["mungekey", "--keyfile", tmp_path / "key"], check=True)
    files = [f"--{kind}-file={tmp_path / kind}" for kind in ("key", "pid", "seed")]
    spawn("munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *files)
    eventually((tmp_path / "munge").exists)
    with reserve_port() as (_, controller_port), reserve_port() as (_, node_port):
        names = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser()}
        ports = {"controller_port": controller_port, "node_port": node_port}
        conf = SLURM_CONF.format(folder=tmp_path, libraries=libraries, **names, **ports)
        (tmp_path / "slurm.conf").write_text(conf)
        controller = spawn("slurmctld-wlm", "-D")
        node = spawn("slurmd-wlm", "-D", "-N", "localhost", "-d", usr / "sbin" / "slurmstepd-wlm")
        eventually(
            lambda: "idle" in subprocess.getoutput("sinfo --noheader --format %T").split(),
            lambda: controller.errors() + node.errors(),
        )
        yield
        subprocess.run(["scancel", "--full", "--partition", "all"], check=True)


def test_slurm(slurm, spawn, torchrun, tmp_path):
    log = tmp_path / "log"
    command = ["sbatch", "--parsable", "--nodes", "1", "--output", log, DEPLOY / "train.sbatch"]
    variables = {"RANKSTORE_LISTEN": "127.0.0.1:0", "CRASH_ONCE": tmp_path / "crashed"}
    job = spawn(*command, "--local-addr=127.0.0.1", TRAIN, WORKERS_PER_NODE=2, **variables)
    show = f"scontrol show job {job.line()}"
    ending = eventually(
        lambda: re.search("JobState=(COMPLETED|FAILED)", subprocess.getoutput(show))
    )
    assert ending[1] == "COMPLETED", log.read_text()
    assert "rankstore status tcp://localhost:" in log.read_text()
    assert log.read_text().count("weights") == 2 and (tmp_path / "crashed").exists()
