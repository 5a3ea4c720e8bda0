"""All that the probe reads of PyTorch's private parts. It imports none of them itself."""

import contextlib
import dis
import os
import sys
import traceback
from types import FrameType
from typing import Any

_C10D = "torch.distributed.distributed_c10d"
# A worker whose innermost frame is in one of these is taken to wait in a collective.
_WAITING = ("torch.distributed", "torch.autograd", "torch.nn.parallel")
_IDLE = ("threading", "queue", "concurrent.futures.thread", "multiprocessing.connection")
_MOST_FRAMES = 48
# The recorder of the NCCL backend that is the only one before 2.16.
_LEGACY = "nccl-legacy"
# From 2.16, each backend has a recorder under its own name. Before, gloo's has no name.
_NAMED = ["gloo", "nccl2", "nccl-lazy"]
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _frame(file: str, line: int | None, function: str) -> dict[str, object]:
    return {"file": _as_utf8(file), "line": line or 0, "function": _as_utf8(function)}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_waiting_module(frame: FrameType) -> bool:
    module = _module_of(frame)
    return module.startswith(_WAITING) and not module.startswith("torch.distributed.checkpoint")


def has_left_group() -> bool:
    c10d: Any = sys.modules.get(_C10D)
    # Only this outlasts a group, and so tells a worker that has had one from one that is starting.
    return bool(getattr(c10d, "_default_pg_init_method", None)) and not c10d.is_initialized()


def _world() -> Any:
    return getattr(sys.modules.get(_C10D), "_world", None)


def _groups() -> dict[str, tuple[Any, dict[int, int]]]:
    """By name: each group of this worker's, and its ranks."""
    if (world := _world()) is None:
        return {}
    names, ranks = world.pg_names.copy(), world.pg_group_ranks.copy()
    return {name: (group, ranks[group]) for group, name in names.items() if group in ranks}


def _devices(group: Any) -> dict[str, str]:
    """A device for each of the group's backends."""
    config = str(_world().pg_backend_config.get(group, ""))
    pairs = (pair.partition(":") for pair in config.split(",") if pair)
    return {backend: device for device, _, backend in pairs}


def _count(group: Any) -> int | None:
    """The group's own count is only that of its default backend, and it may have none."""
    devices = map(sys.modules["torch"].device, _devices(group).values())
    # Only some backends count.
    with contextlib.suppress(RuntimeError):
        counts = [group._get_backend(device)._get_sequence_number_for_group() for device in devices]
        return sum(counts) if counts else None
    return None


def counts() -> dict[str, object]:
    entered = {name: _count(group) for name, (group, _) in _groups().items()}
    return {"made": _world().group_count if _world() else 0, "entered": entered}


def _dump(recorder: str, form: str) -> tuple[Any, list[str]]:
    """The function that dumps a recorder, if this PyTorch has it, and its last arguments."""
    bindings = sys.modules.get("torch._C._distributed_c10d")
    if recorder == _LEGACY:
        # With a blocking wait, NCCL's entries never end, and point to events that may be gone.
        is_blocking = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)
        return None if is_blocking else getattr(bindings, f"_dump_nccl_trace{form}", None), []
    dump = getattr(bindings, f"_dump_fr_trace{form}", None)
    if "backend" in str(dump.__doc__):
        return dump, [recorder]
    return dump if recorder == "gloo" else None, []


def groups() -> dict[str, object]:
    # A script may give its ranks as NumPy's numbers.
    ranks = {
        name: [int(rank) for rank in sorted(ranks, key=ranks.__getitem__)]
        for name, (_, ranks) in _groups().items()
    }
    recorders = [name for name in [*_NAMED, _LEGACY] if _dump(name, "_json")[0]]
    return {"ranks": ranks, "recorders": recorders}


def records(recorder: str) -> bytes:
    dump, name = _dump(recorder, "_json")
    return bytes(dump(True, False, *name)) if dump else b"{}"


