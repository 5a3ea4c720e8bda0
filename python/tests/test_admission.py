"""Who gets in to a job's servers, on several hosts."""

import sys

import pytest
from agents import python, shell
from test_launches import GLOO, IDLES, RUN, outputs

TOKEN = "hunter2-hunter2-hunter2"
SAYS_SERVER = "echo $MASTER_ADDR:$MASTER_PORT" + IDLES
# Stock workers, which stay until they are told to go.
TRAINS = GLOO.replace(
    "dist.destroy_process_group()",
    """import time
print(os.environ["MASTER_PORT"], flush=True)
while not os.path.exists("stop"): time.sleep(0.1)
dist.destroy_process_group()""",
)
# The bytes of a stock client, which sets a key and reads it back, at each address.
STOCK = """
import socket, struct, sys
def field(text): return struct.pack("<Q", len(text)) + text
for host in sys.argv[2:]:
    with socket.create_connection((host, sys.argv[1])) as server:
        try:
            key = field(b"/" + socket.gethostname().encode())
            server.sendall(bytes.fromhex("00cef7853c01") + key + field(b"in") + b"\\3" + key)
            print(server.recv(10, socket.MSG_WAITALL)[8:].decode() or "out")
        except ConnectionError:
            print("out")
"""


def as_stock_client(host, port, *addresses):
    return host.spawn(sys.executable, "-c", STOCK, port, *addresses).finish()


def command(host, line, token=""):
    return host.shell(f"RANKSTORE_TOKEN={token} rankstore {line} 2>&1 || echo failed")


def start(hosts, flags, worker, **environment):
    line = [f"--nnodes={len(hosts)}", "--rdzv-id=7", *flags.split()]
    return [host.spawn(*RUN, *line, *worker, **environment) for host in hosts]


@pytest.mark.parametrize("conf", ["relay=0", "relay=1"])
def test_a_host_outside_the_job_gets_nothing_of_the_workers_store(network, conf):
    head, other, stranger = network.cluster("head", "other", "stranger")
    agents = start([head, other], f"--rdzv-endpoint=head --rdzv-conf={conf}", python(TRAINS))
    assert [agent.line()[0] for agent in agents] == ["0", "1"]
    # Whoever may read the job's store may see its status, which admits nobody.
    status = command(stranger, "status tcp://head:29400")
    assert "where 2 of 2 have connected" in status
    port = status.partition("Workers meet at head:")[2].partition(",")[0]

    assert as_stock_client(stranger, port, head.address, head.address6) == ["out", "out"]
    for line in (f"keys tcp://head:{port}", f"set tcp://head:{port} k v"):
        assert "only with a token" in command(stranger, line)
    agents[0].logged(f"--rdzv-conf allow={stranger.address}")
    agents[0].logged(f"--rdzv-conf allow={stranger.address6}")
    assert as_stock_client(other, port, head.address, head.address6) == ["in", "in"]
    keys = command(other, f"keys tcp://head:{port}").split()
    assert "other" in keys and not {"stranger", "k"} & set(keys)
    # The agents' own server is on another port of the same process.
    listening = head.shell("ss --no-header --listening --tcp --numeric")
    ports = {line.split()[3].rpartition(":")[2] for line in listening.splitlines() if "*:" in line}
    (line,) = [it for it in ports - {port, "29400"} if f"*:{it} " in listening]
    assert as_stock_client(other, line, head.address) == ["out"]
    (network.folder / "stop").touch()
    outputs(*agents)


@pytest.mark.parametrize("separator", ["+", ",", ",allow="])
def test_allow_adds_networks(network, separator):
    head, first, second, stranger = network.cluster("head", "first", "second", "stranger")
    conf = f"--rdzv-conf=allow={first.address}{separator}{second.address6}/128,ttl=5"
    (agent,) = start([head], f"--rdzv-endpoint=head {conf}", shell(SAYS_SERVER))
    port = agent.line().rpartition(":")[2]
    answers = [
        as_stock_client(host, port, head.address, head.address6)
        for host in (first, second, stranger)
    ]
    assert answers == [["in", "out"], ["out", "in"], ["out", "out"]]


def test_workers_get_in_over_ipv6_and_by_an_interface_that_the_agents_do_not_use(network):
    head, other = network.add("head"), network.add("other")
    for number, host in enumerate((head, other), 1):
        host.know({"head": head.address6, "other": other.address6})
        host.shell("ip link add fast link eth0 up type macvlan")
        host.shell(f"ip address add 10.88.0.{number}/24 dev fast")
    # As a script that knows its cluster's fast network does.
    moves = "import os; os.environ['MASTER_ADDR'] = '10.88.0.1'" + GLOO
    for worker, said in [
        (GLOO, ["0 head", "1 head"]),
        (moves, ["0 10.88.0.1", "1 10.88.0.1"]),
    ]:
        agents = start([head, other], "--rdzv-endpoint=head", python(worker))
        assert outputs(*agents) == said
        assert "dropped" not in agents[0].errors()


