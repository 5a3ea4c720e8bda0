import json
import os
import random
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import ChainDataset, get_worker_info

import rankstore
from rankstore.torch import ResumableLoader
from rankstore.torch._loader.plan import Plan, Progress

SCRIPT = Path(__file__).with_name("loading_train.py")


def alone(dataset, **options):
    store = rankstore.open("hash://")
    return ResumableLoader(dataset, store, "train", rank=0, world_size=1, **options)


def samples(batches):
    return [int(sample) for batch in batches for sample in batch]


def test_killed_on_two_ranks_and_resumed_on_three_it_sees_each_sample_once(spawn, url_of, tmp_path):
    def start(size, *arguments):
        command = [sys.executable, SCRIPT, url_of("tcp"), tmp_path, *arguments]
        return [spawn(*command, RANK=rank, WORLD_SIZE=size) for rank in range(size)]

    before = []
    ranks = start(2, 9, -1, 7)
    for rank in ranks:
        before += [json.loads(line)[1] for line in iter(rank.line, "saved")]
    for rank in ranks:
        os.killpg(rank.process.pid, signal.SIGKILL)
    assert len(before) == 14 and 9 not in samples(before) and max(samples(before)) > 56

    after = [list(map(json.loads, rank.finish())) for rank in start(3, 100, 8, -1)]
    epochs = [[[batch for e, batch in rank if e == epoch] for rank in after] for epoch in (0, 1)]
    assert [list(map(len, ranks)) for ranks in epochs] == [[13] * 3, [17] * 3]
    assert sorted(samples(before) + samples(sum(epochs[0], []))) == list(range(203))
    assert sorted(samples(sum(epochs[1], []))) == list(range(203))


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
                dealt.append(plan.positions(step, rank))
        assert all(1 <= len(batch) <= batch_size for batch in dealt)
        may_repeat = plan.size % size and (batch_size == 1 or plan.size < size)
        unfinished = [range(*run) for run in plan.unfinished(ranks)]
        if may_repeat:
            seen.update(set(samples(dealt)) - set(samples(unfinished)))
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
    assert samples([next(iter(loader)), next(iter(loader))]) == second[:6]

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


def test_mistakes_are_named():
    state = alone(range(9)).state_dict()
    for loader, changes, complaint in [
        (alone(range(8)), {}, "dataset of 9 samples, and this has 8"),
        (alone(range(9), shuffle=True), {}, "saved with shuffle=False"),
        (alone(range(9)), {"version": 2}, "later rankstore"),
        (alone(range(9)), {"unfinished": [[5, 12]]}, "out of range"),
    ]:
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            loader.load_state_dict(state | changes)
    with pytest.raises(TypeError, match="iterable dataset"):
        alone(ChainDataset([]))
    with pytest.raises(ValueError, match="takes no sampler"):
        alone(range(9), sampler=[1])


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


def test_it_can_be_saved_after_its_store_came_back_empty(restartable):
    server = restartable("tcp")
    options = {"world_size": 2, "num_workers": 1, "in_order": False}
    loaders = [
        ResumableLoader(range(9), rankstore.open(server.url), "t", rank=rank, **options)
        for rank in range(2)
    ]
    loops = list(map(iter, loaders))
    # A worker that is forked from a pool's thread fails as it ends.
    second = threading.Thread(target=next, args=[loops[1]])
    second.start()
    next(loops[0])
    second.join()
    server.restart_empty(away_for=0)
    with ThreadPoolExecutor(2) as pool:
        states = pool.map(ResumableLoader.state_dict, loaders)
        assert [state["unfinished"] for state in states] == [[[2, 9]]] * 2
    server.restart_empty(away_for=0)
    list(map(next, loops))
    assert loaders[0].state_dict()["unfinished"] == [[4, 9]]
