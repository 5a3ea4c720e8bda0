import collections
import gc
import multiprocessing
import pickle
import random
import threading
import tracemalloc
from base64 import b64encode
from itertools import islice

import numpy
import pytest
import torch
from loaders import Stateful, Stream, alone, at_once, ranks, samples, saved
from support import eventually
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rankstore
from rankstore.torch import ResumableLoader

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def lists(loader):
    return [batch.tolist() for batch in loader]


class Shuffled(Stream):
    """It has no state, and draws from all the global generators."""

    def __iter__(self):
        own = list(self.own())
        while own:
            draw = random.randrange(99) + numpy.random.randint(99) + int(torch.randint(99, ()))
            yield own.pop(draw % len(own))


class ResumesOnce(Stateful):
    """Its position stays at its end, and only a loaded one counts."""

    start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for number in self.own()[self.position :]:
            self.position += 1
            yield self.read(number)

    def load_state_dict(self, state):
        self.start = state["position"]


class Cursor:
    def __init__(self, stream):
        self.numbers, self.read, self.position = stream.own(), stream.read, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.numbers):
            raise StopIteration
        self.position += 1
        return self.read(self.numbers[self.position - 1])

    state_dict, load_state_dict = Stateful.state_dict, Stateful.load_state_dict


class HasACursor(Stream):
    def __iter__(self):
        return Cursor(self)


class KnowsEpochs(Stateful):
    def set_epoch(self, epoch):
        self.numbers = random.Random(epoch).sample(sorted(self.numbers), len(self.numbers))


class InPlace(Stream):
    def __init__(self, numbers):
        super().__init__(list(numbers))
        self.generator = random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.numbers)
        return super().__iter__()


KINDS = [Stream, Shuffled, Stateful, ResumesOnce, HasACursor, KnowsEpochs, InPlace]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, PERSISTENT], ids=["0", "2", "kept"])
def test_it_resumes_after_any_step_with_the_batches_of_an_undisturbed_run(kind, workers):
    def make():
        return alone(kind(range(13)), batch_size=3, **workers)

    undisturbed, resumed = make(), make()
    first, states, second = lists(undisturbed), [saved(undisturbed)], []
    for batch in undisturbed:
        second.append(batch.tolist())
        states.append(saved(undisturbed))
        torch.rand(1), random.random()
    third = lists(undisturbed)
    assert all(sorted(samples(epoch)) == list(range(13)) for epoch in (first, second, third))
    assert (first != second) == (kind in (Shuffled, KnowsEpochs, InPlace))
    for step, state in enumerate(states):
        resumed.load_state_dict(state)
        assert (resumed.epoch, saved(resumed), lists(resumed)) == (1, state, second[step:])
    assert lists(resumed) == third


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 4, "drop_last": True}])
def test_its_batches_are_pytorchs(options):
    for workers in 0, 2:
        both = {"num_workers": workers, **options}
        expected = lists(DataLoader(Stream(range(19)), **both))
        assert lists(alone(Stream(range(19)), **both)) == expected
    assert list(alone(Stream(range(3)), batch_size=None)) == [0, 1, 2]


@pytest.mark.parametrize("kind", [Stateful, ResumesOnce, HasACursor])
def test_a_dataset_with_a_state_is_not_read_again(kind):
    read, loader = [], alone(kind(range(100)), batch_size=10)
    list(islice(loader, 8))
    resumed = alone(kind(range(100), lambda number: read.append(number) or number), batch_size=7)
    resumed.load_state_dict(saved(loader))
    assert samples(resumed) == read == list(range(80, 100))


@pytest.mark.parametrize("kind", [Stream, Stateful, ResumesOnce])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_looks_and_breaks_cost_no_sample_and_a_new_epoch_begins_anew(kind, workers):
    loader = alone(kind(range(12)), batch_size=2, **workers)
    for _ in range(2):
        looked_at = next(iter(loader))
        assert looked_at.tolist() == [0, 1] and saved(loader)["steps"] == 0
        seen = samples(islice(loader, 2))
        for batch in loader:
            seen += batch.tolist()
            next(iter(loader))
        assert seen == list(range(12))
    list(islice(loader, 2))
    loader.set_epoch(7)
    assert samples(loader) == list(range(12))


def test_a_list_that_the_program_gives_an_open_stream_stays():
    loader = alone(dataset := Stream([1, 2, 3]))
    list(islice(loader, 2))
    dataset.numbers = [4, 5, 6]
    loader.set_epoch(1)
    assert samples(loader) == [4, 5, 6]


def test_a_stream_that_can_be_read_only_once_loses_nothing_to_a_look_or_a_break():
    class Once(IterableDataset):
        numbers = iter(range(9))

        def __iter__(self):
            return ({"number": number} for number in self.numbers)

    loader = alone(Once())
    assert next(iter(loader)).pop("number") == 0
    assert [int(batch["number"]) for batch in [*islice(loader, 3), *loader]] == list(range(9))


