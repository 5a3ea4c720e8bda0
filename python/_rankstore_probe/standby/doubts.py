"""What an import may leave in a process that makes it unfit to wait."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
from collections.abc import Iterable

from ..imports import ATTEMPTS_VARIABLES

# These are large, and read the attempt's variables only when they are called.
_PYTORCHS_FOLDERS = ("/torch/", "/nvidia/", "/triton/", "/rankstore/")
_PYTORCHS_NAMES = ("libtorch", "libc10", "libcu", "libnccl", "libmkl", "libmagma")
# A linker keeps a name that is the end of another only as part of that one.
_ENDING_ALIKE = ("LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Doubt(Exception):
    """Why a standby may differ from a cold start."""


class CudaContext(Doubt):
    """It takes memory from the running worker, so no other standby should try."""


def _has_cuda_context() -> bool:
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return True
    context = ctypes.c_void_p()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuCtxGetCurrent(ctypes.byref(context))
    return bool(context)


def native_libraries() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if ".so" in line}
    return {
        path
        for path in paths
        if not any(folder in path for folder in _PYTORCHS_FOLDERS)
        and not os.path.basename(path).startswith(_PYTORCHS_NAMES)
    }


@functools.cache
def _has_text(library: str, text: str) -> bool:
    with (
        contextlib.suppress(OSError, ValueError),
        open(library, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return content.find(os.fsencode(f"\0{text}\0")) >= 0
    return False


def check_native_reads(libraries: Iterable[str], variables: Iterable[str]) -> None:
    """C's `getenv` cannot be watched, so a library with it and a name is taken to have read it."""
    for library in libraries:
        if _has_text(library, "getenv") or _has_text(library, "secure_getenv"):
            for name in sorted(variables):
                if _has_text(library, name):
                    raise Doubt(f"{library} may have read {name}")


def check_process() -> None:
    if _has_cuda_context():
        raise CudaContext("an import has made a CUDA context")
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            raise Doubt(f"an import has started the thread {thread.name!r}")
    check_native_reads(native_libraries(), ATTEMPTS_VARIABLES.union(_ENDING_ALIKE))
