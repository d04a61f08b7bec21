"""Rank 0: llama-server, once its workers can be reached."""

from __future__ import annotations

import argparse
import os
import sys

from launcher.contract.llama import as_field
from launcher.host.llama import tunnel
from launcher.host.llama.program import Program

WORKER_WAIT = 300.0  # a worker that has failed ends the job at once, so this is only for one that is stuck


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True, help="this host's")
    parser.add_argument("--worker", action="append", default=[], metavar="HOST")
    parser.add_argument("--api-key-env", required=True)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    program, *arguments = options.command
    if options.worker:
        try:
            ports = tunnel.reach(options.name, options.worker, WORKER_WAIT)
        except OSError as error:
            sys.exit(str(error))
        # First, because `--device` knows only the workers that were named before it.
        arguments = ["--rpc", ",".join(f"127.0.0.1:{port}" for port in ports), *arguments]
    key = os.environ.get(options.api_key_env, "").strip()
    Program([program, *arguments], {"LLAMA_API_KEY": as_field(key)} if key else {}).follow()
