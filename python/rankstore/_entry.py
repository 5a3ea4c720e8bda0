"""The entry point that torchrun loads, midway through importing its own rendezvous package."""

from collections.abc import Callable


def load_handler_factory() -> Callable[[object], object]:
    def create_handler(parameters: object) -> object:
        from .torch import _torchrun

        return _torchrun.create_handler(parameters)

    return create_handler
