"""Several jobs of one project on `local` hosts."""

import json

from tests.support.local import LocalProject
from tests.support.waiting import wait_until

# Runs until the file that its first argument names exists.
HOLD = """
    import os, socket, sys, time
    server = socket.create_server(("", int(os.environ["MASTER_PORT"]))) if os.environ["RANK"] == "0" else None
    while (link := socket.socket()).connect_ex((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))):
        time.sleep(0.05)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""


class SlotProject(LocalProject):
    def __init__(self, folder, files, settings="", hosts=2):
        super().__init__(folder, files, f"hosts = {json.dumps(['local'] * hosts)}\n{settings}\n")
        self.claims = folder / "claims"
        self.env.update(DDPCTL_CLAIMS=str(self.claims), TOKEN="hunter2-x")

    def __call__(self, *words, **options):
        return self.ddpctl(*map(str, words), **options)

    def status(self, name="job"):
        return self("status", "--name", name, "--json").json()

    def ended(self, name="job"):
        def look():
            status = self.status(name)
            return status["state"] in ("succeeded", "failed", "stopped") and status

        return wait_until(look, f"the end of {name}")
