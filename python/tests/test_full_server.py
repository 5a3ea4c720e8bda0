"""A server without tokens or quotas, which another job has filled."""

import contextlib
import itertools

import pytest
from agents import places, shell

import rankstore


@pytest.fixture
def url(spawn):
    server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0", "--max-memory", "16MiB")
    return server.line().removeprefix("listening on ")


def fill(write):
    numbers = itertools.count()
    for size in (1 << 20, 1 << 10, 0):
        with contextlib.suppress(rankstore.StoreIOError):
            while True:
                write(next(numbers), bytes(size))


@pytest.mark.parametrize("key", ["busy/{}", "flat-{}", "step-{}/loss", "team/busy/{}"])
def test_a_membership_forms_again_and_again(url, key):
    busy = rankstore.open(url)
    fill(lambda number, value: busy.set(key.format(number), value))
    # Together they write more than the whole reserve.
    for number in range(1, 13):
        store = rankstore.open(f"{url}?prefix=team")
        with store, rankstore.Membership(store, "job", 1, 1) as membership:
            generation = membership.join()
            generation.store.set("address", bytes(20 << 10))
            assert generation.number == number


def dead_trials(url, _):
    sweep = rankstore.open(url)
    # As trials do that die before they have tidied up.
    fill(lambda number, value: sweep.set(f"membership/v1/6/{number:06}/1/1/store/loss", value))
    with pytest.raises(rankstore.StoreIOError, match="full"):
        sweep.set("membership/v1/record/next trial", bytes(1 << 10))


def live_trials(url, stack):
    store = stack.enter_context(rankstore.open(url))
    trials = [stack.enter_context(rankstore.Membership(store, f"{n}", 1, 1)) for n in range(12)]
    for generation in [trial.join() for trial in trials]:
        fill(lambda number, value, own=generation.store: own.set(f"{number}", value))


@pytest.fixture
def stack():
    # A trial that has used up its own part cannot say that it leaves.
    with contextlib.suppress(rankstore.StoreError), contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("sweep", [dead_trials, live_trials])
def test_a_running_job_outlasts_a_sweep_that_fills_the_server(job, url, sweep, stack):
    job.url = url
    flags, worker = "--nnodes 1:2 --rdzv-id 7", shell(f"echo $RANK/$WORLD_SIZE; {job.idles}")
    survivor, lost = job.agents(2, flags, *worker)
    assert places([survivor, lost]) == ["0/2", "1/2"]
    sweep(url, stack)
    lost.process.kill()
    assert survivor.line() == "0/1"
    job.finish([survivor])
    assert job.causes() == ["node_lost 127.0.0.2", None]


def test_workers_write_their_own_keys_beside_a_busy_job_under_the_same_prefix(job, url):
    job.url = f"{url}?prefix=team"
    busy = rankstore.open(job.url)
    fill(lambda number, value: busy.set(f"busy/attempt-1/{number}", value))
    agent = job.agent("--nnodes 1 --rdzv-id 7", *shell('rankstore add "$RANKSTORE_URL" steps 5'))
    assert agent.line() == "5"
    agent.finish()


def test_an_agent_whose_own_job_has_no_room_says_so_and_ends_once_there_is(job, url):
    job.url, store = url, rankstore.open(url)
    agent = job.agent("--nnodes 1 --rdzv-id 7", *shell(f"echo up; {job.idles}"))
    assert agent.line() == "up"
    junk = "membership/v1/10/torchrun/7/junk/"
    fill(lambda number, value: store.set(f"{junk}{number}", value))
    job.stop.touch()
    agent.logged("the store is full")
    store.delete_prefix(junk)
    agent.finish()


def test_a_torchrun_job_forms_recovers_and_ends(job, url):
    job.url, busy = url, rankstore.open(url)
    fill(lambda _, item: busy.queue_push("backlog", item))
    fill(lambda number, value: busy.set(f"step-{number}/loss", value))
    flags, worker = "--nnodes 1:2 --rdzv-id 7", shell(f"echo $RANK/$WORLD_SIZE; {job.idles}")
    survivor, lost = job.agents(2, flags, *worker)
    assert places([survivor, lost]) == ["0/2", "1/2"]
    lost.process.kill()
    assert survivor.line() == "0/1"
    job.finish([survivor])
    assert job.causes() == ["node_lost 127.0.0.2", None]
    assert job.command("jobs").startswith("succeeded")
    with pytest.raises(rankstore.StoreIOError, match="full"):
        busy.queue_push("backlog", b"")
