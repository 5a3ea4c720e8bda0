import json
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from loaders import alone, samples
from support import eventually
from torch.utils.data import ChainDataset, DataLoader, WeightedRandomSampler, get_worker_info

import rankstore
from rankstore.torch import ResumableLoader
from rankstore.torch._loader.indices.plan import Plan, Progress

SCRIPT = Path(__file__).with_name("loading_train.py")


def test_killed_on_two_ranks_and_resumed_on_three_it_sees_each_sample_once(spawn, url_of, tmp_path):
    def start(size, *arguments):
        return start_job(spawn, url_of("tcp"), tmp_path, "plain", size, *arguments)

    before = [batch for _, batch in until_killed(start(2, 9, -1, 7))]
    assert len(before) == 14 and 9 not in samples(before) and max(samples(before)) > 56

    after = [list(map(json.loads, rank.finish())) for rank in start(3, 100, 8, -1)]
    epochs = [[[batch for e, batch in rank if e == epoch] for rank in after] for epoch in (0, 1)]
    assert [list(map(len, ranks)) for ranks in epochs] == [[13] * 3, [17] * 3]
    assert sorted(samples(before) + samples(sum(epochs[0], []))) == list(range(203))
    assert sorted(samples(sum(epochs[1], []))) == list(range(203))


@pytest.mark.parametrize("data", ["weighted", "stream", "stateful"])
def test_killed_with_a_slow_sample_outstanding_it_sees_what_an_undisturbed_job_does(
    spawn, url_of, tmp_path, data
):
    def start(folder, *arguments):
        return start_job(spawn, url_of("tcp"), tmp_path / folder, data, 2, *arguments)

    def until_done(ranks):
        return [json.loads(line) for rank in ranks for line in rank.finish()]

    def counts(lines):
        return Counter((epoch, sample) for epoch, batch in lines for sample in batch)

    slow = 18
    if data == "weighted":
        order = list(alone(range(203), sampler=WeightedRandomSampler(range(1, 204), 150)).sampler)
        slow = next(index for index in order[16:] if order.count(index) == 1)
    undisturbed = counts(until_done(start("whole", -1, -1, -1)))
    before = counts(until_killed(start("killed", slow, -1, 9)))
    assert (tmp_path / "killed" / f"awaited-{slow}").exists()
    assert before.total() == 2 * 9 * 4 and (0, slow) not in before and (0, slow) in undisturbed
    assert before + counts(until_done(start("killed", -1, -1, -1))) == undisturbed


def start_job(spawn, url, folder, data, size, *arguments):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, SCRIPT, url, folder, data, *arguments]
    return [spawn(*command, RANK=rank, WORLD_SIZE=size) for rank in range(size)]


def until_killed(ranks):
    lines = [json.loads(line) for rank in ranks for line in iter(rank.line, "saved")]
    for rank in ranks:
        os.killpg(rank.process.pid, signal.SIGKILL)
    return lines


def test_any_chain_of_resumes_deals_each_sample_once_but_for_the_tail():
    for seed in range(1000):
        check_a_chain_of_resumes(seed)


def check_a_chain_of_resumes(seed):
    chance = random.Random(seed)
    length, seen = chance.randrange(120), Counter()
    unfinished = [range(length)]
    while any(unfinished):
        size, batch_size = chance.randint(1, 6), chance.randint(1, 6)
        plan, dealt = Plan(unfinished, size, batch_size, False), []
        ranks, steps = [Progress() for _ in range(size)], chance.randint(0, plan.steps)
        for rank, progress in enumerate(ranks):
            for step in chance.sample(range(plan.steps), steps):
                progress.finish(step)
                dealt.append(samples(plan.positions(step, rank, length)))
        assert all(1 <= len(batch) <= batch_size for batch in dealt)
        may_repeat = plan.size % size and (batch_size == 1 or plan.size < size)
        before, unfinished = unfinished, [range(*run) for run in plan.unfinished(ranks)]
        if may_repeat:
            seen.update(set(samples(dealt)) & set(samples(before)) - set(samples(unfinished)))
        else:
            seen.update(samples(dealt))
    assert seen == Counter(range(length)), seed