def sites(recorder: str, group: str) -> dict[str, object]:
    """Where the group's recorded collectives were called. Each stack is given once."""
    dump, name = _dump(recorder, "")
    entries = sys.modules["pickle"].loads(dump(True, True, False, *name)).get("entries", [])
    stacks: dict[tuple[Any, ...], int] = {}
    calls = {}
    for entry in entries:
        if entry["process_group"][0] == group and not entry["is_p2p"]:
            frames = entry["frames"][:_MOST_FRAMES]
            stack = tuple((frame["filename"], frame["line"], frame["name"]) for frame in frames)
            calls[entry["collective_seq_id"]] = stacks.setdefault(stack, len(stacks))
    return {"stacks": [[_frame(*frame) for frame in stack] for stack in stacks], "calls": calls}


def _calls_wait(frame: FrameType) -> bool:
    """`work.wait()` has no frame of its own."""
    lines = frame.f_code.co_lines()
    spans = [range(start, end) for start, end, line in lines if line == frame.f_lineno]
    return any(
        instruction.argval == "wait" and any(instruction.offset in span for span in spans)
        for instruction in dis.get_instructions(frame.f_code)
    )


def _making(frames: list[FrameType]) -> dict[str, object] | None:
    by_name = {frame.f_code.co_name: frame for frame in frames if _module_of(frame) == _C10D}
    name = "init_process_group" if "init_process_group" in by_name else "new_group"
    if helper := by_name.get("_new_process_group_helper"):
        known = helper.f_locals
        ranks = [int(rank) for rank in known["global_ranks_in_group"]] or None
        return {"name": name, "group": known["group_name"], "is_making": True, "ranks": ranks}
    return {"name": name, "group": "0", "is_making": True} if name in by_name else None


def _call(frame: FrameType) -> dict[str, object] | None:
    """The call of `torch.distributed` that blocks in this frame. A recorder may not have it."""
    name = frame.f_code.co_name
    if _module_of(frame) != _C10D or name.startswith(("_", "get_", "destroy_")):
        return None
    if "group" not in (known := frame.f_locals):
        return None
    given = _world().default_pg if known["group"] is None else known["group"]
    for group, (found, ranks) in _groups().items():
        if found is given:
            peer = _peer(name, known, ranks)
            has_nccl = any("nccl" in backend for backend in _devices(found))
            return {"name": name, "group": group, "peer": peer, "has_nccl": has_nccl}
    return None


def _peer(name: str, arguments: dict[str, Any], ranks: dict[int, int]) -> int | None:
    """Only plain numbers are read, since reading a tensor would wait for its GPU."""
    end = "dst" if name.endswith("send") else "src"
    if isinstance(in_group := arguments.get(f"group_{end}"), int):
        return next((int(rank) for rank, own in ranks.items() if own == in_group), None)
    return peer if isinstance(peer := arguments.get(end), int) else None


def _loader_worker(frames: list[FrameType]) -> tuple[int, int] | None:
    """The number and the process of the `DataLoader` worker whose batch is next."""
    frame = next((frame for frame in frames if frame.f_code.co_name == "_next_data"), None)
    # A loader without workers has none of these, and nor may another package's.
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        batches: Any = frame and frame.f_locals["self"]
        _, (number,) = min(task for task in batches._task_info.copy().items() if len(task[1]) == 1)
        return int(number), int(batches._workers[number].pid)
    return None


def _is_idle(innermost: FrameType) -> bool:
    """Of a thread: whether it waits for work, for another thread, or in a collective."""
    # Under asyncio or `subprocess`, a selector waits for work that has begun, such as an upload.
    if _module_of(innermost) == "selectors" and innermost.f_back is not None:
        innermost = innermost.f_back
    return _module_of(innermost) in _IDLE or is_waiting_module(innermost)


def position(innermost: FrameType | None, others: list[FrameType]) -> dict[str, object]:
    """It is given the innermost frames of the main thread, and of the script's other ones."""
    if innermost is None:
        return {}
    stack = list(traceback.walk_stack(innermost))
    shown = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack]
    frames, calls_wait = [frame for frame, _ in stack], _calls_wait(innermost)
    return {
        "stack": [_frame(*frame) for frame in shown[:_MOST_FRAMES]],
        "call": _making(frames) or _call(innermost),
        "may_wait": calls_wait or is_waiting_module(innermost),
        "calls_wait": calls_wait,
        "has_busy_thread": not all(map(_is_idle, others)),
        "loader_worker": _loader_worker(frames),
    }
