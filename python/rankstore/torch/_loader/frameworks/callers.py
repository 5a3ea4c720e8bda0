import sys
from types import FrameType
from typing import Any


def caller(module: str, function: str, argument: str = "self") -> Any:
    """That argument of a function on the stack, if it is there. `module` is its name's end."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function:
            # Reading a frame's locals keeps them alive, so no other frame's are read.
            if str(frame.f_globals.get("__name__")).endswith(module):
                return frame.f_locals.get(argument)
        frame = frame.f_back
    return None
