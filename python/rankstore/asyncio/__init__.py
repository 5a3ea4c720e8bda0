"""The store and its recipes for `asyncio`, under the same names as in `rankstore`.

No thread is held for a wait, and a cancelled pop loses no item. The errors, `Leases` and
`RoundResult` are those of `rankstore`.
"""

from ._recipes import FanIn, Generation, Group, Ledger, Membership
from ._store import Lease, Store, open

__all__ = ["FanIn", "Generation", "Group", "Lease", "Ledger", "Membership", "Store", "open"]

# Pickles must name no private module.
for _name in __all__:
    globals()[_name].__module__ = __name__
