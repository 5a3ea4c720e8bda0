"""Every backend under `torch.distributed`.

Importing this adds `rankstore+SCHEME://` to what `init_method` takes.
"""

from . import _init_method
from ._store import Store

__all__ = ["Store"]

Store.__module__ = __name__
_init_method.register()
