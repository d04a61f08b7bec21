"""The address that Gloo listens on, with Linux's torch. tests/platforms/test_windows_torch.py has that of Windows."""

import json
import os
import sys

from launcher.host.runs.stacks import HOOK_FOLDER
from tests.support.cluster import run
from tests.support.needs import need_module

# Each group listens on a port of its own, and a group of one needs no peer.
SCRIPT = """
import datetime, json, os, socket, torch.distributed as dist

def listening():
    found = set()
    for descriptor in range(3, 200):
        if os.path.exists(path := f"/proc/self/fd/{descriptor}") and os.readlink(path).startswith("socket:"):
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as each:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(each.getsockname())
    return found

def step(name, make):
    before = listening()
    kept.append(make())
    seen[name] = [address for address, _ in listening() - before]

seen, kept, minute = {}, [], datetime.timedelta(minutes=1)
step("init", lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1))
step("new_group", lambda: dist.new_group([0]))
step("direct", lambda: dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout=minute))
assert kept[-1].options._timeout == minute and isinstance(kept[-1], dist.ProcessGroupGloo)
options = dist.ProcessGroupGloo._Options()
options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.3")]
step("own device", lambda: dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options))
os.environ["GLOO_SOCKET_IFNAME"] = "lo,lo"
step("own interfaces", lambda: dist.new_group([0]))
print(json.dumps(seen))
"""


def test_every_group_listens_on_the_proved_address_unless_the_script_chooses():
    need_module("torch")
    hook = {"PYTHONPATH": HOOK_FOLDER, "DDPCTL_HOOKS": "gloo", "DDPCTL_GLOO_ADDRESS": "127.0.0.2 lo"}
    done = run([sys.executable, "-c", SCRIPT], env={**os.environ, **hook, "GLOO_SOCKET_IFNAME": "lo"}, text=True)
    assert done.returncode == 0, done
    assert json.loads(done.stdout) == {
        **{name: ["127.0.0.2"] for name in ("init", "new_group", "direct")},
        "own device": [],  # it listened already
        "own interfaces": ["127.0.0.1", "127.0.0.1"],
    }
