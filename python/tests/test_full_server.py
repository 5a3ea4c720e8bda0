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


def test_a_running_job_outlasts_a_sweep_that_fills_the_server_with_memberships(job, url):
    job.url = url
    flags, worker = "--nnodes 1:2 --rdzv-id 7", shell(f"echo $RANK/$WORLD_SIZE; {job.idles}")
    survivor, lost = job.agents(2, flags, *worker)
    assert places([survivor, lost]) == ["0/2", "1/2"]
    sweep = rankstore.open(url)
    # As trials do that die before they have tidied up.
    fill(lambda number, value: sweep.set(f"membership/v1/6/{number:06}/1/1/store/loss", value))
    with pytest.raises(rankstore.StoreIOError, match="full"):
        sweep.set("membership/v1/record/next trial", bytes(1 << 10))
    lost.process.kill()
    assert survivor.line() == "0/1"
    job.finish([survivor])
    assert job.causes() == ["node_lost 127.0.0.2", None]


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
