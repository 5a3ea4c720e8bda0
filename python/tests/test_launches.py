"""Launch lines as people write them, on several hosts. Those that c10d can run, it runs too."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from agents import HERE, python, shell
from support import ROOT, eventually

BOTH = pytest.mark.parametrize("backend", ["rankstore", "c10d"])
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
RUN = ["rankstore", "run"]

GLOO = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(os.environ["RANK"], os.environ["MASTER_ADDR"], flush=True)
dist.destroy_process_group()
"""
SAYS_RANK = "echo $RANK/$WORLD_SIZE"
IDLES = "; until [ -e stop ]; do sleep 0.1; done"
WAITS = "echo $RANKSTORE_ATTEMPT:$RANK/$WORLD_SIZE" + IDLES


def launch_on(host, line, worker, backend="rankstore", **environment):
    return host.spawn(*TORCHRUN, "--rdzv-backend", backend, *line.split(), *worker, **environment)


def outputs(*agents):
    return [line for agent in agents for line in agent.finish()]


def serve(host):
    host.spawn("rankstore", "serve", "--listen", "0.0.0.0:29400").line()
    return f"tcp://{host.address}:29400"


def until_status(host, url, text):
    def look():
        return host.shell(f"rankstore --timeout 3s status {url} 2>&1 || true")

    return eventually(lambda: text in look(), look)


def as_on_debian(network):
    """Each host takes its own name for a loopback address."""
    head, other = network.add("head"), network.add("other")
    head.know({"head": "127.0.1.1", "other": other.address})
    other.know({"other": "127.0.1.1", "head": head.address})
    return head, other


# Addresses.


@BOTH
@pytest.mark.parametrize("own", ["head", "localhost"])
def test_the_head_is_given_its_name_or_localhost(network, backend, own):
    head, other = as_on_debian(network)
    endpoints = {head: f"{own}:29400", other: f"{head.address}:29400"}
    agents = [
        launch_on(host, f"--nnodes 2 --rdzv-endpoint {endpoint}", shell(SAYS_RANK), backend)
        for host, endpoint in endpoints.items()
    ]
    assert outputs(*agents) == ["0/2", "1/2"]
    assert backend == "c10d" or [agent.errors() for agent in agents] == ["", ""]


@pytest.mark.parametrize("endpoint", ["10.77.0.1:29500", "[fd77::1]"])
def test_the_head_hosts_an_address_that_its_name_does_not_give_and_gloo_meets(network, endpoint):
    line = f"--nnodes 2 --rdzv-endpoint {endpoint}"
    agents = [launch_on(host, line, python(GLOO)) for host in as_on_debian(network)]
    assert outputs(*agents) == ["0 head", "1 head"]


@pytest.mark.parametrize("names", ["known to their own host", "unknown", "another host's"])
def test_workers_get_one_address_that_works_where_node_0s_name_does_not(network, names):
    first, second = network.add("38a1c0"), network.add("f09b77")
    for host in (first, second):
        # As Docker's bridge does, it gives each host the same address.
        host.shell("ip link add bridge0 up type bridge; ip address add 172.17.0.1/16 dev bridge0")
        known = {first.name: host.address} if names == "another host's" else {}
        host.know({} if names == "unknown" else {**known, host.name: host.address})
    # Node 0 is not the one that hosts, so no endpoint names it.
    line = f"--nnodes 2 --rdzv-endpoint {second.address}"
    agents = [launch_on(host, line, python(GLOO)) for host in (first, second)]
    assert outputs(*agents) == [f"0 {first.address}", f"1 {first.address}"]


def test_a_name_that_appears_late_is_hosted_then(network):
    hosts = network.cluster("pod-0", "pod-1")
    agents = [
        launch_on(host, "--nnodes 2 --rdzv-endpoint lead", shell(SAYS_RANK)) for host in hosts
    ]
    for host, agent in zip(hosts, agents, strict=True):
        agent.logged("'lead' is unknown here")
        host.know({"lead": hosts[0].address})
    assert outputs(*agents) == ["0/2", "1/2"]


