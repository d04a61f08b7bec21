"""Tells the supervisor how this process calls `init_process_group`, and in which collective it is stuck.

With P for the value of DDPCTL_GROUP_FILE, P.torch is rewritten when torch is imported, and P.PID.group holds the fields
of `GroupCall` (`contract/groups.py`) that a process can know. No collective is wrapped, so none gets slower.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import C10D, HOOK_FOLDER, after_import, around_init

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

SAMPLE = 1.0  # seconds
IDLE = 0.2  # of one core
MAX_COLLECTIVES = 4


def install() -> None:
    prefix = os.environ.get("DDPCTL_GROUP_FILE")
    if prefix and os.environ.get("DDPCTL_GROUP_CHECK") != "off":
        after_import(C10D, lambda c10d: _write(prefix + ".torch", None))
        around_init(_Reporter(prefix).init)


class _Reporter:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._call: dict[str, Any] = {}
        self._watched_pid = 0

    def init(self, init: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        try:
            self._call = _describe(arguments, sys._getframe())
        except Exception:  # torch will say what is wrong with the arguments
            self._call = {}
        self._tell()
        try:
            result = init(**arguments)
        except BaseException:
            self._tell(failed=True)
            raise
        self._tell(joined=True)
        if self._call and self._watched_pid != os.getpid() and _recorder():
            self._watched_pid, asking = os.getpid(), _thread.allocate_lock()
            # A thread that is inside torch when Python shuts down would abort the process.
            atexit.register(lambda pid: pid == os.getpid() and asking.acquire(True, 5), os.getpid())
            _thread.start_new_thread(self._watch, (_thread.get_ident(), asking))
        return result

    def _tell(self, **changes: Any) -> None:
        if self._call:
            self._call = {**self._call, **changes}
            _write(f"{self._prefix}.{os.getpid()}.group", self._call)

    def _watch(self, thread: int, asking: Any) -> None:
        """Reads torch's flight recorder when the thread stands still and the process is idle, ever more rarely."""
        last, still, cpu = None, 0, time.process_time()
        try:
            while True:
                time.sleep(SAMPLE)
                before, cpu = cpu, time.process_time()
                position = _position(thread) if cpu - before < IDLE * SAMPLE else None
                last, still = position, still + 1 if position and position == last else 0
                if still >= 2 and still & (still - 1) == 0:
                    with asking:
                        waiting = _unfinished()
                    if waiting or self._call.get("waiting"):
                        self._tell(waiting=waiting, waiting_at=_place(sys._current_frames()[thread]))
                elif not still and self._call.get("waiting"):
                    self._tell(waiting=[])
        except Exception:
            pass


def _describe(arguments: dict[str, Any], frame: FrameType | None) -> dict[str, Any]:
    from urllib.parse import parse_qsl, urlparse

    url = urlparse(arguments.get("init_method") or "env://")
    query = dict(parse_qsl(url.query))

    def number(name: str) -> int:
        given = arguments.get(name, -1)
        return int(query.get(name, os.environ.get(name.upper(), "")) if given in (-1, None) else given)

    address: str | None
    if arguments.get("store") is not None:
        address, port = None, None
    elif url.scheme == "env":
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    else:
        address, port = url.hostname or url.geturl(), url.port
    while frame and frame.f_code.co_filename.startswith(HOOK_FOLDER):
        frame = frame.f_back
    is_private = url.scheme != "env" or address is None
    return {
        "pid": os.getpid(),
        "rank": number("rank"),
        "world": number("world_size"),
        "address": address,
        "port": port,
        "backend": str(arguments.get("backend") or ""),
        "place": _place(frame),
        "by_library": bool(frame and _in_library(frame) and is_private),
    }


def _in_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return "-packages" in path or path.startswith(("<", HOOK_FOLDER, os.path.dirname(os.__file__)))


def _place(innermost: FrameType | None) -> str:
    """Names the innermost line of the user's own code."""
    frame = innermost
    while frame and _in_library(frame):
        frame = frame.f_back
    frame = frame or innermost
    if frame is None:
        return ""
    path = frame.f_code.co_filename.rpartition("-packages" + os.sep)[2]
    workdir = os.path.join(os.path.realpath(os.environ.get("DDPCTL_WORKDIR", "")), "")
    return f"{path[len(workdir) :] if path.startswith(workdir) else path}:{frame.f_lineno}"[-200:]


def _position(thread: int) -> tuple[int, int] | None:
    frame = sys._current_frames().get(thread)
    return (id(frame.f_code), frame.f_lasti) if frame else None


def _recorder() -> Any:
    """Returns the function that dumps Gloo's flight recorder, which older releases of torch lack."""
    return getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_fr_trace_json", None)


def _unfinished() -> list[dict[str, Any]]:
    import json
    import math

    entries = json.loads(_recorder()(True, True)).get("entries") or []
    return [
        {
            "group": entry["process_group"][0],
            "number": entry["collective_seq_id"],
            "name": entry["profiling_name"].rpartition(":")[2],
            "size": sum(math.prod(shape) for shape in entry["input_sizes"]),
        }
        for entry in entries
        if not entry["retired"] and not entry["is_p2p"] and entry["process_group"][0]
    ][:MAX_COLLECTIVES]


def _write(path: str, data: object) -> None:
    import json

    try:
        with open(f"{path}.{os.getpid()}.new", "w") as file:
            json.dump(data, file)
        os.replace(file.name, path)
    except OSError:
        pass
