"""The things that a trial can do to a lab, and what it can see there without asking ddpctl."""

import fcntl
import hashlib
import json
import random
import subprocess
from pathlib import Path

from tests.campaign.controller import Controller
from tests.support.cluster import LabCluster
from tests.support.lab import USER_ID
from tests.support.waiting import wait_until

SECRET = "s3cr3t-of-the-campaign"
JOB = Path(__file__).with_name("job.py")


class Rig:
    """Three hosts and their controller, for one trial after another."""

    def __init__(self, folder):
        self.cues = folder / "cues"
        self.cues.mkdir(parents=True)
        self.cluster = LabCluster(folder, 3, share=[self.cues])
        self.controller = Controller(self.cluster, {"CAMPAIGN_SECRET": SECRET})

    def close(self):
        self.controller.close()
        self.cluster.down()


class Stage:
    def __init__(self, rig, name, procs, settings, job_settings, data_size=0, job=JOB):
        self.cluster, self.lab, self.name, self.world = rig.cluster, rig.cluster.lab, name, sum(procs)
        self._controller, self.commands = rig.controller, []
        self.cues = rig.cues / name
        self.cues.mkdir()
        self.cues.chmod(0o777)
        data = random.Random(0).randbytes(data_size)
        self.cue("settings", {**job_settings, "digest": hashlib.sha256(data).hexdigest()})
        text = "".join(f"[hosts.node{number}]\nprocs = {count}\n" for number, count in enumerate(procs, 1))
        text += f'[defaults]\npython = "{self.cluster.python}"\n'
        text += f'[job]\nscript = "job.py"\nargs = ["{self.cues}"]\nsecrets = ["CAMPAIGN_SECRET"]\n{settings}'
        self.project = self.cluster.project({"job.py": job.read_bytes(), "data.bin": data, "hosts.toml": text}, name)

    def ddpctl(self, *args):
        base = self.project.parent / f"{len(self.commands)}-{args[0]}"
        self.commands.append(self._controller.start(list(args), self.project, base))
        return self.commands[-1]

    def cue(self, name, value=True):
        draft = self.cues / "draft"
        draft.write_text(json.dumps(value))
        draft.rename(self.cues / name)

    def await_ranks(self, stage, attempt=0, count=None):
        def there():
            return len(list(self.cues.glob(f"*.{attempt}.*.{stage}"))) >= (count or self.world)

        wait_until(there, f"the ranks of attempt {attempt} to be {stage}", 120)

    def written(self, run):
        """How many lines each (attempt, rank) knows that it wrote."""
        found = {}
        for path in self.cues.glob(f"{run}.*.lines"):
            _, attempt, rank, _ = path.name.split(".")
            found[int(attempt), int(rank)] = int(path.read_text() or 0)
        return found

    def living(self):
        """The ranks that are alive, or whose daemons are."""
        held = []
        for path in self.cues.glob("*.lock"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    held.append(path.stem)
        return held

    def supervisors(self, *hosts):
        every = [process for host in hosts or (1, 2, 3) for process in self.cluster.processes(host)]
        return [process for process in every if "launcher.host.supervisor.main" in process.command]

    def path_on(self, host, path):
        """A path from the host's home, through the host's own mounts."""
        root = self.lab.command_on(host)[2]
        return Path(f"/proc/{root}/root/home/{self.lab.user(host)}/{path}")

    def state_on(self, host):
        return self.path_on(host, f".ddpctl/jobs/{self.name}")

    def give_a_small_disk(self, host):
        """For the job's code and its runs."""
        home = f"/home/{self.lab.user(host)}"
        self.cluster.on(host, f"mkdir -p .ddpctl/jobs/{self.name} ddpctl/{self.name} {self.name}.disk")
        script = f"""set -e; cd {home}
            mount -t tmpfs -o size=4m,uid={USER_ID} tmpfs {self.name}.disk
            install -d -o {USER_ID} {self.name}.disk/state {self.name}.disk/code
            mount --bind {self.name}.disk/state .ddpctl/jobs/{self.name}
            mount --bind {self.name}.disk/code ddpctl/{self.name}"""
        self.cluster.on(host, script, root=True)

    def fill_disk(self, host):
        with self.path_on(host, f"{self.name}.disk/filler").open("ab", buffering=0) as file:
            file.write(bytes(5 * 2**20))

    def free_disk(self, host):
        self.path_on(host, f"{self.name}.disk/filler").unlink(missing_ok=True)

    def throttle_controller(self, on):
        """So that a sync lasts long enough to be struck."""
        how = "add dev eth0 root tbf rate 12mbit burst 32k latency 500ms" if on else "del dev eth0 root"
        subprocess.run(self.lab.command("tc", "qdisc", *how.split()), check=True)
