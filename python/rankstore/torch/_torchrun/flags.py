"""What a launch line says, and torchrun gives to no dynamic backend."""

import os
import re
import sys
from argparse import Namespace
from dataclasses import dataclass

from .addresses import bracketed

_DEFAULT_MASTER = ("127.0.0.1", 29500)


def _is_given(args: Namespace, start: str) -> bool:
    """Whether a flag that begins with `start` was given. The parser hides that for a default."""
    own_words = sys.argv[: -1 - len(args.training_script_args)]
    is_typed = any(word.startswith(f"--{start}") for word in own_words)
    return is_typed or any(name.startswith(f"PET_{start.upper()}_") for name in os.environ)


def _conf_values(args: Namespace, key: str) -> tuple[str, ...]:
    """Every value that `--rdzv-conf` gives to `key`."""
    return tuple(re.findall(rf"(?:^|,)\s*{key}\s*=([^,]*)", args.rdzv_conf or "", re.IGNORECASE))


@dataclass(frozen=True)
class Flags:
    node_rank: int = 0
    # `--master-addr` with `--master-port`, if either was given.
    master: str | None = None
    # Whether the line has `--node-rank` and names no backend, so that node 0 hosts any endpoint.
    is_static: bool = False
    # Each `allow` in `--rdzv-conf`, of which torchrun keeps only the last.
    allow: tuple[str, ...] = ()

    @classmethod
    def read(cls, args: Namespace) -> "Flags":
        if _conf_values(args, "token"):
            raise ValueError("--rdzv-conf takes no token, since ps shows it; set RANKSTORE_TOKEN")
        port = _DEFAULT_MASTER[1] if args.master_port is None else args.master_port
        master = (args.master_addr.strip(), port)
        names_no_backend = args.rdzv_backend == "static"
        # For one node, only a torchrun whose parser has no default port picks a free one.
        is_alone = args.nnodes.rpartition(":")[2].strip() == "1"
        is_needed = names_no_backend and not (is_alone and args.master_port is None)
        has_master = master != _DEFAULT_MASTER or is_needed or _is_given(args, "master")
        has_rank = args.node_rank != 0 or _is_given(args, "node")
        endpoint = f"{bracketed(master[0])}:{port}" if has_master else None
        allow = _conf_values(args, "allow")
        return cls(args.node_rank, endpoint, names_no_backend and has_rank, allow)
