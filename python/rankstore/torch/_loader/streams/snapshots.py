"""A dataset's own state as bytes. They come from stores and checkpoints, so they run no code."""

import io
import pickle
from typing import Any

import torch

_PROTOCOL = 4
_NUMPY_CORE = {"_reconstruct", "scalar"}
_DATA = {
    "builtins": {"bytearray", "complex", "dict", "frozenset", "int", "list", "range", "set"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy.core.multiarray": _NUMPY_CORE,
    "numpy._core.multiarray": _NUMPY_CORE,
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch": {"Size"},
    "torch._utils": {"_rebuild_tensor_v2"},
}


def _storage_from(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), weights_only=True)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _storage_from
        if name in _DATA.get(module, ()):
            return super().find_class(module, name)
        for allowed in getattr(torch.serialization, "get_safe_globals", list)():
            if isinstance(allowed, type) and (module, name) == _name_of(allowed):
                return allowed
        raise TypeError(
            f"the dataset's state holds a {module}.{name}; use numbers, text, containers, arrays "
            "and tensors, or allow that class with torch.serialization.add_safe_globals"
        )


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def dumps(of_dataset: Any, of_iterator: Any) -> bytes | None:
    if of_dataset is None and of_iterator is None:
        return None
    return pickle.dumps((of_dataset, of_iterator), _PROTOCOL)


def loads(snapshot: bytes) -> tuple[Any, Any]:
    try:
        of_dataset, of_iterator = _Unpickler(io.BytesIO(snapshot)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"the dataset's state is damaged: {error}") from None
    return of_dataset, of_iterator
