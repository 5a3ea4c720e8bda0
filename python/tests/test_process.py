"""Signals, forks, the interpreter's exit and the command."""

import signal
import socket
import struct
import sys

import pytest

import rankstore


def test_ctrl_c_interrupts_a_wait_and_the_handle_goes_on(python, url_of):
    code = """
import os, signal, sys, threading, rankstore
store = rankstore.open(sys.argv[1], timeout=float("inf"))
for call in store.get, store.queue_pop, lambda name: rankstore.Group(store, name, 0, 2):
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        call("never")
    except KeyboardInterrupt:
        print(store.add("interrupted", 1))
"""
    assert python(code, url_of("tcp")).finish() == ["1", "2", "3"]


FORK = """
import os, sys, rankstore
store = rankstore.open(sys.argv[1])
ledger = rankstore.Ledger.start(store, "l", 9)
store.add("n", 1)
if os.fork() == 0:
    own = rankstore.open("hash://")
    for call in lambda: store.add("n", 10), ledger.claim, lambda: own.add("n", 5):
        try:
            print(call())
        except rankstore.StoreError as error:
            print(type(error).__name__, "fork" in str(error))
    store.close()
    sys.exit()
assert os.wait()[1] == 0
print(store.add("n", 100), ledger.claim())
"""


@pytest.mark.parametrize("scheme", ["hosted", "tcp", "file", "redis", "etcd"])
def test_a_forked_child_reconnects(python, url_of, scheme):
    url = "tcp://127.0.0.1:0?serve=true" if scheme == "hosted" else url_of(scheme)
    assert python(FORK, url).finish() == ["11", "ClosedError True", "5", "111 [0]"]


@pytest.mark.parametrize(("scheme", "error"), [("hash", "Closed"), ("sqlite", "Unsupported")])
def test_a_forked_child_fails_clearly_where_it_cannot_reconnect(python, url_of, scheme, error):
    expected = [f"{error}Error True", "ClosedError True", "5", "101 [0]"]
    assert python(FORK, url_of(scheme)).finish() == expected


def test_a_fork_that_python_is_not_told_of_is_noticed(python, url_of):
    code = "import ctypes" + FORK.replace("os.fork()", "ctypes.PyDLL(None).fork()")
    code = code.replace("sys.exit()", "sys.stdout.flush(); os._exit(0)")
    assert python(code, url_of("tcp")).finish() == ["11", "ClosedError True", "5", "111 [0]"]


def test_a_child_that_lives_on_does_not_hold_up_a_hosts_close(python):
    code = """
import os, sys, rankstore
store = rankstore.open("tcp://127.0.0.1:0?serve=true&linger=none")
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
store.close()
print("closed")
"""
    parent = python(code)
    assert parent.line() == "closed"
    parent.finish()


HOST = """
import atexit, gc, sys, rankstore
def host():
    store = rankstore.open(f"tcp://127.0.0.1:{sys.argv[1]}?rank=0&world_size=2&linger=none")
    store.set("k", "v")
    return store
atexit.register(print, "exiting")
"""


@pytest.mark.parametrize("ending", ["store = host()", "host(); gc.collect()"])
def test_a_host_serves_its_peers_at_exit(python, port, ending):
    host = python(HOST + ending, port)
    assert host.line() == "exiting"
    with rankstore.open(f"tcp://127.0.0.1:{port}?rank=1&world_size=2") as peer:
        assert peer.get("k") == b"v"
    host.finish()


@pytest.mark.parametrize(
    "ending",
    [
        "store = host(); 1 / 0",
        "with host(): 1 / 0",
        "store = host(); sys.exit('ZeroDivisionError')",
    ],
)
def test_a_host_that_dies_of_an_exception_waits_for_nobody(python, port, ending):
    host = python(HOST + ending, port)
    host.finish(status=1)
    assert "ZeroDivisionError" in host.errors()


@pytest.mark.parametrize("size", [1000, 1 << 20])
def test_a_host_that_heeds_sigpipe_outlives_readers_that_hang_up(python, port, size):
    code = """
import signal, sys, rankstore
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
store = rankstore.open(f"tcp://127.0.0.1:{sys.argv[1]}?serve=true")
store.set("k", bytes(int(sys.argv[2])))
print("serving", flush=True)
sys.stdin.read()
"""
    host = python(code, port, size)
    assert host.line() == "serving"
    validate, get = struct.pack("<BI", 0, 0x3C85F7CE), struct.pack("<BQ2s", 3, 2, b"/k")
    with rankstore.open(f"tcp://127.0.0.1:{port}?reconnect=0") as peer:
        for _ in range(20):
            with socket.create_connection(("127.0.0.1", port)) as reader:
                reader.sendall(validate + get * 2000)
            assert len(peer.get("k")) == size
    host.finish()


