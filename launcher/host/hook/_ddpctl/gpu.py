"""Fails a rank that was planned on a GPU if its torch finds none. Most scripts would go on with the CPU.

It asks at `init_process_group`. Asking starts CUDA, which a process must not do before it forks workers that use it.
"""

from __future__ import annotations

import os
import sys

from . import around_init

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def install() -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")

    def require_gpu(init: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        torch = sys.modules["torch"]
        script_chose = os.environ.get("CUDA_VISIBLE_DEVICES") != visible
        if not script_chose and not torch.cuda.is_available():
            raise RuntimeError("this rank was planned on a GPU, but " + _why_not(torch, visible))
        return init(**arguments)

    if os.environ.get("DDPCTL_NEEDS_GPU") == "1":
        around_init(require_gpu)


def _why_not(torch: Any, visible: str | None) -> str:
    if torch.version.cuda is None and getattr(torch.version, "hip", None) is None:
        return f"torch {torch.__version__} is built without CUDA"
    reason = "it finds no device"
    try:
        torch.cuda.init()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
    setting = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible}"
    return f"torch {torch.__version__} cannot use one{setting}: {reason}"
