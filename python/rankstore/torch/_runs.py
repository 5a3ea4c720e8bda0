"""Removes what earlier runs left on a lasting store. A run's keys are under its group's id."""

import logging
import re
import threading
from collections.abc import Container

import rankstore

_log = logging.getLogger("rankstore")
_RUN = re.compile("[0-9a-f]{16}(?=/)")
# The removal can search all of a store, so after these seconds it goes on in the background.
_PATIENCE = 2.0


def remove_earlier_runs(store: rankstore.Store, prefix: str, living: Container[str]) -> None:
    def remove() -> None:
        try:
            found = (_RUN.match(key, len(prefix)) for key in store.list_keys(prefix))
            for run in {match[0] for match in found if match}:
                if run not in living:
                    store.delete_prefix(f"{prefix}{run}/")
        except rankstore.StoreError as error:
            _log.debug("the keys of earlier runs stay until the next: %s", error)

    remover = threading.Thread(target=remove, name="rankstore-runs", daemon=True)
    remover.start()
    remover.join(_PATIENCE)
