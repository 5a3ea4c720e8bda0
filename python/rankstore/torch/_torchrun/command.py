"""`rankstore run`: torchrun's own parser and launcher, with every line led to our backend."""

import os
import re
import sys
import uuid
from argparse import ArgumentParser, Namespace

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.elastic.rendezvous import RendezvousError

import rankstore

from .flags import Flags


def _lead_to_rankstore(parser: ArgumentParser, args: Namespace) -> None:
    if args.rdzv_backend not in ("static", "c10d", "rankstore") and not args.standalone:
        parser.error(
            f"--rdzv-backend {args.rdzv_backend} is not ours. Leave it out, and name the store "
            "by its URL, as in --rdzv-endpoint etcd://HOST:2379"
        )
    # torchrun would take each further network of `allow=A,B` for a key without a value.
    networks = r"(?i)\ballow\s*=[^,]*(,\s*[\da-f]*[.:][^,=]*(?=,|$))+"
    args.rdzv_conf = re.sub(networks, lambda found: found[0].replace(",", "+"), args.rdzv_conf)
    args.rankstore_flags = flags = Flags.read(args)
    is_unplaced = not (args.rdzv_endpoint or flags.master or os.environ.get("RANKSTORE_URL"))
    if args.standalone:
        args.standalone, args.rdzv_endpoint, args.rdzv_id = False, "localhost:0", str(uuid.uuid4())
    elif args.rdzv_backend == "static" and is_unplaced:
        args.rdzv_endpoint = "localhost:0"
    elif "@" in args.rdzv_endpoint:
        # torchrun would log the password.
        os.environ["RANKSTORE_URL"], args.rdzv_endpoint = args.rdzv_endpoint, ""
    # torchrun would warn that it ignores `--node-rank`, and `--master-addr` without an endpoint.
    args.rdzv_backend, args.node_rank = "rankstore", 0
    args.rdzv_endpoint = args.rdzv_endpoint or " "


def main(arguments: list[str]) -> int:
    parser = torchrun.get_args_parser()
    parser.prog = "rankstore run"
    args = parser.parse_args(arguments)
    try:
        _lead_to_rankstore(parser, args)
        record(torchrun.run)(args)
    except (RendezvousError, rankstore.StoreError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    return 0