def test_a_local_addr_that_the_others_cannot_reach_fails_with_the_remedy(network):
    line = "--nnodes 2 --rdzv-endpoint head --local-addr 127.0.0.1"
    hosts = network.cluster("head", "other")
    for agent in [host.spawn(*RUN, *line.split(), *shell("true")) for host in hosts]:
        agent.finish(status=1)
        assert re.search("cannot reach node 0 .* Give each node a --local-addr", agent.errors())
        assert "Traceback" not in agent.errors()


def test_a_job_of_one_node_admits_only_its_own_machine(network):
    box, stranger = network.cluster("box", "stranger")
    agent = launch_on(box, "--rdzv-endpoint box", shell("echo $MASTER_ADDR:$MASTER_PORT" + IDLES))
    for address in ("box:29400", agent.line()):
        add = f"rankstore --timeout 1s add tcp://{address} n 1 || echo refused"
        assert (box.shell(add), stranger.shell(add)) == ("1\n", "refused\n")
    wider = box.spawn(*RUN, "--nnodes=2", "--rdzv-endpoint=box", *shell("true"))
    wider.finish(status=1)
    assert "give all nodes another port" in wider.errors()


# Lines.


@pytest.mark.parametrize(
    ("launcher", "line"),
    [
        (TORCHRUN, "--master-addr cn-2 --master-port 1234"),
        (TORCHRUN, "--master-addr cn-2 --master-port 1234 --rdzv-backend rankstore"),
        (TORCHRUN, "--rdzv-endpoint cn-2 --rdzv-backend rankstore"),
        (RUN, "--master_addr=cn-2 --master_port=1234"),
        (RUN, "--rdzv_endpoint=cn-2 --rdzv_backend=c10d"),
    ],
    ids=["static", "master", "endpoint", "run-static", "run-c10d"],
)
def test_node_ranks_are_kept(network, launcher, line):
    worker = shell("echo $RANK $MASTER_ADDR")
    agents = [
        host.spawn(*launcher, "--nnodes=2", f"--node-rank={rank}", *line.split(), *worker)
        for rank, host in enumerate(network.cluster("cn-2", "cn-1"))
    ]
    assert outputs(*agents) == ["0 cn-2", "1 cn-2"]
    is_stock = launcher == TORCHRUN and "rankstore" not in line
    assert is_stock or [agent.errors() for agent in agents] == ["", ""]


@pytest.mark.parametrize("launcher", [TORCHRUN, RUN], ids=["static", "run"])
def test_a_static_line_works_on_a_clone_of_the_head_and_with_a_wrong_local_addr(network, launcher):
    hosts = [network.add("vm"), network.add("vm")]
    line = ["--nnodes=2", "--master-addr=vm", "--local-addr=127.0.0.1"]
    agents = []
    for rank, host in enumerate(hosts):
        host.know({"vm": hosts[0].address})
        worker = shell("echo $RANK $MASTER_ADDR")
        agents.append(host.spawn(*launcher, *line, f"--node-rank={rank}", *worker))
    assert outputs(*agents) == ["0 vm", "1 vm"]


def test_an_operators_variables_are_enough_with_a_master_that_is_only_forwarded(network):
    master, worker = network.add("master-0"), network.add("worker-0")
    # The master's machine takes this address's packets, and none of its interfaces has it.
    master.shell("ip route add local 10.96.0.7 dev lo")
    worker.shell(f"ip route add 10.96.0.7 via {master.address}")
    variables = {"PET_NNODES": 2, "PET_MASTER_ADDR": "10.96.0.7", "PET_MASTER_PORT": 23456}
    agents = [
        host.spawn(*RUN, *shell("echo $RANK $MASTER_ADDR"), PET_NODE_RANK=rank, **variables)
        for rank, host in enumerate((master, worker))
    ]
    assert outputs(*agents) == ["0 10.96.0.7", "1 10.96.0.7"]


