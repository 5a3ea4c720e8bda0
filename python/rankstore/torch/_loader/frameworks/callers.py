import sys
from types import FrameType
from typing import Any


def caller(module: str, function: str) -> Any:
    """`self` of that method, if it is on the stack. `module` is the end of its module's name."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function:
            # Reading a frame's locals keeps them alive, so no other frame's are read.
            if str(frame.f_globals.get("__name__")).endswith(module):
                return frame.f_locals.get("self")
        frame = frame.f_back
    return None