def test_a_node_behind_address_translation_gets_in(network):
    head, gateway, inside, stranger = network.cluster("head", "gateway", "inside", "stranger")
    gateway.shell("""
        ip address add 192.168.9.1/24 dev eth0
        echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }'
        nft add rule ip nat out ip saddr 192.168.9.0/24 masquerade
    """)
    inside.shell("""
        ip address flush dev eth0; ip address add 192.168.9.2/24 dev eth0
        echo 0 | tee /proc/sys/net/ipv4/conf/*/accept_redirects
        ip route add default via 192.168.9.1
    """)
    worker = """
import os, time, torch.distributed as dist
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
store.set(os.environ["RANK"], "here")
store.wait(["0", "1"])
print(os.environ["MASTER_PORT"], flush=True)
while not os.path.exists("stop"): time.sleep(0.1)
"""
    agents = start([head, inside], "--rdzv-endpoint=head", python(worker))
    (port,) = {agent.line() for agent in agents}
    # The server has seen the gateway's address, and so admits all that is behind that.
    answers = [as_stock_client(host, port, head.address) for host in (gateway, stranger)]
    assert answers == [["in"], ["out"]]
    (network.folder / "stop").touch()
    outputs(*agents)


@pytest.mark.parametrize(("nodes", "conf"), [(1, "relay=0"), (2, "relay=1")])
def test_a_token_closes_the_endpoint_and_shows_nowhere(network, nodes, conf):
    head, other, stranger = network.cluster("head", "other", "stranger")
    uses_both_stores = f"""
import os, rankstore.torch, torch.distributed as dist
rankstore.open("env://").add("n", 1)
rankstore.open("tcp://{{MASTER_ADDR}}:{{MASTER_PORT}}".format(**os.environ)).add("n", 1)
dist.init_process_group("gloo", init_method="rankstore+env://")
dist.destroy_process_group()
assert os.environ["RANKSTORE_TOKEN"] not in os.environ["RANKSTORE_URL"].replace("%2D", "-")
{TRAINS}"""
    flags, variables = f"--rdzv-endpoint=head --rdzv-conf={conf}", {"RANKSTORE_TOKEN": TOKEN}
    variables |= {"LOGLEVEL": "DEBUG", "RANKSTORE_LOG": "debug"}
    agents = start([head, other][:nodes], flags, python(uses_both_stores), **variables)
    assert [agent.line()[0] for agent in agents] == ["0", "1"][:nodes]

    assert as_stock_client(stranger, 29400, head.address) == ["out"]
    for line in ("keys tcp://head:29400", "set tcp://head:29400 k v", "status tcp://head:29400"):
        assert "only with a token" in command(stranger, line)
        assert "does not know the token" in command(stranger, line, token="wrong")
    (intruder,) = start([stranger], "--nnodes=2 --rdzv-endpoint=head", shell("true"))
    intruder.finish(status=1)
    assert "set RANKSTORE_TOKEN" in intruder.errors() and "Traceback" not in intruder.errors()
    neighbour = head.spawn(*RUN, "--nnodes=2", "--rdzv-endpoint=head", *shell("true"))
    neighbour.finish(status=1)
    assert "the same token as that server" in neighbour.errors()

    asked = ["status tcp://head:29400", "status --json tcp://head:29400", "stacks tcp://head:29400"]
    shown = [command(stranger, line, TOKEN) for line in asked]
    assert "have connected" in shown[0] and "failed" not in shown[2]
    shown.append(head.shell("cat /proc/[0-9]*/cmdline 2>/dev/null || true"))
    (network.folder / "stop").touch()
    outputs(*agents)
    logs = [agent.errors() for agent in agents]
    assert not any(TOKEN in text.replace("%2D", "-") for text in [*shown, *logs])
    assert not any("asks for no token" in log for log in logs)


def test_an_agent_with_a_token_does_not_join_at_an_open_server(job, url_of):
    job.url = url_of("tcp")
    agent = job.agent("--nnodes 1", *shell("true"), RANKSTORE_TOKEN=TOKEN)
    agent.finish(status=1)
    assert "the server asks for none" in agent.errors() and "hunter2" not in agent.errors()


def test_a_token_that_is_typed_into_the_endpoint_is_not_shown(spawn):
    server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0", RANKSTORE_TOKEN=TOKEN)
    address = server.line().rpartition("/")[2]
    for flag, status, said in [
        (f"--rdzv-endpoint=tcp://:{TOKEN}@{address}", 0, "rdzv_endpoint"),
        (f"--rdzv-endpoint=:{TOKEN}@{address}", 2, "set RANKSTORE_TOKEN"),
        ("--rdzv-endpoint=tcp://:@localhost:0", 2, "token is blank"),
        (f"--rdzv-conf=token={TOKEN}", 2, "set RANKSTORE_TOKEN"),
    ]:
        agent = spawn(*RUN, flag, *shell("true"), LOGLEVEL="INFO")
        agent.finish(status=status)
        assert said in agent.errors()
        assert "hunter2" not in agent.errors()
