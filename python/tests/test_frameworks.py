"""The loader under accelerate, Trainer and Lightning, and the recipes of the manual."""

import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from support import ROOT, eventually, examples_of

PYTHON = os.environ.get("RANKSTORE_TEST_FRAMEWORKS")
HERE = Path(__file__).with_name("frameworks")
PAGE = "docs/frameworks.md"
RECIPES = dict(zip(["accelerate", "trainer", "lightning", "fsdp2"], examples_of(PAGE), strict=True))

pytestmark = pytest.mark.skipif(PYTHON == "", reason="RANKSTORE_TEST_FRAMEWORKS is empty")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copy(HERE / "project.py", tmp_path)


@pytest.mark.parametrize("framework", ["accelerate", "trainer", "lightning"])
def test_a_run_resumes_exactly_from_each_of_its_checkpoints(spawn, tmp_path, framework):
    assert spawn(PYTHON, HERE / "resumptions.py", framework, tmp_path).finish()[-1] == "checked"


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_streams_of_unequal_length_are_neither_cut_short_nor_hang(spawn, tmp_path, framework):
    flags = "--rdzv-backend rankstore --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    torchrun = "torch.distributed.run", *flags.split(), "--nproc-per-node", 2
    job = started(spawn, 0, *torchrun, HERE / "resumptions.py", framework, tmp_path)
    assert "".join(job.finish()).count("checked") == 2


def block(language, start, port):
    blocks = re.findall(f"```{language}\n({start}.*?)```", (ROOT / PAGE).read_text(), re.DOTALL)
    return blocks[0].replace("node-0", "127.0.0.1").replace("29400", str(port))


def started(spawn, node, *command, **environment):
    child = spawn(PYTHON, "-m", *command, NODE=node, **environment)
    # Importing a framework takes each worker about ten seconds of a core.
    child.allow(300)
    return child


def kill_the_last(nodes):
    def errors():
        return "\n".join(node.errors() for node in nodes)

    eventually(lambda: len(list(Path().glob("paused-*"))) == len(nodes), errors)
    os.killpg(nodes[-1].process.pid, signal.SIGKILL)
    nodes.pop().process.wait()
    Path("killed").touch()


def assert_each_sample_was_trained_on_twice(first_size, last_size):
    steps = list(map(json.loads, Path("steps").read_text().splitlines()))
    totals = [sum(seen) for _, seen in steps]
    resumed = next(step for step in range(1, len(steps)) if totals[step] <= totals[step - 1])
    # It went on from the checkpoint after four steps.
    assert totals[resumed] == totals[3] + 4 * last_size
    assert (steps[0][0], steps[-1]) == (first_size, [last_size, [2] * 100])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_goes_on_without_a_killed_node(spawn, port, recipe):
    Path("train.py").write_text(RECIPES[recipe])
    flags = shlex.split(block("sh", "torchrun", port))[1:]

    def start(node):
        # The nodes share a machine, so each needs a name, and only one may host.
        own = ["--local-addr", f"127.0.0.{node + 1}", "--rdzv-conf", f"is_host={int(node == 0)}"]
        return started(spawn, node, "torch.distributed.run", *own, *flags)

    nodes = list(map(start, range(3)))
    kill_the_last(nodes)
    for node in nodes:
        node.finish()
    assert_each_sample_was_trained_on_twice(3, 2)


def test_accelerate_launch_with_a_config_file_waits_for_a_killed_machine(spawn, job, port):
    job.url = f"tcp://127.0.0.1:{port}"
    Path("train.py").write_text(RECIPES["accelerate"])
    Path("accelerate.yaml").write_text(block("yaml", "compute", port))

    def start(node):
        line = block("sh", "accelerate", port).replace("rank 0", f"rank {node}")
        command = "accelerate.commands.accelerate_cli", *shlex.split(line)[1:]
        return started(spawn, node, *command, PET_LOCAL_ADDR=f"127.0.0.{node + 1}")

    nodes = [start(0)]
    # On one machine, the first to come hosts the store.
    eventually(lambda: "1 of at least 2" in job.command("status"), nodes[0].errors)
    nodes.append(start(1))
    kill_the_last(nodes)
    for node in nodes[0], start(1):
        node.finish()
    assert_each_sample_was_trained_on_twice(2, 2)
