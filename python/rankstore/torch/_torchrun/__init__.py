"""`torchrun --rdzv-backend rankstore`: the agents of a job, as a membership on any store."""

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters

from .handler import Handler
from .settings import Settings


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    return Handler(Settings.read(parameters))
