"""What the tests of the loader share."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

from torch.utils.data import IterableDataset, get_worker_info

import rankstore
from rankstore.torch import ResumableLoader


def alone(dataset, **options):
    store = rankstore.open("hash://")
    return ResumableLoader(dataset, store, "train", rank=0, world_size=1, **options)


def ranks(size, arguments_of, store=None):
    """`arguments_of` gives a rank's dataset and options."""
    store = store or rankstore.open(f"hash://{uuid.uuid4().hex}", 20)
    return [
        ResumableLoader(store=store, name="t", rank=rank, world_size=size, **arguments_of(rank))
        for rank in range(size)
    ]


def at_once(work, loaders):
    with ThreadPoolExecutor(len(loaders)) as pool:
        return list(pool.map(work, loaders))


def samples(batches):
    return [int(sample) for batch in batches for sample in batch]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


class Stream(IterableDataset):
    def __init__(self, numbers, read=int):
        self.numbers, self.read = numbers, read

    def own(self):
        worker = get_worker_info()
        return self.numbers[worker.id :: worker.num_workers] if worker else self.numbers

    def __iter__(self):
        return map(self.read, self.own())


class Stateful(Stream):
    """It goes on from its position, which it resets at its end."""

    position = 0

    def __iter__(self):
        for number in self.own()[self.position :]:
            self.position += 1
            yield self.read(number)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]
