import os
import socket
import subprocess
import sys
import time
import uuid

import pytest
from support import PATIENCE, Child, reserve_port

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


def serve(command, port, folder):
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert process.poll() is None and time.monotonic() < deadline, command
                time.sleep(0.01)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with reserve_port() as (_, port):
        command = [os.environ["RANKSTORE_TEST_REDIS"], "--bind", "127.0.0.1", "--port", str(port)]
        yield from serve([*command, "--save", ""], port, tmp_path_factory.mktemp("redis"))


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with reserve_port() as (_, port), reserve_port() as (_, peer_port):
        client, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
        flags = (
            f"--listen-client-urls {client} --advertise-client-urls {client} --unsafe-no-fsync "
            f"--listen-peer-urls {peer} --initial-advertise-peer-urls {peer} "
            f"--initial-cluster default={peer}"
        )
        command = [os.environ["RANKSTORE_TEST_ETCD"], *flags.split()]
        yield from serve(command, port, tmp_path_factory.mktemp("etcd"))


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
