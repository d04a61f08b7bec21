"""Runs etcd, and then removes its data: it sets aside over 100 MB, which no later run has any use for."""

from __future__ import annotations

import os
import platform
import shutil
import signal
import subprocess
import sys


def environment() -> dict[str, str]:
    """Without settings that are meant for another etcd, which this one would refuse as clashing with its options."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
    if platform.machine().lower() in ("arm64", "aarch64"):
        env["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # 3.4 will not start there without it
    return env


def main() -> None:
    data, *argv = sys.argv[1:]
    shutil.rmtree(data, ignore_errors=True)
    signal.signal(signal.SIGTERM, lambda *_: None)  # etcd gets one too
    try:
        code = subprocess.call([*argv, f"--data-dir={data}"], env=environment())
    finally:
        shutil.rmtree(data, ignore_errors=True)
    if code < 0:  # end as it did, so that the signal is what gets reported
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)
