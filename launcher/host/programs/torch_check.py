"""Imports torch and forms a group of one. It says how far it has come before each step, as a step may crash it."""

from __future__ import annotations

import contextlib
import json
import os

from launcher.contract.checkup import Torch

MARK = "torch-check "


def main() -> None:
    found = _say(Torch("import"))
    try:
        import torch
        import torch.distributed as dist

        found = _say(Torch("init", None, str(torch.__version__), torch.version.cuda, torch.cuda.is_available()))
        if not dist.is_available():
            raise RuntimeError("it was built without torch.distributed")
        with contextlib.suppress(Exception):
            found = found._replace(nccl=".".join(map(str, torch.cuda.nccl.version())))
        # A store in a file needs no port and no name look-up, and exists on every system.
        store = dist.FileStore(os.environ["DDPCTL_STORE"], 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        _say(found._replace(step="done"))
    except Exception as error:
        _say(found._replace(error=f"{type(error).__name__}: {error}".splitlines()[0]))
    os._exit(0)


def _say(found: Torch) -> Torch:
    print(MARK + json.dumps(found._asdict()), flush=True)
    return found
