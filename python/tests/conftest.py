import contextlib
import os
import socket
import subprocess
import sys
import time
import uuid

import pytest
from support import Child, eventually, reserve_port

# PyTorch's client makes a reverse DNS query for each connection.
os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


@pytest.fixture
def spawn():
    children = []

    def start(*command, **environment):
        children.append(Child(command, environment))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def python(spawn):
    return lambda code, *arguments, **env: spawn(sys.executable, "-uc", code, *arguments, **env)


@pytest.fixture
def port():
    with reserve_port() as (_, port):
        yield port


def server_command(scheme, port, peer_port):
    if scheme == "tcp":
        return ["rankstore", "serve", "--listen", f"127.0.0.1:{port}"]
    if scheme == "redis":
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        return [os.environ["RANKSTORE_TEST_REDIS"], *flags]
    client, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
    flags = (
        f"--listen-client-urls {client} --advertise-client-urls {client} --unsafe-no-fsync "
        f"--listen-peer-urls {peer} --initial-advertise-peer-urls {peer} "
        f"--initial-cluster default={peer}"
    )
    return [os.environ["RANKSTORE_TEST_ETCD"], *flags.split()]


class Server:
    def __init__(self, scheme, port, peer_port, new_folder):
        self._command, self._port = server_command(scheme, port, peer_port), port
        self._new_folder, self.address = new_folder, f"127.0.0.1:{port}"
        self.url = f"{scheme}://{self.address}"
        self._start()

    def _start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(self._command, cwd=self._new_folder(), **quiet)
        eventually(self._is_listening, lambda: self._command)

    def _is_listening(self):
        assert self._process.poll() is None, self._command
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart_empty(self, away_for):
        self.kill()
        # The length of the outage is what is tested.
        time.sleep(away_for)
        self._start()


@contextlib.contextmanager
def serving(scheme, folders):
    with reserve_port() as (_, port), reserve_port() as (_, peer_port):
        server = Server(scheme, port, peer_port, lambda: folders.mktemp(scheme))
        try:
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with serving("redis", tmp_path_factory) as server:
        yield server.address


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with serving("etcd", tmp_path_factory) as server:
        yield server.address


@pytest.fixture
def restartable(tmp_path_factory):
    with contextlib.ExitStack() as servers:
        yield lambda scheme: servers.enter_context(serving(scheme, tmp_path_factory))


@pytest.fixture
def url_of(request, spawn, tmp_path):
    """Gives a fresh store of a scheme, as a URL that has at least one option."""

    def make(scheme):
        prefix = f"prefix={uuid.uuid4().hex}"
        if scheme == "tcp":
            server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0")
            return f"{server.line().removeprefix('listening on ')}?serve=false"
        if scheme in ("redis", "etcd"):
            return f"{scheme}://{request.getfixturevalue(scheme)}?{prefix}"
        return f"{scheme}://{'' if scheme == 'hash' else tmp_path / scheme}?{prefix}"

    return make
