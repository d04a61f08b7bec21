"""How much of a Mac's memory its GPU may use."""

from __future__ import annotations

GIB = 1 << 30

# For a process of its own: a fault in a native call would end the agent, and one that has loaded Metal cannot fork.
# A program without a window gets no device unless it has loaded CoreGraphics.
ASK = """\
from ctypes import CDLL, CFUNCTYPE, c_char_p, c_uint64, c_void_p
_, metal = (CDLL(f"/System/Library/Frameworks/{name}.framework/{name}") for name in ("CoreGraphics", "Metal"))
runtime = CDLL("/usr/lib/libobjc.A.dylib")
device = CFUNCTYPE(c_void_p)(("MTLCreateSystemDefaultDevice", metal))()
selector = CFUNCTYPE(c_void_p, c_char_p)(("sel_registerName", runtime))(b"recommendedMaxWorkingSetSize")
print(CFUNCTYPE(c_uint64, c_void_p, c_void_p)(("objc_msgSend", runtime))(device, selector))
"""


def working_set(answer: str, wired_limit_mb: str, memory: int) -> int:
    """Takes Metal's own answer. Without one, takes the user's sysctl, or else the least that macOS gives by default."""
    for text, unit in ((answer, 1), (wired_limit_mb, 1 << 20)):
        if text.strip().isdecimal() and int(text):
            return int(text) * unit
    return memory * 3 // 4 if memory > 32 * GIB else memory * 2 // 3
