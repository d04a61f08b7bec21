"""What a pod is told, and what it leaves behind. Every later release must read both."""

import base64
import json
import zlib
from typing import Literal, NamedTuple, Optional

from launcher.contract.groups import GroupTrouble
from launcher.contract.history import Exited
from launcher.contract.plan import OnHang, Policy, Source
from launcher.contract.records import from_data, to_data

SETTINGS_VARIABLE = "DDPCTL_POD"
TAIL_BYTES = 8192  # of a process's stderr
REPORT_LIMIT = 4000  # the kubelet cuts a termination message at 4096 bytes

# The Job's failure policy tells these apart. Any other code is a pod that died without a report.
ALL_ENDING = 80  # every pod knows of the failure and ends by itself, so Kubernetes keeps them and their logs
END_THE_REST = 81  # some pod may not know, so Kubernetes must delete it

ORDER_SOURCE = "hub"  # tags the hub's orders in a pod's log

# How the notes that the controller looks for begin. A pod's log is all that it can read without the right to exec.
WAITING = "waiting for "
FOUND = "found "
REACHED = "reached "
STARTED = "started "
ENDING = "ending "
HUNG = "hung: "
SPOKE = "no longer hung"


class PodSettings(NamedTuple):
    name: str  # of the Job and its Service
    nodes: int
    procs: int
    master_port: int
    hub_port: int
    start_timeout: float
    stop_grace: float
    peer_timeout: float
    max_restarts: int = 0
    secrets: tuple[str, ...] = ()  # their names
    code: str = ""  # the folder that holds the parts of the shipped project
    job: str = ""  # its name in the hosts file
    library: str = ""  # the folder that the host code is unpacked into
    needs: tuple[str, ...] = ("torch",)  # modules that the image must have
    hang_after: float = Policy().hang_after
    on_hang: OnHang = Policy().on_hang
    on_exit: tuple[str, ...] = ()
    health_url: Optional[str] = None  # on pod 0
    shared: tuple[str, ...] = ()
    restart_args: tuple[str, ...] = ()
    host_wait: Optional[float] = None  # else start_timeout
    source: Source = Source()
    forms_group: bool = True

    @property
    def master(self) -> str:
        return f"{self.host(0)}.{self.name}"

    def host(self, index: int) -> str:
        return f"{self.name}-{index}"

    def ranks(self, index: int) -> range:
        return range(index * self.procs, (index + 1) * self.procs)


class Outcome(NamedTuple):
    """How the run ended, as far as one pod knows."""

    # failed: a rank or torchrun did. lost, absent: the `pods` went away, or never came. dns, port: pod 0 could not be
    # reached. setup: this pod cannot run the job. terminated: this pod was told to end. files: the `pods` could
    # not get the shared files.
    kind: Literal["succeeded", "failed", "hang", "lost", "absent", "dns", "port", "setup", "terminated", "files"]
    pods: tuple[int, ...] = ()
    detail: str = ""
    trouble: Optional[GroupTrouble] = None  # with failed: the hub ended the job for this


class PodReport(NamedTuple):
    """A pod's termination message."""

    outcome: Outcome
    attempt: int = 0
    exits: tuple[Exited, ...] = ()  # the likeliest culprit first

    def encode(self) -> bytes:
        """The exits are compressed, since ranks fail alike. If they still do not fit, each loses its oldest text."""
        exits, most = list(self.exits), TAIL_BYTES
        while True:
            packed = zlib.compress(json.dumps(to_data([_shortened(exited, most) for exited in exits])).encode(), 9)
            data = {**to_data(self._replace(exits=())), "exits": base64.b64encode(packed).decode()}
            text = json.dumps(data).encode()
            if len(text) <= REPORT_LIMIT or not exits:
                return text
            if most > 2000:
                most = most * 4 // 5
            else:
                exits.pop()


def decode(message: str) -> Optional[PodReport]:
    """None if the pod left no report, and the kubelet gave the end of its log instead."""
    try:
        data = json.loads(message)
        return from_data(PodReport, {**data, "exits": json.loads(zlib.decompress(base64.b64decode(data["exits"])))})
    except (ValueError, TypeError, KeyError, zlib.error):
        return None


def _shortened(exited: Exited, most: int) -> Exited:
    unwinding = exited.unwinding
    if unwinding and unwinding.traceback:
        unwinding = unwinding._replace(traceback=unwinding.traceback[-most:])
    return exited._replace(
        stderr=exited.stderr[-most:], unwinding=unwinding, stack=exited.stack and exited.stack[-most:]
    )