@BOTH
def test_a_newcomer_with_a_greater_maximum_is_taken_in(network, backend):
    first, second = network.cluster("pod-0", "pod-1")
    line = "--rdzv-id 5 --rdzv-endpoint pod-0 --rdzv-conf last_call_timeout=1 --nnodes 1:"
    worker = shell(SAYS_RANK + "; [ $WORLD_SIZE = 2 ] || exec sleep 600")
    # Without it, c10d hangs whenever a job grows.
    unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": int(backend == "c10d")}
    running = launch_on(first, line + "2", worker, backend, **unshared)
    assert running.line() == "0/1"
    assert outputs(running, launch_on(second, line + "3", worker, backend, **unshared)) == [
        "0/2",
        "1/2",
    ]


SWEEP = """
import os, sys
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
before, nodes = dict(os.environ), int(sys.argv[2])
for trial, backend in zip("abc", (sys.argv[1], sys.argv[1], "c10d")[: 4 - nodes]):
    config = LaunchConfig(nodes, nodes, 1, run_id=trial, rdzv_backend=backend, start_method="fork")
    config.rdzv_endpoint = "head" if nodes > 1 else ""
    print(*elastic_launch(config, lambda: os.environ["TORCHELASTIC_RUN_ID"])().values())
assert not any("RANKSTORE" in name for name in os.environ.keys() - before)
"""


@pytest.mark.parametrize(("backend", "nodes"), [("rankstore", 1), ("c10d", 1), ("rankstore", 2)])
def test_one_process_launches_several_times(network, backend, nodes):
    hosts = network.cluster("head", "other")[:nodes]
    sweeps = [host.spawn(sys.executable, "-c", SWEEP, backend, nodes) for host in hosts]
    assert outputs(*sweeps) == (["a", "b", "c"] if nodes == 1 else ["a", "b"] * 2)
    assert not any("lost its data" in sweep.errors() for sweep in sweeps)


def test_the_readmes_example(network, torchrun, tmp_path):
    (example,) = re.findall(r"```sh\n(pip install .*?)```", (ROOT / "README.md").read_text(), re.S)
    *_, launch, status = [line for line in example.splitlines() if line][:3]
    (tmp_path / "train.py").write_text(
        "import os, time\nif os.environ['RANK'] == '1': time.sleep(600)\n" + GLOO
    )
    (box,) = network.cluster("box")
    box.spawn("sh", "-c", f"{launch}\nwait")
    look = f"({status}\n) 2>&1 || true"
    eventually(lambda: "waiting for rank 1 (box)" in box.shell(look), lambda: box.shell(look))


@pytest.mark.parametrize("variable", ["RANKSTORE_TEST_OLD_TORCHRUN", "RANKSTORE_TEST_TLS_PYTHON"])
def test_the_oldest_and_the_newest_pytorch_recover_end_and_fail(network, tmp_path, variable):
    interpreter, hosts = os.environ[variable], network.cluster("cn-2", "cn-1")
    launchers = (["torch.distributed.run", "--rdzv-backend=rankstore"], ["rankstore", "run"])

    def launch(*worker, **environment):
        line = ["--nnodes=2", "--max-restarts=1", "--master-addr=cn-2"]
        return [
            host.spawn(
                interpreter, "-m", *launcher, *line, f"--node-rank={rank}", *worker, **environment
            )
            for rank, (host, launcher) in enumerate(zip(hosts, launchers, strict=True))
        ]

    agents = launch(HERE / "train.py", CRASH_ONCE=tmp_path / "crashed")
    first, second = outputs(*agents)
    assert first == second and first.startswith("weights") and (tmp_path / "crashed").exists()
    assert not any("only its rendezvous" in agent.errors() for agent in agents)

    for agent in launch(*shell("echo $TORCHELASTIC_RESTART_COUNT; [ $RANK = 0 ] && sleep 600")):
        assert agent.finish(status=1)[-1:] in (["0"], ["1"])
        assert "the job has failed: rank 1 (cn-1) exited with 1" in agent.errors().splitlines()[-1]

    agents = launch(*shell("echo up; until [ -e stop ]; do sleep 0.1; done; echo saved"))
    assert [agent.line() for agent in agents] == ["up", "up"]
    agents[1].process.terminate()
    agents[1].finish(status=1)
    agents[0].logged("node 1 (cn-1) was stopped")
    (tmp_path / "stop").touch()
    assert agents[0].finish() == ["saved"]