@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_an_exception_leaves_its_batch_unfinished(kind):
    faults = [OSError("unreadable")]

    def read(number):
        if number == 5 and faults:
            raise faults.pop()
        return number

    loader, seen = alone(kind(range(8), read), batch_size=2), []
    with pytest.raises(OSError, match="unreadable"):
        for batch in loader:
            seen += batch.tolist()
    assert seen + samples(loader) == list(range(8))


@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_a_slow_worker_is_overtaken_and_its_samples_stay_unfinished(kind):
    gate = multiprocessing.Event()

    def read(number):
        eventually(lambda: number != 2 or gate.is_set())
        return number

    loader, resumed = (alone(kind(range(20), read), num_workers=2, in_order=False) for _ in "12")
    seen = samples(islice(loader, 11))
    resumed.load_state_dict(saved(loader))
    gate.set()
    assert sorted(seen) == [0, *range(1, 20, 2)] and samples(resumed) == list(range(2, 20, 2))


def split(lengths, kind=Stateful, store=None, **options):
    def arguments(rank):
        return {"dataset": kind(range(100 * rank, 100 * rank + lengths[rank])), **options}

    return ranks(len(lengths), arguments, store)


def test_other_numbers_of_ranks_or_workers_are_refused_within_an_epoch_only():
    loaders = split([4, 4])
    at_once(lambda loader: list(islice(loader, 2)), loaders)
    within = saved(loaders[0])
    at_once(list, loaders)
    for others, complaint in [
        (split([4, 4, 4]), "with world_size=2, and this loader has 3. An iterable dataset splits"),
        (split([4, 4], num_workers=2), "with num_workers=1, and this loader has 2"),
    ]:
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            others[0].load_state_dict(within)
        others[0].load_state_dict(saved(loaders[0]))
        assert others[0].epoch == 1
    for other, complaint in (alone(range(4)), "iterable"), (split([4, 4], seed=1)[0], "seed=0"):
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            other.load_state_dict(within)


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_draw_alike_only_if_they_are_seeded_alike_and_a_state_has_their_seeds(workers):
    def make(rank, seed):
        random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
        place = {"rank": rank, "world_size": 2, "num_workers": workers}
        return ResumableLoader(Shuffled(range(30)), store, "t", 30, **place)

    store = rankstore.open("hash://")
    orders = [next(iter(make(*place))).tolist() for place in [(0, 5), (1, 5), (1, 6)]]
    assert orders[0] == orders[1] != orders[2]
    loader = alone(Shuffled(range(30)), num_workers=workers)
    list(islice(loader, 9))
    state = saved(loader)
    random.seed(7), numpy.random.seed(7), torch.manual_seed(7)
    resumed = alone(Shuffled(range(30)), num_workers=workers)
    resumed.load_state_dict(state)
    assert [samples(resumed), samples(resumed)] == [samples(loader), samples(loader)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_fn_that_draws_changes_no_shuffled_stream(workers):
    def collate(batch):
        random.random(), torch.rand(1)
        return batch

    loader, resumed = (
        alone(Shuffled(range(30)), collate_fn=collate, num_workers=workers) for _ in "12"
    )
    seen = samples(islice(loader, 15))
    resumed.load_state_dict(saved(loader))
    assert sorted(seen + samples(resumed)) == list(range(30))


@pytest.mark.parametrize(("first_draw", "workers"), [(9000, 0), (12_000, 1), (12_000, 0)])
def test_a_stream_that_draws_late_resumes_exactly_or_says_why_not(first_draw, workers):
    def make():
        dataset = Stream(range(16_000), lambda n: random.randrange(99) if n >= first_draw else 0)
        return alone(dataset, batch_size=1000, num_workers=workers)

    loader, resumed = make(), make()
    list(islice(loader, 14))
    resumed.load_state_dict(saved(loader))
    if (first_draw, workers) == (12_000, 0):
        with pytest.raises(rankstore.InvalidArgumentError, match="only after 10000 samples"):
            list(resumed)
    else:
        assert lists(resumed) == lists(loader)


def test_a_stream_that_has_changed_is_named():
    loader = alone(Stream(range(9)))
    list(islice(loader, 5))
    for numbers, complaint in (range(3), "given 5 samples, and has 3"), (range(1, 10), "begins"):
        changed = alone(Stream(numbers))
        changed.load_state_dict(saved(loader))
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            list(changed)


class Chunks(Stateful):
    """Each epoch is the next five samples."""

    def __iter__(self):
        while self.position % 6 < 5:
            self.position += 1
            yield self.own()[self.position - 1]
        self.position += 1


@pytest.mark.parametrize("workers", [{}, PERSISTENT])
def test_a_state_that_one_epoch_leaves_to_the_next_is_kept(workers):
    def make(**options):
        return alone(Chunks(range(99)), batch_size=2, **options)

    loader, batches, states = make(**workers), [], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch.tolist())
            states.append((len(batches), saved(loader)))
        states.append((len(batches), saved(loader)))
    assert len(set(samples(batches))) == len(samples(batches))
    for done, state in states:
        (resumed := make(**workers)).load_state_dict(state)
        assert sum((lists(resumed) for _ in range(resumed.epoch, 3)), []) == batches[done:]
    with pytest.raises(rankstore.InvalidArgumentError, match="cannot be split anew"):
        make(num_workers=3).load_state_dict(states[-1][1])


