"""Gives `--local_rank` to an argparse parser that has that option, as `torch.distributed.launch` did."""

from __future__ import annotations

import os
import sys

from . import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OPTIONS = ("--local_rank", "--local-rank")


def install() -> None:
    after_import("argparse", _replace)


def _replace(argparse: Any) -> None:
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        known, rank = self._option_string_actions, os.environ.get("LOCAL_RANK")
        option = next((name for name in OPTIONS if name in known and known[name].nargs is None), None)
        # Many scripts take their default of -1 to mean that they run alone.
        if option and rank and (known[option].required or os.environ.get("WORLD_SIZE", "1") != "1"):
            args = [f"{option}={rank}", *(sys.argv[1:] if args is None else args)]  # a later one wins
        return parse(self, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args