CHILD = """
import multiprocessing, sys, rankstore
def host(port, status):
    global store
    store = rankstore.open(f"tcp://127.0.0.1:{port}?rank=0&world_size=2&linger=none")
    store.set("k", "v")
    print("leaving", flush=True)
    if status:
        sys.exit(status)
if __name__ == "__main__":
    for status in 1, 0:
        context = multiprocessing.get_context(sys.argv[2])
        child = context.Process(target=host, args=(sys.argv[1], status))
        child.start()
        child.join()
        assert child.exitcode == status
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_serves_its_peers_unless_it_fails(spawn, port, tmp_path, method):
    (tmp_path / "script.py").write_text(CHILD)
    parent = spawn(sys.executable, tmp_path / "script.py", port, method)
    assert [parent.line(), parent.line()] == ["leaving"] * 2
    with rankstore.open(f"tcp://127.0.0.1:{port}?rank=1&world_size=2", timeout=60) as peer:
        assert peer.get("k") == b"v"
    parent.finish()


def test_a_host_that_dies_beside_a_living_child_frees_its_port_and_its_peers(python, port):
    ending = "import os; store = host(); store.get('come'); os.fork() or input(); 1 / 0"
    python(HOST + ending, port)
    peer = rankstore.open(f"tcp://127.0.0.1:{port}?reconnect=0", timeout=60)
    with pytest.raises(rankstore.ConnectionLostError):
        peer.set("come", "")
        peer.get("never")
    rankstore.open(f"tcp://127.0.0.1:{port}?serve=true").close()


FORKING_HOST = """
import os, socket, sys, rankstore
def sockets():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    inodes = {link.rpartition("[")[2][:-1] for link in links if "socket:" in link}
    with open("/proc/self/net/tcp") as table:
        return sum(row.split()[9] in inodes for row in table)
url = f"tcp://127.0.0.1:{sys.argv[1]}"
store = rankstore.open(url + "?serve=true")
store.get("come")
# The program's own sockets take the descriptors that these had.
rankstore.open("tcp://127.0.0.1:0?serve=true").close()
own = [socket.create_server(("127.0.0.1", 0)) for _ in range(20)]
if os.fork() == 0:
    print(sockets() - len(own))
sys.stdin.read()
os._exit(0)
"""


def test_a_host_that_is_killed_leaves_no_socket_with_its_forked_child(python, port):
    host = python(FORKING_HOST, port)
    peer = rankstore.open(f"tcp://127.0.0.1:{port}?reconnect=0", timeout=60)
    peer.set("come", "")
    assert host.line() == "0"
    host.process.kill()
    host.process.wait()
    with pytest.raises(rankstore.ConnectionLostError):
        peer.get("never")
    rankstore.open(f"tcp://127.0.0.1:{port}?serve=true").close()


def test_threads_that_wait_are_not_woken_to_look_for_signals(python):
    code = """
import resource, threading, time, rankstore
store = rankstore.open("hash://")
switches = []
def wait():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    store.get("go")
    switches.append(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)
threads = [threading.Thread(target=wait) for _ in range(50)]
for thread in threads:
    thread.start()
time.sleep(3)
store.set("go", "")
for thread in threads:
    thread.join()
print(sorted(switches)[25])
"""
    # Ten looks a second would be 30 at least.
    assert int(python(code).finish()[0]) < 15


def test_exit_hooks_and_daemon_threads_keep_their_store(python, url_of):
    code = """
import atexit, sys, threading
atexit.register(lambda: print(store.add("n", 1)))
import rankstore
store = rankstore.open(sys.argv[1])
threading.Thread(target=store.get, args=["never"], daemon=True).start()
"""
    process = python(code, url_of("tcp"))
    assert (process.finish(), process.errors()) == (["1"], "")


def test_the_last_rank_to_exit_removes_the_file(python, tmp_path):
    code = "import sys, rankstore; store = rankstore.open(sys.argv[1])"
    for is_last in (False, True):
        python(code, f"file://{tmp_path}/store?world_size=2").finish()
        assert (tmp_path / "store").exists() != is_last


def test_the_command(spawn):
    server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0")
    url = server.line().removeprefix("listening on ")
    assert spawn("rankstore", "add", url, "n", "-2").finish() == ["-2"]
    spawn("rankstore", "check", url, "absent").finish(status=1)
    waiter = spawn("rankstore", "barrier", url, "g", "--rank", 0, "--world-size", 2)
    rankstore.open(url).get("group/v1/1/g/claim/0")
    waiter.process.send_signal(signal.SIGINT)
    waiter.finish(status=-signal.SIGINT)
    server.process.send_signal(signal.SIGINT)
    server.finish()
