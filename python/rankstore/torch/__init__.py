"""Every backend under `torch.distributed`.

Importing this adds `rankstore+SCHEME://` to what `init_method` takes.
"""

from . import _init_method
from ._loader import ResumableLoader
from ._store import Store

__all__ = ["ResumableLoader", "Store"]

ResumableLoader.__module__ = Store.__module__ = __name__
_init_method.register()