# One job, or two.


@pytest.mark.parametrize(
    ("backend", "line"), [("rankstore", "--rdzv-id 1"), ("rankstore", ""), ("c10d", "--rdzv-id 1")]
)
def test_a_one_node_line_that_is_started_twice_has_no_false_success(network, backend, line):
    (box,) = network.cluster("box")
    line += " --rdzv-endpoint localhost"
    first = launch_on(box, line, shell("echo first" + IDLES), backend)
    assert first.line() == "first"
    second = launch_on(box, line, shell("echo second"), backend)
    if backend == "rankstore":
        assert second.finish() == ["second"]
    (network.folder / "stop").touch()
    first.finish()


def test_a_second_static_job_on_one_master_and_port_is_refused(network):
    head, other = network.cluster("head", "other")
    line = ["--nnodes=2", "--master-addr=head"]
    first = head.spawn(*RUN, *line, *shell("echo first"))
    until_status(head, "tcp://head:29500", "1 of at least 2 nodes have come")
    second = head.spawn(*RUN, *line, *shell("echo second"))
    assert second.finish(status=1) == [] and "another node 0 hosts" in second.errors()
    assert outputs(first, other.spawn(*RUN, *line, "--node-rank=1", *shell("true"))) == ["first"]


def test_a_host_that_has_finished_stays_while_the_others_restart(network):
    head, _ = hosts = network.cluster("head", "other")
    worker = shell(f"[ $NODE = head ] && exit; {WAITS}; [ $RANKSTORE_ATTEMPT = 2 ]")
    line = "--nnodes 1:2 --max-restarts 1 --rdzv-endpoint head"
    agents = [launch_on(host, line, worker) for host in hosts]
    until_status(head, "tcp://head:29400", "head: rank 0, has finished")
    (network.folder / "stop").touch()
    assert outputs(*agents) == ["1:1/2", "2:0/1"]


def test_two_teams_without_ids_on_one_server_have_two_jobs(network):
    server, *hosts = network.cluster("server", "a-0", "b-0", "a-1", "b-1")
    line = f"--nnodes 2 --rdzv-endpoint {serve(server)}"

    def start(host):
        return launch_on(host, line, shell(f"echo {host.name[0]} $RANK $MASTER_ADDR"))

    agents = list(map(start, hosts[:2]))
    agents[0].logged("Without an --rdzv-id, only nodes with the same command meet")
    agents += map(start, hosts[2:])
    assert outputs(*agents) == ["a 0 a-0", "b 0 b-0", "a 1 a-0", "b 1 b-0"]


def test_only_a_spare_of_the_same_launch_shares_in_a_success(network):
    server, *hosts = network.cluster("server", "node", "spare", "other-script", "other-job")
    line = f"--rdzv-id 7 --rdzv-endpoint {(url := serve(server))}"
    node = launch_on(hosts[0], line, shell(WAITS), SLURM_JOB_ID=1)
    assert node.line() == "1:0/1"
    spare = launch_on(hosts[1], line, shell(WAITS), SLURM_JOB_ID=1)
    strangers = [
        launch_on(hosts[2], line, shell("true"), SLURM_JOB_ID=1),
        launch_on(hosts[3], line, shell(WAITS), SLURM_JOB_ID=2),
    ]
    until_status(server, url, "other-job, other-script, spare")
    (network.folder / "stop").touch()
    assert outputs(node, spare) == []
    for agent in [*strangers, launch_on(hosts[0], line, shell(WAITS), SLURM_JOB_ID=1)]:
        agent.finish(status=1)
        assert "this node has run nothing" in agent.errors()


