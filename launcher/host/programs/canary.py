"""A process that is detached as a supervisor is. When told to, it has the job's Python dial peers, as a rank would.

All that it says and hears is in files in its folder, since the agent that started it is gone by then.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time

from launcher.contract.probes import Dial
from launcher.contract.records import from_data, to_data
from launcher.host import system as systems
from launcher.host.net.probes import reach_all
from launcher.host.runs.rundir import take_lock, write_whole

LIFETIME = 180.0  # in case doctor is interrupted and never comes back
TIMEOUT = 30.0
LOCK, BEGUN, ORDERS, RESULT = "lock", "begun", "orders.json", "result.json"


def main() -> None:
    folder = sys.argv[1]
    if sys.argv[2:] == ["dial"]:
        with open(os.path.join(folder, ORDERS), encoding="utf-8") as file:
            reaches = reach_all([from_data(Dial, each) for each in json.load(file)])
        write_whole(os.path.join(folder, RESULT), json.dumps(to_data(reaches)))
    else:
        _wait_for_orders(folder)


def _wait_for_orders(folder: str) -> None:
    system = systems.current()
    argv, env = json.loads(system.receive_message())
    take_lock(system, os.path.join(folder, LOCK), TIMEOUT)
    write_whole(os.path.join(folder, BEGUN), "")
    deadline = time.monotonic() + LIFETIME
    while not os.path.exists(os.path.join(folder, ORDERS)):
        if time.monotonic() > deadline or not os.path.isdir(folder):
            shutil.rmtree(folder, ignore_errors=True)
            return
        time.sleep(0.05)
    subprocess.run([*argv, folder, "dial"], env=env, timeout=TIMEOUT, start_new_session=True)