@pytest.mark.parametrize(
    ("length", "batch_size", "drop_last", "sizes"),
    [
        (17, 4, False, [[4, 2], [4, 2], [4, 1]]),
        (13, 4, False, [[3, 2], [2, 2], [2, 2]]),
        (2, 4, False, [[1], [1], [1]]),
        (4, 1, False, [[1, 1], [1, 1], [1, 1]]),
        (23, 4, True, [[4], [4], [4]]),
        (0, 4, False, [[], [], []]),
    ],
)
def test_the_tail_is_as_the_manual_says(length, batch_size, drop_last, sizes):
    store = rankstore.open("hash://")

    def load(rank):
        place = {"rank": rank, "world_size": 3, "drop_last": drop_last}
        loader = ResumableLoader(range(length), store, "train", batch_size, **place)
        assert len(loader) == len(sizes[rank])
        return [len(batch) for batch in loader]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(load, range(3))) == sizes


def test_epochs_breaks_and_a_state_that_ignores_what_was_read_ahead():
    options = {"batch_size": 3, "shuffle": True, "seed": 5}
    loader = alone(range(30), num_workers=2, persistent_workers=True, **options)
    first, second = samples(loader), samples(loader)
    assert sorted(first) == sorted(second) == list(range(30)) and first != second
    assert second == torch.randperm(30, generator=torch.Generator().manual_seed(6)).tolist()
    loader.set_epoch(1)
    assert samples(islice(loader, 2)) == second[:6]

    resumed = alone(range(30), **options)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(1)
    assert samples(resumed) == samples(loader) == second[6:] and resumed.epoch == 2


def test_a_state_of_version_1_loads():
    state = {"version": 1, "length": 9, "seed": None, "epoch": 4, "unfinished": [[1, 2], [6, 9]]}
    loader = alone(range(9), batch_size=None)
    loader.load_state_dict(state)
    assert loader.state_dict() == state and list(loader) == [1, 6, 7, 8]
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="discards the loaded state"):
        loader.set_epoch(0)


class Shifted:
    def __len__(self):
        return 4

    def __getitems__(self, indices):
        return [index + self.shift for index in indices]


def set_shift(_):
    get_worker_info().dataset.shift = 10


def test_the_other_arguments_reach_pytorchs_loader():
    loader = alone(Shifted(), batch_size=2, num_workers=1, collate_fn=sum, worker_init_fn=set_shift)
    assert list(loader) == [21, 25]


def test_it_is_a_dataloader_whose_attributes_count():
    loader = alone(Shifted(), batch_size=2, num_workers=1)
    loader.collate_fn, loader.worker_init_fn = sum, set_shift
    assert isinstance(loader, DataLoader) and list(loader) == [21, 25]
    assert (loader.batch_size, loader.drop_last, loader.num_workers) == (2, False, 1)
    store = rankstore.open("hash://")
    second = ResumableLoader(range(7), store, "t", 2, rank=1, world_size=2)
    assert list(second.batch_sampler) == [[2, 3], [6]] and list(second.sampler) == [2, 3, 6]
    assert (len(second.batch_sampler), len(second.sampler), second.sampler.rank) == (2, 3, 1)
    second.sampler.set_epoch(4)
    assert second.epoch == 4


def test_a_distributed_checkpoint_of_version_1_loads(tmp_path):
    state = {"version": 1, "length": 9, "seed": None, "epoch": 4, "unfinished": [[1, 2], [7, 9]]}
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    loader = alone(range(9))
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert samples(loader) == [1, 7, 8]


