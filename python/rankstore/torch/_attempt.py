"""Leads torchrun's workers from the job's store, which may go away, to the attempt's server."""

import os

from ._urls import Url

# The agent sets it. Scripts overwrite MASTER_ADDR and MASTER_PORT too often to go by those.
SERVER_VARIABLE = "_RANKSTORE_ATTEMPT_URL"


def on_attempts_server(url: Url) -> Url | None:
    """The same namespace there, if `url` is the agent's `RANKSTORE_URL` or lies within it."""
    server, prefix = Url.parse(os.environ.get(SERVER_VARIABLE, "")), url.get("prefix")
    # The attempt's prefix is random, so no other store has it.
    attempts = server.get("prefix")
    if attempts is None or not f"{prefix}/".startswith(f"{attempts}/"):
        return None
    server.set("prefix", prefix)
    return server