def test_the_epoch_is_set_before_the_workers_start_unless_the_program_has_set_its_own():
    class Shared(Stream):
        """Its epoch is in shared memory, as that of Hugging Face's streams."""

        cell = multiprocessing.Value("i")
        epoch = property(lambda self: self.cell.value)

        def set_epoch(self, epoch):
            assert get_worker_info() is None or epoch == self.epoch
            self.cell.value = epoch

        def __iter__(self):
            return iter([self.epoch])

    loader = alone(dataset := Shared([]), **PERSISTENT)
    assert [samples(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    dataset.set_epoch(7)
    assert samples(alone(dataset, num_workers=2)) == samples(alone(dataset)) * 2 == [7, 7]


@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_short_streams_begin_again_until_the_longest_ends_also_after_a_resume(kind, caplog):
    expected = [[0, 1, 0, 1, 0], [100, 101, 102, 103, 104], [200, 201, 202, 203, 200]]
    store = rankstore.open(f"hash://{kind.__name__}", 20)
    loaders = split([2, 5, 4], kind, store)
    assert at_once(samples, loaders) == expected
    assert "repeats batches on rank 0, whose stream has ended after 2" in caplog.text
    eventually(lambda: not store.list_keys(), store.list_keys)
    in_step = threading.Barrier(3)
    steps = at_once(lambda loader: [(saved(loader), in_step.wait())[0] for _ in loader], loaders)
    assert steps[0] == steps[1] == steps[2]
    for step, state in enumerate(steps[0], 1):
        resumed = split([2, 5, 4], kind)
        for loader in resumed:
            loader.load_state_dict(state)
        assert at_once(samples, resumed) == [own[step:] for own in expected]
        assert at_once(samples, resumed) == expected


def test_a_rank_with_an_empty_stream_is_named():
    empty, other = split([0, 3])
    loop = iter(other)
    next(loop)
    with pytest.raises(rankstore.InvalidArgumentError, match="no batch for rank 0"):
        list(empty)
    assert at_once(list, split([0, 0])) == [[], []]


def test_one_rank_saves_alone_beside_one_that_is_ahead_or_has_gone(restartable):
    server = restartable("tcp")
    stores = [rankstore.open(server.url, 20) for _ in range(2)]
    slow, quick = (split([90, 90], store=stores[rank])[rank] for rank in range(2))
    loops = [iter(slow), iter(quick)]
    list(zip(range(3), *loops, strict=False))
    list(islice(loops[1], 70))
    server.restart_empty(away_for=0)
    resumed = split([90, 90])
    resumed[1].load_state_dict(saved(slow))
    assert next(iter(resumed[1])) == 103
    loops.pop().close()
    del quick
    list(islice(loops[0], 70))
    resumed[1].load_state_dict(saved(slow))
    assert next(iter(resumed[1])) == 173


class Holds(Stateful):
    def state_dict(self):
        return {"position": self.position, "more": self.more}

    def load_state_dict(self, state):
        self.position, self.more = state["position"], state["more"]


def test_a_datasets_state_may_hold_data_but_runs_no_code(tmp_path):
    dataset, other = Holds(range(5)), Holds(range(5))
    dataset.more = torch.arange(3), numpy.arange(2.0), numpy.int64(4), collections.deque([{1}])
    other.more, loader, resumed = None, alone(dataset), alone(other)
    list(islice(loader, 2))
    torch.save(state := loader.state_dict(), tmp_path / "state")
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert samples(resumed) == [2, 3, 4] and repr(other.more) == repr(dataset.more)

    state["streams"][0][0][0][2] = b64encode(pickle.dumps((print, None))).decode()
    with pytest.raises(rankstore.InvalidArgumentError, match="holds a builtins.print"):
        resumed.load_state_dict(state)
    dataset.more = random.Random()
    list(islice(loader, 2))
    with pytest.raises(TypeError, match="holds a random.Random"):
        loader.state_dict()
    with torch.serialization.safe_globals([random.Random]):
        assert loader.state_dict()["steps"] == 4


def test_neither_memory_nor_the_state_grows_with_the_stream():
    class Endless(Stateful):
        def __iter__(self):
            while True:
                self.position += 1
                yield 0

    loaders = split([0, 0], Endless)
    loops = list(map(iter, loaders))

    def after(steps):
        collections.deque(zip(range(steps), *loops, strict=False), 0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(repr(saved(loaders[0])))

    tracemalloc.start()
    try:
        early, late = after(1400), after(1500)
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < 30_000 and late[1] == early[1] < 500
