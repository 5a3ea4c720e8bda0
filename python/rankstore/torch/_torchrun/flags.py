"""The flags of a static launch line, which torchrun gives to no dynamic backend."""

import os
import sys
from argparse import Namespace
from dataclasses import dataclass

from .addresses import bracketed

_DEFAULT_MASTER = ("127.0.0.1", 29500)


@dataclass(frozen=True)
class Flags:
    node_rank: int = 0
    # `--master-addr` with `--master-port`, if either was given.
    master: str | None = None
    # Whether the line was written for the static backend, under which node 0 hosts.
    is_static: bool = False

    @classmethod
    def read(cls, args: Namespace) -> "Flags":
        port = _DEFAULT_MASTER[1] if args.master_port is None else args.master_port
        master = (args.master_addr.strip(), port)
        # The parser does not say whether a default was typed.
        own_words = sys.argv[: -1 - len(args.training_script_args)]
        is_typed = any(word.startswith("--master") for word in own_words)
        is_set = not os.environ.keys().isdisjoint(("PET_MASTER_ADDR", "PET_MASTER_PORT"))
        is_static = args.rdzv_backend == "static"
        is_needed = is_static and args.nnodes.rpartition(":")[2].strip() != "1"
        has_master = master != _DEFAULT_MASTER or is_typed or is_set or is_needed
        endpoint = f"{bracketed(master[0])}:{port}" if has_master else None
        return cls(args.node_rank, endpoint, is_static)
