"""The other ranks: an RPC worker on loopback."""

from __future__ import annotations

import argparse
import glob
import os
from collections.abc import Collection

from launcher.host.llama import tunnel
from launcher.host.llama.program import Program
from launcher.host.net.sockets import listen


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True, help="this host's")
    parser.add_argument("--first", required=True, metavar="HOST")
    parser.add_argument("--cache", required=True, metavar="FOLDER")
    parser.add_argument("--tensor-sizes", default="", metavar="N,N...")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    drop_partial_tensors(options.cache, {int(size) for size in options.tensor_sizes.split(",") if size})
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    argv = [*options.command, "--host", "127.0.0.1", "--port", str(port), "--cache"]
    program = Program(argv, {"LLAMA_CACHE": options.cache})
    tunnel.offer(options.name, options.first, port)
    program.follow()


def drop_partial_tensors(cache: str, sizes: Collection[int]) -> None:
    """Delete what a kill or a full disk cut short. The worker would load it unchecked, and the model talk nonsense."""
    for path in glob.glob(os.path.join(glob.escape(cache), "rpc", "*")):
        if not any(0 <= padded - os.path.getsize(path) < 32 for padded in sizes):
            os.remove(path)
