"""torchrun on rankstore: the agents of a job, as a membership on any store."""

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters

from . import agent
from .handler import Handler
from .settings import Settings


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    settings = Settings.read(parameters, agent.flags_of_this_launch())
    agent.install()
    return Handler(settings)
