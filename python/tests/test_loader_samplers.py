import random
from collections import Counter
from itertools import chain, count, islice

import numpy
import pytest
import torch
from loaders import alone, at_once, ranks, samples, saved
from support import eventually
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import rankstore.torch

DATA = range(60)


def lists(loader):
    return [batch.tolist() for batch in loader]


class Shuffler:
    def __init__(self, generator=None, module=None):
        self.generator, self.module = generator, module

    def __iter__(self):
        order = list(DATA)
        (self.generator or self.module).shuffle(order)
        return iter(order)


class CountsItsEpochs:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(DATA, 60))


class InPlace:
    def __init__(self):
        self.buckets, self.last = [list(DATA[:20]), list(DATA[20:40])], numpy.array(DATA[40:])

    def __iter__(self):
        for indices in *self.buckets, self.buckets, self.last:
            random.shuffle(indices)
        return chain(*self.buckets, self.last)


class Wrapper:
    def __init__(self, base):
        self.base = base

    def __iter__(self):
        return iter(self.base)


SAMPLERS = {
    "random": lambda: RandomSampler(DATA),
    "subset": lambda: SubsetRandomSampler(DATA[5:53]),
    "weighted": lambda: WeightedRandomSampler(range(1, 61), 90),
    "own generator": lambda: RandomSampler(DATA, generator=torch.Generator().manual_seed(3)),
    "own weighted": lambda: WeightedRandomSampler(
        DATA, 50, False, torch.Generator().manual_seed(3)
    ),
    "distributed": lambda: DistributedSampler(DATA, 4, 3),
    "python": lambda: Shuffler(module=random),
    "numpy": lambda: Shuffler(module=numpy.random),
    "own python": lambda: Shuffler(random.Random(1)),
    "own numpy": lambda: Shuffler(numpy.random.default_rng(1)),
    "own legacy numpy": lambda: Shuffler(numpy.random.RandomState(1)),
    "counting": CountsItsEpochs,
    "in place": InPlace,
    "wrapped": lambda: Wrapper(SAMPLERS["own generator"]()),
}


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("in_batches", [False, True])
def test_a_random_sampler_resumes_in_the_same_order_in_a_later_epoch(kind, in_batches):
    def make():
        if in_batches:
            return alone(DATA, batch_sampler=BatchSampler(SAMPLERS[kind](), 4, False))
        return alone(DATA, batch_size=4, sampler=SAMPLERS[kind]())

    undisturbed, stopped, resumed = make(), make(), make()
    epochs = [lists(undisturbed) for _ in range(4)]
    assert len(set(map(repr, epochs))) == 4
    assert [lists(stopped), lists(stopped), lists(islice(stopped, 5))] == [
        *epochs[:2],
        epochs[2][:5],
    ]
    next(iter(resumed))
    resumed.load_state_dict(saved(stopped))
    assert [lists(resumed), lists(resumed)] == [epochs[2][5:], epochs[3]]
    lists(stopped)
    (between_epochs := make()).load_state_dict(saved(stopped))
    assert lists(between_epochs) == epochs[3]


def test_an_epoch_that_the_program_has_set_on_a_new_loaders_sampler_counts():
    sampler = DistributedSampler(DATA, 1, 0)
    sampler.set_epoch(5)
    assert list(sampler) == samples(alone(DATA, sampler=sampler))


def test_a_dataset_may_grow_between_epochs():
    data = [0, 1, 2]
    loader = alone(data, sampler=RandomSampler(data))
    list(loader), data.extend([3, 4])
    seen, resumed = samples(islice(loader, 2)), alone(data, sampler=RandomSampler(data))
    resumed.load_state_dict(saved(loader))
    assert sorted(seen + samples(resumed)) == data


def test_drawing_an_order_moves_none_of_the_programs_generators():
    def next_numbers(draws):
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
        for kind in ["python", "numpy", "random"] * draws:
            assert list(alone(DATA, sampler=SAMPLERS[kind]()).sampler)
        return random.random(), numpy.random.rand(), torch.rand(1)

    assert next_numbers(1) == next_numbers(0)


def test_a_sampler_with_its_own_generator_begins_as_it_would_in_pytorch():
    for kind in "own generator", "own weighted", "own python", "own numpy":
        assert samples(alone(DATA, sampler=SAMPLERS[kind]())) == list(SAMPLERS[kind]())


def test_repeated_indices_are_shared_out_and_resume_on_other_ranks():
    order = [7, 7, 7, 1, 2, 7, 1, 1, 3, 3, 9, 7, 7, 0]

    def arguments(_):
        return {"dataset": DATA, "sampler": order, "batch_size": 2}

    before = ranks(2, arguments)
    assert at_once(lambda loader: lists(islice(loader, 2)), before) == [
        [[7, 7], [2, 7]],
        [[7, 1], [1, 1]],
    ]
    after = ranks(3, arguments)
    for loader in after:
        loader.load_state_dict(saved(before[0]))
    assert at_once(lists, after) == [[[3, 3]], [[9, 7]], [[7, 0]]]


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("length", [24, 23])
def test_a_distributed_sampler_does_not_shard_twice_or_pad(in_batches, length):
    data = range(length)
    samplers = [DistributedSampler(data, 3, rank, seed=4) for rank in range(3)]

    def arguments(rank):
        if in_batches:
            return {"dataset": data, "batch_sampler": BatchSampler(samplers[rank], 4, False)}
        return {"dataset": data, "sampler": samplers[rank], "batch_size": 4}

    loaders = ranks(3, arguments)
    assert list(map(len, loaders)) == [2] * 3
    for epoch in range(2):
        whole = DistributedSampler(data, 1, 0, seed=4)
        whole.set_epoch(epoch)
        assert samples(sum(zip(*at_once(lists, loaders), strict=True), ())) == list(whole)
    assert [(sampler.rank, len(sampler)) for sampler in samplers] == [(0, 8), (1, 8), (2, 8)]