def test_a_node_that_has_finished_does_not_hide_that_the_job_has_failed(network):
    worker = shell("[ $RANK = 0 ] || { until [ -e stop ]; do sleep 0.1; done; exit 1; }")
    head, _ = hosts = network.cluster("head", "other")
    agents = [launch_on(host, "--nnodes 2 --rdzv-endpoint head", worker) for host in hosts]
    until_status(head, "tcp://head:29400", "head: rank 0, has finished")
    (network.folder / "stop").touch()
    assert [agent.finish(status=1) for agent in agents] == [[], []]
    assert "succeeded, but the job has failed: rank 1 (other) exited with 1" in agents[0].errors()


# Patience, and one holder of a rank.

STEPS = """
import os, signal, time, torch, torch.distributed as dist
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
dist.init_process_group("gloo")
print("started", flush=True)
while True:
    stop = torch.tensor(len(asked) + os.path.exists("stop"))
    dist.all_reduce(stop)
    if stop:
        break
    time.sleep(0.1)
if os.environ["NODE"] == os.environ.get("SAVER"):
    while not os.path.exists("written"):
        time.sleep(0.05)
    dist.distributed_c10d._get_default_store().add("saves", 1)
    print("saved", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("store", ["hosted", "served"])
def test_an_outage_of_the_network_restarts_nothing(network, store):
    head, other = network.cluster("head", "other")
    url = serve(head) if store == "served" else "tcp://head:29400"
    line = "--nnodes 2 --rdzv-endpoint head --rdzv-conf ttl=3"
    agents = [launch_on(host, line, python(STEPS)) for host in (head, other)]
    assert [agent.line() for agent in agents] == ["started"] * 2
    other.unplug()
    agents[0].logged("node 1 (other) has been silent for 3s; attempt 1 goes on")
    agents[1].logged("the workers are paused")
    until_status(head, url, "other: rank 1, NO sign of life")
    other.plug_in()
    agents[0].logged("all nodes of attempt 1 are heard again")
    (network.folder / "stop").touch()
    assert outputs(*agents) == []


@pytest.mark.parametrize(
    ("backend", "signalled", "number"),
    [
        ("rankstore", 1, signal.SIGUSR1),
        ("rankstore", 0, signal.SIGTERM),
        ("c10d", 1, signal.SIGUSR1),
    ],
)
def test_a_rank_that_saves_after_a_signal_to_another_node_is_left_to_finish(
    network, backend, signalled, number
):
    hosts = network.cluster("head", "other")
    line = "--nnodes 2 --rdzv-endpoint head --signals-to-handle SIGTERM,SIGUSR1"
    saver = hosts[1 - signalled].name
    agents = [launch_on(host, line, python(STEPS), backend, SAVER=saver) for host in hosts]
    assert [agent.line() for agent in agents] == ["started"] * 2
    agents[signalled].process.send_signal(number)
    if signalled == 0:
        agents[0].logged("this node serves the others")
    else:
        agents[1].finish(status=1)
    (network.folder / "written").touch()
    assert agents[1 - signalled].line() == "saved"
    if backend == "rankstore":
        assert [agent.process.wait() for agent in agents] == [signalled == 0, signalled == 1]
        assert "closing signal" not in agents[1 - signalled].errors()


def test_ranks_that_agree_to_stop_for_a_signalled_node_go_on_with_a_spare(network):
    server, *hosts = network.cluster("server", "n-0", "n-1", "spare")
    line = f"--nnodes 2 --rdzv-id 7 --rdzv-endpoint {(url := serve(server))}"
    first, second = [launch_on(host, line, python(STEPS)) for host in hosts[:2]]
    assert [first.line(), second.line()] == ["started"] * 2
    spare = launch_on(hosts[2], line, python(STEPS))
    spare.logged("this node is a spare")
    second.process.terminate()
    assert [first.line(), spare.line()] == ["started"] * 2
    until_status(server, url, "1: node 1 (n-1) was stopped\n")
    (network.folder / "stop").touch()
    assert outputs(first, spare) == []


def states_of(pids):
    return [Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] for pid in pids]


def test_a_node_that_is_cut_off_holds_its_workers_before_a_spare_starts_its_own(network):
    server, old, new = network.cluster("server", "old", "spare")
    line = f"--rdzv-id 7 --rdzv-endpoint {serve(server)} --rdzv-conf ttl=3"
    # The worker's child is in a session of its own, and must be held too. torchrun halves `$$`.
    writes = "while :; do echo $RANKSTORE_ATTEMPT >> log; sleep 0.05; done"
    worker = shell(f"trap 'echo woken >> log' TERM; setsid sh -c '{writes}' & echo $$$$ $!; wait")
    first = launch_on(old, line, worker)
    pids = first.line().split()
    second = launch_on(new, line, worker)
    second.logged("this node is a spare")
    old.unplug()
    second.line()
    assert states_of(pids) == ["T", "T"]
    first.logged("the workers are paused: this node hears neither the job's store nor 1 of its")
    old.plug_in()
    first.logged("this node is a spare")
    assert not Path(f"/proc/{pids[0]}").exists()
    written = (network.folder / "log").read_text().split()
    assert written == sorted(written) and set(written) == {"1", "2"}


@pytest.mark.parametrize("nodes", [1, 2])
def test_workers_are_not_paused_while_all_agents_hear_each_other_without_the_store(network, nodes):
    server, *hosts = network.cluster("server", "n-0", "n-1")
    line = f"--nnodes {nodes} --rdzv-id 7 --rdzv-endpoint {serve(server)} --rdzv-conf ttl=6"
    agents = [launch_on(host, line, shell(WAITS)) for host in hosts]
    if nodes == 1:
        eventually(lambda: any("is a spare" in agent.errors() for agent in agents))
    else:
        assert [agent.line() for agent in agents] == ["1:0/2", "1:1/2"]
    server.unplug()
    # The length of the outage is what is tested.
    time.sleep(15)
    server.plug_in()
    (network.folder / "stop").touch()
    assert outputs(*agents) == ["1:0/1"] * (nodes == 1)
    assert not any("paused" in agent.errors() for agent in agents)


def test_workers_that_need_no_store_finish_after_the_hosting_agent_has_died(network):
    line = ["--nnodes=2", "--master-addr=head", "--rdzv-conf=ttl=6"]
    first, second = [
        host.spawn(*RUN, *line, f"--node-rank={rank}", *shell(WAITS))
        for rank, host in enumerate(network.cluster("head", "other"))
    ]
    assert [first.line(), second.line()] == ["1:0/2", "1:1/2"]
    first.process.kill()
    # The length of the outage is what is tested.
    time.sleep(10)
    (network.folder / "stop").touch()
    assert second.finish() == [] and "paused" not in second.errors()


def test_a_job_waits_for_its_hosting_agent_to_come_back_at_another_address(network):
    head, other = network.cluster("pod-0", "pod-1")
    line = "--nnodes 2 --rdzv-endpoint pod-0 --rdzv-conf ttl=3"
    first, second = [launch_on(host, line, shell(WAITS)) for host in (head, other)]
    assert [first.line(), second.line()] == ["1:0/2", "1:1/2"]
    head.power_off()
    second.logged("the workers are paused")
    head = network.add("pod-0")
    for host in (head, other):
        host.know({"pod-0": head.address, "pod-1": other.address})
    first = launch_on(head, line, shell(WAITS))
    assert [first.line(), second.line()] == ["2:0/2", "2:1/2"]
    (network.folder / "stop").touch()
    assert outputs(first, second) == []
