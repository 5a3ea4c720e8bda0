"""`rankstore history`, `jobs` and `status --watch`."""

import json
from datetime import datetime, timedelta, timezone

from agents import python, shell
from support import eventually

import rankstore

HOSTILE = "raise ValueError('\\x1b[2J<b>\\u202e' + 'é' * 5000)"


def moment(text):
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")


def test_a_failed_job_keeps_all_its_attempts_with_their_times(job, url_of):
    job.url, before = url_of("tcp"), datetime.now(timezone.utc) - timedelta(seconds=1)
    agent = job.agent("--rdzv-id job\x1b7 --max-restarts 2", *python(HOSTILE))
    agent.finish(status=1)
    history, (listed,) = job.json("history"), job.json("jobs")
    assert [(one["attempt"], one["nodes"]) for one in history] == [(1, 1), (2, 1), (3, 1)]
    times = [listed["began"], *(one[end] for one in history for end in ("began", "ended"))]
    times = [before, *map(moment, [*times, listed["ended"]]), datetime.now(timezone.utc)]
    assert times == sorted(times)
    assert (listed["id"], listed["state"], listed["attempts"]) == ("job\x1b7", "failed", 3)

    message = history[2]["cause"]["message"]
    assert message.startswith("ValueError: \x1b[2J<b>\u202eéé") and len(message.encode()) <= 500
    table = job.command("history")
    assert table.count("worker_failed: rank 0 (127.0.0.1) exited with 1: ValueError: ") == 3
    assert table in agent.errors()
    for text in table, job.command("jobs"), job.command("status"), agent.errors().splitlines()[-1]:
        assert "\\u{1b}" in text and "\x1b" not in text and "\u202e" not in text

    # It is stored data, and needs none of the job's working keys.
    rankstore.open(job.url).delete_prefix("membership/")
    assert job.json("history", "--job", "job\x1b7") == history


def test_an_attempt_whose_agents_were_all_killed_does_not_seem_to_run(job, url_of):
    job.url = url_of("tcp")
    agent = job.agent("")
    agent.line()
    assert job.command("history").endswith("no end so far\n")
    agent.process.kill()
    job.until_status("abandoned")
    assert job.command("history").endswith("unknown: no agent was left to say\n")


def test_an_unknown_job_is_an_error_that_lists_the_known_ones(job, url_of):
    job.url = url_of("tcp")
    assert "no torchrun job is there" in job.command("history")
    for agent in [job.agent(f"--rdzv-id {name}", *shell("true")) for name in "ab"]:
        agent.finish()
    assert "the store has 2 jobs: " in job.command("history")
    assert job.causes("--job", "b") == [None]
    for command in ["history"], ["status"], ["dashboard"], ["drain", "h"], ["undrain", "h"]:
        assert 'there is no job "c"; the store has "a", "b"' in job.command(*command, "--job", "c")
    assert 'the store has "a", "b"' in job.command("jobs", "--remove", "c")


def test_the_history_outlasts_a_store_that_comes_back_empty(job, restartable, spawn):
    store = restartable("tcp")
    job.url = store.url
    worker = f"[ $RANKSTORE_ATTEMPT = 4 ] || exit 3; echo up; {job.idles}; exit 4"
    agent = job.agent("--rdzv-id 7 --max-restarts 3", *shell(worker))
    assert agent.line() == "up"
    watch = spawn("rankstore", "status", job.url, "--job=7", "--watch", "--json", "--timeout=1")
    assert json.loads(watch.line())["job"]["restarts"] == 3
    before = job.json("history")
    store.kill()
    eventually(lambda: "error" in json.loads(watch.line()))
    store.restart_empty(away_for=0)
    eventually(lambda: "job" in json.loads(watch.line()))
    eventually(lambda: job.json("history") == before)
    job.stop.touch()
    agent.finish(status=1)
    assert [attempt["cause"]["exit_code"] for attempt in job.json("history")] == [3, 3, 3, 4]