def test_a_distributed_sampler_gives_the_data_rank():
    sampler = BatchSampler(DistributedSampler(range(8), 2, 1, shuffle=False), 2, False)
    loader = rankstore.torch.ResumableLoader(
        DATA, rankstore.open("hash://"), "t", batch_sampler=sampler
    )
    assert (loader.rank, loader.world_size, list(loader.batch_sampler)) == (1, 2, [[2, 3], [6, 7]])


def test_a_distributed_samplers_drop_last_counts():
    def arguments(rank):
        sampler = DistributedSampler(range(11), 3, rank, shuffle=False, drop_last=True)
        return {"dataset": range(11), "sampler": sampler}

    assert sorted(sum(at_once(samples, ranks(3, arguments)), [])) == list(range(9))


def test_batches_stay_whole_and_a_rank_without_one_repeats_the_same_after_a_resume():
    batches = [[0], [1, 2, 3], [4, 5], [6], [7, 8], [9], [10, 11]]

    def start(**options):
        return ranks(2, lambda _: {"dataset": DATA, "batch_sampler": batches, **options})

    assert at_once(lists, start()) == [batches[::2], [*batches[1::2], [0]]]
    assert at_once(lists, start(drop_last=True)) == [batches[:6:2], batches[1::2]]
    stopped, resumed = start(), start()
    at_once(lambda loader: lists(islice(loader, 2)), stopped)
    for loader in resumed:
        loader.load_state_dict(saved(stopped[0]))
    assert at_once(lists, resumed) == [[[7, 8], [10, 11]], [[9], [0]]]


def test_keys_of_any_type_and_a_dataset_without_a_length():
    class Lengths:
        def __getitem__(self, key):
            return len(key)

    assert samples(alone(Lengths(), sampler=["a", "bcd", "ef"], batch_size=2)) == [1, 3, 2]
    in_slices = BatchSampler(range(5), 2, False)
    assert list(alone(Lengths(), sampler=in_slices, batch_size=None)) == [2, 2, 1]


def outcome(loader):
    try:
        return len(list(loader))
    except rankstore.DisagreementError as error:
        return str(error)


def test_ranks_whose_orders_differ_are_told_so():
    def arguments(rank):
        generator = torch.Generator().manual_seed(rank)
        return {"dataset": DATA, "sampler": RandomSampler(DATA, generator=generator)}

    for told in at_once(outcome, ranks(2, arguments)):
        assert "ranks 0 and 1" in told and "samplers give different orders" in told


def test_orders_that_come_to_differ_in_a_later_epoch_are_found_and_no_key_stays():
    store = rankstore.open("hash://later", 20)
    loaders = ranks(2, lambda _: {"dataset": DATA, "sampler": SAMPLERS["weighted"]()}, store)
    assert at_once(outcome, loaders) == [45, 45]
    eventually(lambda: not store.list_keys(), store.list_keys)
    loaders[1].sampler.weights = torch.ones(60)
    assert outcome(loaders[0]) == 45 and "samplers give different orders" in outcome(loaders[1])


def test_a_state_for_another_order_is_refused_and_nothing_is_lost():
    sampler = SAMPLERS["weighted"]()
    loader = alone(DATA, sampler=sampler)
    whole = samples(loader.batch_sampler)
    seen, state = samples(islice(loader, 30)), saved(loader)
    loader.load_state_dict(state)
    weights, sampler.weights = sampler.weights, torch.ones(60)
    with pytest.raises(rankstore.InvalidArgumentError, match="another order for epoch 0"):
        list(loader)
    sampler.weights = weights
    assert saved(loader) == state and Counter(seen + samples(loader)) == Counter(whole)
    for other, complaint in [
        (alone(DATA, shuffle=True), "saved with a sampler and seed=0, and this loader has shuffle"),
        (alone(DATA, batch_sampler=[[1]]), "this loader has a batch_sampler"),
        (alone(DATA, sampler=sampler, seed=1), "this loader has a sampler and seed=1"),
    ]:
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            other.load_state_dict(state)
    with pytest.raises(rankstore.InvalidArgumentError, match="saved with shuffle=False"):
        loader.load_state_dict(alone(DATA).state_dict())


def test_the_state_of_a_long_order_is_small():
    loader = alone(range(10**6), batch_size=1000, sampler=RandomSampler(range(10**6)))
    assert len(list(islice(loader, 500))) == 500 and len(repr(saved(loader))) < 200


def test_an_endless_sampler_is_named():
    class Endless:
        def __iter__(self):
            return ([0] * 1000 for _ in count())

    class Sized(Endless):
        def __len__(self):
            return 5

    for kind in Endless, Sized:
        with pytest.raises(ValueError, match=f"{kind.__name__} seems endless"):
            list(alone(DATA, batch_sampler=kind()))
