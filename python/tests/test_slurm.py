"""`deploy/train.sbatch` on a real Slurm, whose controller and nodes each have a host."""

import os
import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, eventually

CONF = """
ClusterName=test
SlurmctldHost=control
SlurmUser=nobody
SlurmdUser=nobody
AuthInfo=socket={folder}/munge
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/control.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/linear
MpiDefault=none
MailProg=/bin/true
KillWait=60
NodeName=node-[1-3]
PartitionName=all Nodes=ALL Default=YES
"""

# It notes each start. On SIGTERM it takes longer to save than torchrun allows by default.
WORKER = """
import os, signal, subprocess, sys, time
def note(file, text):
    with open(file, "a") as lines:
        lines.write(text + "\\n")
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(33)
    note("saved", subprocess.getoutput("rankstore --timeout 5s add env:// saved 1"))
    sys.exit(0)
if "--saves" in sys.argv:
    signal.signal(signal.SIGTERM, save)
note("starts", f"{os.environ['RANKSTORE_ATTEMPT']} {os.environ['SLURMD_NODENAME']}")
while not os.path.exists("stop"):
    time.sleep(0.05)
sys.exit("--fails" in sys.argv)
"""

# As root, Slurm would set its groups, which a user namespace forbids.
AS_NOBODY = ["unshare", "--map-user=nobody", "--map-group=65534"]


class Slurm:
    def __init__(self, network, plugins, programs):
        self.folder = folder = network.folder
        (folder / "slurm.conf").write_text(CONF.format(folder=folder, plugins=plugins))
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "worker.py").write_text(WORKER)
        self.control, *nodes = network.cluster("control", "node-1", "node-2", "node-3")
        self.nodes = {node.name: node for node in nodes}
        self.shell("mungekey --keyfile $PWD/key")
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        self.control.spawn(
            *AS_NOBODY, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files
        )
        eventually((folder / "munge").exists)
        daemons = [self.control.spawn(*AS_NOBODY, "slurmctld", "-D")]
        daemons += [
            node.spawn(*AS_NOBODY, "slurmd", "-D", "-d", programs / "slurmstepd") for node in nodes
        ]
        eventually(
            lambda: self.shell("sinfo --noheader --format '%D %T' || true") == "3 idle\n",
            lambda: "".join(daemon.errors() for daemon in daemons),
        )

    def shell(self, script):
        return self.control.shell(shlex.join([*AS_NOBODY, "sh", "-ec", script]))

    def submit(self, variables="", arguments=""):
        sbatch = "sbatch --parsable --nodes 3 --output log --open-mode append"
        line = f"{sbatch} {ROOT}/deploy/train.sbatch worker.py {arguments}"
        self.job = self.shell(f"WORKERS_PER_NODE=1 {variables} {line}").strip()

    def lines(self, name, count=0):
        def read():
            return path.read_text().splitlines() if (path := self.folder / name).exists() else []

        eventually(lambda: len(read()) >= count, lambda: (self.folder / "log").read_text())
        return read()

    def lose(self, name):
        self.nodes[name].power_off()
        # By itself, Slurm would take minutes to notice.
        self.shell(f"scontrol update NodeName={name} State=DOWN Reason=lost")

    def ending(self):
        def look():
            job = self.shell(f"scontrol show job {self.job}")
            ended = re.search("JobState=(COMPLETED|FAILED|CANCELLED|NODE_FAIL)", job)
            return "REQUEUED" if "Restarts=1" in job else ended and ended[1]

        return eventually(look, lambda: "\n".join(self.lines("log")))


@pytest.fixture
def slurm(network, torchrun, monkeypatch):
    if not os.environ["RANKSTORE_TEST_SLURM"]:
        pytest.skip("Slurm comes from Debian's packages, and RANKSTORE_TEST_SLURM is empty")
    installed = Path(os.environ["RANKSTORE_TEST_SLURM"])
    (plugins,) = installed.glob("root/usr/lib/*/slurm-wlm")
    monkeypatch.setenv("PATH", str(installed / "bin"), prepend=":")
    monkeypatch.setenv("SLURM_CONF", str(network.folder / "slurm.conf"))
    slurm = Slurm(network, plugins, installed / "bin")
    assert slurm.shell("sinfo --version").startswith("slurm-wlm 24.11")
    return slurm


def test_a_job_whose_spare_replaced_a_lost_node_is_completed(slurm):
    slurm.submit("MIN_NODES=2 MAX_NODES=2")
    # The first node runs the script and the server.
    lost = max(start.split()[1] for start in slurm.lines("starts", 2))
    status = slurm.lines("log")[0].partition("run: ")[2]
    assert "running, attempt 1" in slurm.shell(status)
    assert "only with a token" in slurm.shell(f"{status.partition(') ')[2]} 2>&1 || true")
    (token_file,) = slurm.folder.glob("*.token")
    token = token_file.read_text().strip()
    assert len(token) == 32 and token_file.stat().st_mode & 0o077 == 0
    assert token not in slurm.shell("cat log /proc/[0-9]*/cmdline 2>/dev/null || true")
    slurm.lose(lost)
    others = [f"2 {name}" for name in slurm.nodes if name != lost]
    assert sorted(slurm.lines("starts", 4)[2:]) == others
    (slurm.folder / "stop").touch()
    assert slurm.ending() == "COMPLETED", slurm.lines("log")
    assert not token_file.exists()


def test_a_job_whose_script_fails_is_failed(slurm):
    (slurm.folder / "stop").touch()
    slurm.submit(arguments="--fails")
    assert slurm.ending() == "FAILED", slurm.lines("log")


@pytest.mark.parametrize(("lost", "variables"), [("node-3", ""), ("node-1", "MIN_NODES=2")])
def test_a_job_that_has_too_few_nodes_or_has_lost_its_first_is_requeued(slurm, lost, variables):
    slurm.submit(variables)
    slurm.lines("starts", 3)
    slurm.lose(lost)
    assert slurm.ending() == "REQUEUED", slurm.lines("log")


def test_cancelled_workers_have_the_whole_grace_and_their_store(slurm):
    slurm.submit(arguments="--saves")
    slurm.lines("starts", 3)
    slurm.shell(f"scancel {slurm.job}")
    assert slurm.ending() == "CANCELLED"
    assert sorted(slurm.lines("saved")) == ["1", "2", "3"], slurm.lines("log")
