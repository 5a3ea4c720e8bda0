import contextlib
import os
import socket
import subprocess
import sys
import time
import uuid

import pytest
from agents import Job
from hosts import Network
from support import Child, eventually, reserve_port

# PyTorch's client makes a reverse DNS query for each connection.
os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

ALL = ["*"]
# The tests that --quick leaves out. A name without parameters stands for all of them.
SLOW = {
    "test_admission.py": ALL,
    "test_asyncio.py": [
        "test_a_thousand_cancelled_pops_lose_no_item[etcd]",
        "test_ten_thousand_tasks_wait_without_a_thread",
    ],
    "test_causes.py": [
        "test_a_fault_on_each_rank_in_turn_is_blamed_on_that_rank",
        "test_a_killed_node_costs_no_restart_though_its_peers_fail_first",
        "test_a_missing_interface_is_blamed_beside_a_peer_that_trains_in_an_except_block",
        "test_a_worker_that_freezes_is_blamed_and_not_the_peer_that_times_out",
        "test_a_worker_that_was_overtaken_on_its_way_out_is_still_blamed",
        "test_status_says_which_node_is_slow_to_stop",
        "test_without_restarts_a_job_that_loses_its_head_names_it",
    ],
    "test_dashboard.py": ALL,
    "test_deployment.py": ["test_kubernetes", "test_the_alerts_fire_when_they_should"],
    "test_environment.py": [
        "test_an_init_method_takes_its_rank_from_slurm_or_mpi_and_rank_0_hosts",
    ],
    "test_hangs.py": [
        "test_a_job_that_names_no_backend_is_seen_to_make_progress",
        "test_each_hang_is_traced_to_its_rank_and_its_line",
        "test_healthy_training_reports_nothing_and_a_slow_rank_is_named",
        "test_stall_restart_spends_the_budget_and_moves_the_job_off_the_host",
        "test_without_ptrace_the_probe_gives_the_stack",
        "test_a_probe_that_fails_says_so_once_and_the_job_goes_on",
        "test_with_a_pre_shared_key_the_agents_use_the_jobs_store",
        "test_a_frozen_node_is_named_and_the_stall_shows_on_the_dashboard",
        "test_unequal_sizes_are_a_failure_and_no_stall",
    ],
    "test_frameworks.py": ALL,
    "test_full_server.py": [
        "test_a_running_job_outlasts_a_sweep_that_fills_the_server",
        "test_a_torchrun_job_forms_recovers_and_ends",
    ],
    "test_getting_started.py": ALL,
    "test_history.py": ["test_the_history_outlasts_a_store_that_comes_back_empty"],
    "test_hosts.py": ALL,
    "test_init_method.py": ["test_ranks_that_are_out_of_step_use_one_port_again_and_again"],
    "test_jobs.py": [
        "test_a_store_made_in_a_function_serves_later_groups",
        "test_ddp_ends_with_the_weights_of_pytorchs_own_store_on_every_backend",
        "test_no_worker_hosts_where_the_agent_does",
        "test_pytorch_2_3",
        "test_rankstore_env[True]",
        "test_split_group_clones_the_store",
    ],
    "test_launches.py": ALL,
    "test_loader.py": [
        "test_killed_on_two_ranks_and_resumed_on_three_it_sees_each_sample_once",
        "test_killed_with_a_slow_sample_outstanding_it_sees_what_an_undisturbed_job_does",
        "test_it_removes_its_keys_and_those_of_a_killed_run",
    ],
    "test_loader_replicas.py": ALL,
    "test_loader_streams.py": ["test_neither_memory_nor_the_state_grows_with_the_stream"],
    "test_manual.py": [
        "test_mypy_passes_the_examples_and_finds_mistakes",
        "test_the_loaders_page",
        "test_the_packages_page",
    ],
    "test_membership.py": [
        "test_a_member_gives_signs_of_life_through_an_endless_series_of_quick_calls",
    ],
    "test_recovery.py": ALL,
    "test_run.py": [
        "test_a_launch_that_cannot_work_says_what_to_write",
        "test_a_line_for_one_node_needs_no_port_and_says_where_its_store_is",
        "test_it_names_the_pytorch_that_it_needs",
    ],
    "test_slurm.py": ALL,
    "test_store.py": ["test_the_stubs_are_shipped_and_match_the_module"],
    "test_torch_store.py": [
        "test_random_calls_give_what_tcpstore_gives[etcd-False]",
        "test_random_calls_give_what_tcpstore_gives[etcd-True]",
    ],
    "test_torchrun.py": [
        "test_a_failed_job_runs_again_and_one_that_succeeded_is_refused_until_removed",
        "test_a_newcomer_grows_the_job_a_signalled_node_goes_and_a_spare_ends_well",
        "test_a_spare_takes_a_killed_nodes_ranks_and_then_the_job_shrinks[etcd]",
        "test_a_spare_takes_a_killed_nodes_ranks_and_then_the_job_shrinks[file]",
        "test_a_spare_takes_a_killed_nodes_ranks_and_then_the_job_shrinks[redis]",
        "test_ddp_ends_with_the_same_weights_through_a_kill_a_freeze_and_a_restarted_store",
        "test_groups_and_loaders_need_no_job_store_once_their_workers_run",
        "test_jobs_without_an_id_take_turns_and_their_workers_get_a_fresh_url",
        "test_on_a_free_port_either_the_agent_or_worker_0_hosts",
        "test_status_names_the_node_that_is_missing_and_then_the_rank",
        "test_the_job_ends_if_the_node_that_hosts_does_not_come_back",
        "test_workers_outlast_a_store_that_comes_back_empty",
        "test_workers_train_through_a_relay_in_each_agent",
    ],
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")


def names_of(item):
    return {f"{item.path.name}::{name}" for name in (item.name, item.originalname, *ALL)}


# It comes first, to see the tests that -k will leave out.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    slow = {f"{file}::{name}" for file, names in SLOW.items() for name in names}
    has_every_file = any(os.path.isdir(argument) for argument in config.args)
    if has_every_file and (unknown := slow.difference(*map(names_of, items))):
        raise pytest.UsageError(f"SLOW in conftest.py names no such test: {sorted(unknown)}")
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if names_of(item) & slow])
        items[:] = [item for item in items if not names_of(item) & slow]


@pytest.fixture
def spawn():
    children = []

    def start(*command, **environment):
        children.append(Child(command, environment))
        return children[-1]

    yield start
    # All at once, since an agent that is stopped waits for the others' workers.
    for child in children:
        child.process.terminate()
    for child in children:
        child.kill()


@pytest.fixture
def job(spawn, tmp_path):
    return Job(spawn, tmp_path)


@pytest.fixture
def network(spawn, tmp_path, monkeypatch):
    # gloo must find its own way there, as it has to for users.
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    with contextlib.closing(Network(spawn, tmp_path)) as network:
        yield network


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    """Puts one on the path that runs this Python."""
    script = tmp_path / "bin" / "torchrun"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m torch.distributed.run "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=":")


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