def test_mistakes_are_named():
    state = alone(range(9)).state_dict()
    for loader, changes, complaint in [
        (alone(range(8)), {}, "dataset of 9 samples, and this has 8"),
        (alone(range(9), shuffle=True), {}, "saved with shuffle=False"),
        (alone(range(9)), {"version": 3}, "later rankstore"),
        (alone(range(9)), {"unfinished": [[5, 12]]}, "out of range"),
    ]:
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            loader.load_state_dict(state | changes)
    for dataset, options, complaint in [
        (ChainDataset([]), {"shuffle": True}, "its own order; leave shuffle out"),
        (ChainDataset([]), {"sampler": [1]}, "its own order; leave sampler out"),
        (range(9), {"sampler": [1], "shuffle": True}, "shuffle and sampler both"),
        (range(9), {"batch_sampler": [[1]], "batch_size": 2}, "leave batch_size out"),
        (range(9), {"sampler": iter([1])}, "anew for each epoch"),
        (range(9), {"sampler": 5}, "sampler must be an iterable"),
        (iter([1]), {}, "or be an IterableDataset"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            alone(dataset, **options)
    for name in "batch_size", "num_workers", "sampler", "world_size":
        with pytest.raises(ValueError, match=name):
            setattr(alone(range(9)), name, 2)


def test_ranks_that_differ_or_stay_away_are_named():
    store = rankstore.open("hash://")
    loaders = [ResumableLoader(range(9 + n), store, "t", rank=n, world_size=2) for n in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for loading in [pool.submit(list, loader) for loader in loaders]:
            assert isinstance(loading.exception(), rankstore.DisagreementError)
    with pytest.raises(rankstore.StoreTimeoutError) as caught:
        list(ResumableLoader(range(9), rankstore.open("hash://", 0.1), "t", rank=0, world_size=2))
    assert caught.value.missing_ranks == [1]


def test_a_loop_that_takes_exactly_its_length_ends_the_epoch():
    loader = alone(range(20), batch_size=4)
    assert [len(list(islice(loader, len(loader)))) for _ in range(3)] == [5, 5, 5]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_look_costs_no_sample_wherever_it_comes(workers):
    loader = alone(range(8), batch_size=2, **workers)
    fresh = loader.state_dict()
    assert samples([next(iter(loader)), next(iter(loader))]) == [0, 1, 0, 1]
    assert loader.state_dict() == fresh
    kept = iter(loader)
    next(kept)
    for _ in range(2):
        seen = []
        for batch in loader:
            seen += batch.tolist()
            next(iter(loader))
            assert samples(range(*run) for run in loader.state_dict()["unfinished"]) == list(
                range(len(seen), 8)
            )
        assert seen == list(range(8))
    with pytest.raises(RuntimeError, match="another loop"):
        next(kept)
    loader.load_state_dict(fresh | {"unfinished": [[3, 8]]})
    assert next(iter(loader)).tolist() == [3, 4] and samples(loader) == [3, 4, 5, 6, 7]


class Pids:
    def __len__(self):
        return 4

    def __getitem__(self, _):
        return os.getpid()


def test_a_look_that_is_kept_changes_no_running_loop_and_no_workers():
    loader = alone(Pids(), num_workers=1, persistent_workers=True)
    looks, pids = [iter(loader)], set()
    next(looks[0])
    for epoch in range(2):
        for step, pid in enumerate(loader):
            pids.add(int(pid))
            if step:
                looks.append(iter(loader))
                next(looks[-1])
                state = loader.state_dict()
                assert (state["epoch"], state["unfinished"]) == (epoch, [[step + 1, 4]][: 3 - step])
    assert len(pids) == 1


class Gated:
    """The samples in `held` come only once they have left it."""

    def __init__(self):
        self.held = multiprocessing.Array("b", 12)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        eventually(lambda: not self.held[index])
        return index


def test_a_look_during_the_first_step_changes_no_state():
    data, store = Gated(), rankstore.open("hash://", 20)
    options = {"world_size": 2, "num_workers": 2, "in_order": False}
    first, second = (ResumableLoader(data, store, "t", rank=n, **options) for n in range(2))
    data.held[:4] = 1, 1, 0, 0
    loops = [iter(first), iter(second)]
    assert take(loops, 1) == [[2, 3]]
    data.held[:4] = 0, 0, 1, 1
    look = iter(second)
    assert next(look) == 1
    data.held[:4] = 0, 0, 0, 0
    del look
    assert first.state_dict()["unfinished"] == [[0, 2], [4, 12]]


def test_a_loader_that_was_only_looked_at_meets_no_other_rank():
    store = rankstore.open("hash://", 20)

    def loader(rank):
        return ResumableLoader(range(6), store, "t", rank=rank, world_size=2)

    preview = loader(0)
    next(iter(preview))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(samples, loader(1))
        assert not wait([other], timeout=2).done
        assert (samples(loader(0)), other.result()) == ([0, 2, 4], [1, 3, 5])


def test_a_loader_on_a_generations_store_ends_with_it_under_torchrun(url_of, monkeypatch):
    url = url_of("tcp") + "&prefix=attempt"
    monkeypatch.setenv("_RANKSTORE_ATTEMPT_URL", url)
    store = rankstore.open(url, 20)
    with rankstore.Membership(store, "set", 1) as membership:
        generation = membership.join()
        loader = ResumableLoader(range(6), generation.store, "t", rank=0, world_size=2)
        generation.abort("lost")
        with pytest.raises(rankstore.AbortedError):
            list(loader)


def ranks_of(url, length=40):
    """The loaders of two ranks. One worker keeps the order, but the loader cannot know that."""
    options = {"world_size": 2, "num_workers": 1, "in_order": False}
    return [
        ResumableLoader(range(length), rankstore.open(url, 20), "t", rank=rank, **options)
        for rank in range(2)
    ]


def take(loops, steps):
    """In step, as under DDP."""
    return [[int(next(loop)) for loop in loops] for _ in range(steps)]


def test_one_rank_looks_alone_and_saves_alone_at_any_step():
    first, second = ranks_of("hash://alone", length=6)
    for epoch in range(2):
        looked_at = next(iter(first))
        assert looked_at == 0 and first.state_dict() == second.state_dict()
        loops = [iter(first), iter(second)]
        for step in range(3):
            assert take(loops, 1) == [[2 * step, 2 * step + 1]]
            state = first.state_dict()
            assert (state["epoch"], state["unfinished"]) == (epoch, [[2 * step + 2, 6]][: 2 - step])
        assert list(map(list, loops)) == [[], []]


def test_a_rank_that_is_long_at_its_first_step_holds_up_no_other():
    store = rankstore.open("hash://", 5)
    slow, quick = (ResumableLoader(range(6), store, "t", rank=n, world_size=2) for n in range(2))
    loop = iter(slow)
    assert (next(loop), samples(quick), samples(loop)) == (0, [1, 3, 5], [2, 4])


def test_one_rank_saves_after_the_store_came_back_empty(restartable):
    server = restartable("tcp")
    loaders = ranks_of(server.url, length=8)
    loops = list(map(iter, loaders))
    for steps, unfinished in (1, [[2, 8]]), (2, [[6, 8]]), (1, []):
        take(loops, steps)
        if not unfinished:
            assert list(loops[1]) == []
        server.restart_empty(away_for=0)
        assert loaders[0].state_dict()["unfinished"] == unfinished
    assert list(loops[0]) == []
    eventually(lambda: not rankstore.open(server.url).list_keys())


def test_no_sample_is_lost_however_far_another_rank_is_ahead():
    for seed in range(200):
        chance, progress = random.Random(seed), Progress()
        spread = chance.choice([0, 3, 30, 300])
        order = sorted(range(300), key=lambda step: step + chance.uniform(0, spread))
        count, ahead = chance.randrange(100), chance.randrange(200)
        for step in order[: count + ahead]:
            progress.finish(step)
        left, truly = set(progress.rewound_to(count).left_of(300)), set(order[count:])
        assert truly <= left and len(left - truly) <= (spread if ahead > 64 else 0), seed


def test_a_rank_that_is_epochs_ahead_changes_no_state():
    slow, quick = ranks_of("hash://ahead", length=200)
    loops = [iter(slow), iter(quick)]
    take(loops, 2)
    list(loops[1]), list(quick), list(quick)
    assert slow.state_dict()["unfinished"] == [[4, 200]]


@pytest.mark.parametrize("scheme", ["tcp", "redis"])
def test_it_removes_its_keys_and_those_of_a_killed_run(url_of, scheme, python):
    url = url_of(scheme)
    store = rankstore.open(url)
    code = """
import sys, rankstore.torch
with rankstore.open(sys.argv[1]) as store:
    options = {"world_size": 3, "num_workers": 1, "in_order": False}
    loaders = [
        rankstore.torch.ResumableLoader(range(99), store, "t", rank=n, **options) for n in range(3)
    ]
    for _ in zip(range(3), *loaders):
        pass
    print("trained")
    sys.stdin.read()
"""
    killed = python(code, url)
    killed.line()
    os.killpg(killed.process.pid, signal.SIGKILL)
    assert len(store.list_keys("loader/")) == 3
    loaders = ranks_of(url, length=6)
    assert len(list(zip(*loaders, strict=True))) == 3
    eventually(lambda: not store.list_keys(), store.list_keys)

    take(list(map(iter, loaders)), 2)
    assert store.list_keys()
    del loaders
    eventually(lambda: not store.list_keys(), store.list_keys)
    if scheme == "tcp":
        assert python(code, url).finish() == ["trained"] and store.list_keys() == []
