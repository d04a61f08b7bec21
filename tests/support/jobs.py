"""Small jobs that several test files launch."""

import json
import re

from tests.support.lab import CHECKOUT

TRAIN = (CHECKOUT / "launcher/demo/train.py").read_text()
ONE_THREAD = 'env = { OMP_NUM_THREADS = "1" }\n'

REPORT = """
    import json, os, sys
    print(json.dumps({"argv": sys.argv, "env": dict(os.environ), "cwd": os.getcwd(), "python": sys.executable}))
"""

# Connects to rank 0 as torch would, so that `start` returns at once, and then stays.
STAY = """
    import os, socket, time
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    server = socket.create_server(("", address[1])) if os.environ["RANK"] == "0" else None
    while (connection := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    print("joined on port", address[1])
    time.sleep(600)
"""


def reports(result):
    """What REPORT printed, by rank."""
    assert result.returncode == 0, result
    found = re.findall(r"^\[(.+?):(\d+)\] (\{.*)$", result.stdout, re.MULTILINE)
    return {int(rank): {"host": host, **json.loads(text)} for host, rank, text in found}
