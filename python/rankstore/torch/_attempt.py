"""Leads torchrun's workers from the job's store, which may go away, to the attempt's server."""

import os

import rankstore
from rankstore._native import Url

# The agent sets this variable. Scripts overwrite MASTER_ADDR and MASTER_PORT too often to serve.
SERVER_VARIABLE = "_RANKSTORE_ATTEMPT_URL"


def on_attempts_server(url: str) -> Url | None:
    """The namespace of `url` on the attempt's server, if it lies within the agent's URL."""
    try:
        server, prefix = Url(os.environ.get(SERVER_VARIABLE, "")), Url(url).options["prefix"]
        attempt_prefix = server.options["prefix"]
    except (rankstore.BadUrlError, KeyError):
        # No agent has set the variables, or `url` is not the agent's.
        return None
    # The attempt's prefix is random, so no other store has it.
    is_within = f"{prefix}/".startswith(f"{attempt_prefix}/")
    return server.with_options(prefix=prefix) if is_within else None
